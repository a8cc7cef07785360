// GroupNorm around the convolution, as in cpu/norm.h. Each thread adds to moments of its own in
// shared memory, each block publishes their sum, and the last block to arrive finishes.
#pragma once

#include <cmath>

#include "formats.h"

namespace unitfast::cuda {

constexpr double kEpsilon = 1e-5;
// A slice's moments are [2, kSlice]. A thread's are [2, 4], for the four channels that it moves.
constexpr int kSliceMoments = 2 * kSlice, kThreadMoments = 8, kQuads = kSlice / 4;

// Row `which` of statistics or corrections for four channels, or `otherwise` without a GroupNorm.
template <class T>
UNITFAST_INLINE Quad<T> factors(const Block<T>& block, const Tensor& table, int which, int channel,
                                T otherwise) {
  if (!block.problem.normalised) return {{otherwise, otherwise, otherwise, otherwise}};
  const T* values = exact_row<T>(table, block.sample, which) + channel;
  return {{values[0], values[1], values[2], values[3]}};
}

template <class T>
struct Normaliser {
  Quad<T> scale, shift;
  T floor;

  UNITFAST_INLINE Normaliser(const Block<T>& block, const Activation& x, int channel)
      : scale(factors<T>(block, x.stats, kScale, channel, 1)),
        shift(factors<T>(block, x.stats, kShift, channel, 0)),
        floor(x.relu ? T(0) : T(-INFINITY)) {}

  // False for NaN, which so survives the ReLU.
  UNITFAST_INLINE bool clipped(int i, T raw) const { return normalised(i, raw) <= floor; }
  UNITFAST_INLINE T activated(int i, T raw) const { return clipped(i, raw) ? floor : normalised(i, raw); }
  UNITFAST_INLINE T normalised(int i, T raw) const { return fma(raw, scale.at[i], shift.at[i]); }
};

// [kThreadMoments, threads] for each tensor that the stage writes.
template <class T>
UNITFAST_INLINE T* thread_moments(const Block<T>& block, int tensor) {
  return block.shared + block.plan.moments + tensor * kThreadMoments * Shape<T>::kThreads;
}

template <class T>
UNITFAST_INLINE void publish_moments(const Block<T>& block, int tensors) {
  constexpr int kThreads = Shape<T>::kThreads, kKept = kThreads / kThreadMoments;
  static_assert(kKept % kQuads == 0, "the first step must add threads that have the same channels");
  block.phase([&](int thread) {
    for (int tensor = 0; tensor < tensors; ++tensor) {
      T* values = thread_moments(block, tensor) + thread / kKept * kThreads + thread % kKept;
      T sum = 0;
      UNITFAST_UNROLL
      for (int i = 0; i < kThreads; i += kKept) sum += values[i];
      values[0] = sum;
    }
  });
  block.phase([&](int thread) {
    if (thread >= tensors * kSliceMoments) return;
    const int channel = thread % kSlice, order = thread / kSlice % 2;
    const T* values =
        thread_moments(block, thread / kSliceMoments) + (4 * order + channel % 4) * kThreads + channel / 4;
    T sum = 0;
    UNITFAST_UNROLL
    for (int i = 0; i < kKept; i += kQuads) sum += values[i];
    block.partials(block.rank)[thread] = sum;
  });
}

// In the last block: finish(tensor, channel of the slice, the slice's moments in float64).
template <class T, class F>
UNITFAST_INLINE void finish_moments(const Block<T>& block, int tensors, F finish) {
  double* totals = reinterpret_cast<double*>(block.shared + block.plan.result);
  block.phase([&](int thread) {
    if (thread < tensors * kSliceMoments) totals[thread] = block.template total<double>(thread);
  });
  block.phase([&](int thread) {
    const int tensor = thread / kSlice;
    if (tensor < tensors) finish(tensor, thread % kSlice, totals + tensor * kSliceMoments);
  });
}

// `moments` holds each channel's sum, then its sum of squares.
template <class T>
UNITFAST_INLINE void write_statistics(const Block<T>& block, const Activation& z, int c,
                                      const double* moments) {
  const int group = block.problem.channels / kGroups, channel = block.first_channel() + c;
  const double per_pixel = 1 / (double(block.problem.height) * block.problem.width);
  double mean = 0, square = 0;
  for (int i = 0, first = c / group * group; i < group; ++i)
    mean += moments[first + i], square += moments[kSlice + first + i];
  mean *= per_pixel / group;
  const double variance = square * (per_pixel / group) - mean * mean;
  const double inverse_std = 1 / sqrt((variance < 0 ? 0 : variance) + kEpsilon);
  const double scale = parameter(z.gamma, channel) * inverse_std;
  const auto statistic = [&](int which) -> T& { return exact_row<T>(z.stats, block.sample, which)[channel]; };
  statistic(kScale) = scale;
  statistic(kShift) = parameter(z.beta, channel) - mean * scale;
  statistic(kCentre) = mean;
  statistic(kInverseStd) = inverse_std;
  statistic(kMean) = moments[c] * per_pixel;
}

// `sums` holds each channel's sum of upstream, then of upstream * (raw - centre).
template <class T>
UNITFAST_INLINE void write_correction(const Block<T>& block, const Gradient& dx, int c, const double* sums) {
  const int group = block.problem.channels / kGroups, channel = block.first_channel() + c;
  const auto statistic = [&](int which) { return exact_row<T>(dx.of.stats, block.sample, which)[channel]; };
  const double inverse_std = statistic(kInverseStd);
  const double per_value = 1 / (double(group) * block.problem.height * block.problem.width);
  double mean = 0, projection = 0;
  for (int i = 0, first = c / group * group; i < group; ++i) {
    const double gamma = parameter(dx.of.gamma, block.first_channel() + first + i);
    mean += gamma * sums[first + i] * per_value;
    projection += gamma * sums[kSlice + first + i] * inverse_std * per_value;
  }
  const double of_raw = -inverse_std * inverse_std * projection;
  exact_row<T>(dx.correction, block.sample, kOfUpstream)[channel] = statistic(kScale);
  exact_row<T>(dx.correction, block.sample, kOfRaw)[channel] = of_raw;
  exact_row<T>(dx.correction, block.sample, kConstant)[channel] =
      -inverse_std * mean - of_raw * statistic(kCentre);
  exact_row<T>(dx.dgamma, block.sample)[channel] = sums[kSlice + c] * inverse_std;
  exact_row<T>(dx.dbeta, block.sample)[channel] = sums[c];
}

}  // namespace unitfast::cuda
