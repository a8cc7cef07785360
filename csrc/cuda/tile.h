// Moves tiles between tensors and shared memory, where each channel is a plane of its own. A
// thread moves the same four channels of every pixel it visits, so their factors stay in registers.
// Planes lie an odd number of quads apart, which keeps these transposes off each other's banks.
#pragma once

#include "norm.h"

namespace unitfast::cuda {

// The units in which window.h reads a tile. A partial tile is filled up to whole ones.
constexpr int kPatchRows = 2, kPatchColumns = 8, kRunColumns = 16;

struct Tile {
  int top, left, rows, columns;  // the part that lies in the image
};

template <class T>
UNITFAST_INLINE Tile tile_at(const Block<T>& block, int index) {
  const int top = index / block.plan.tiles_across * Shape<T>::kRows;
  const int left = index % block.plan.tiles_across * Shape<T>::kColumns;
  return {top, left, smaller(Shape<T>::kRows, block.problem.height - top),
          smaller(Shape<T>::kColumns, block.problem.width - left)};
}

UNITFAST_INLINE int period(int size) { return larger(2 * size - 2, 1); }

// Reflection padding as an index rule. On tiny maps it repeats, as numpy.pad does.
UNITFAST_INLINE int reflect(int i, int size) {
  UNITFAST_ROLLED
  do {
    i = abs(i);
    i = smaller(i, period(size) - i);
  } while (i < 0);
  return i;
}

template <class T>
UNITFAST_INLINE int channel_of(const Block<T>& block, int thread) {
  return block.first_channel() + thread % kQuads * 4;
}

// Fills `buffer` with the tile and its halo: value(i, load(y, x)) for the thread's i-th channel.
// A thread keeps to one column, and issues `InFlight` loads before it waits for the first. The
// compiler would sink them past any branch, one wait each. So a thread that runs out of rows
// repeats its last, and zero padding reads a pixel of the image and drops it.
template <bool Reflected, int InFlight, class T, class Load, class Value>
UNITFAST_INLINE void fill_halo(const Block<T>& block, int thread, const Tile& tile, int radius, int buffer,
                               Load load, Value value) {
  constexpr int kPixels = Shape<T>::kThreads / kQuads;
  static_assert(kPixels >= Shape<T>::kColumns + kLargestKernel - 1);
  const int height = block.problem.height, width = block.problem.width;
  const int pitch = block.plan.pitch, plane = block.plan.plane;
  const int columns = round_up(tile.columns, kRunColumns) + 2 * radius;
  const int rows = round_up(tile.rows, kPatchRows) + 2 * radius;
  const int step = kPixels / columns, first_row = thread / kQuads / columns,
            column = thread / kQuads % columns;
  if (first_row >= step) return;
  const auto source = [](int i, int size) {
    return Reflected ? reflect(i, size) : smaller(larger(i, 0), size - 1);
  };
  const int top = tile.top - radius, x = tile.left - radius + column, source_x = source(x, width);
  T* to =
      block.shared + buffer + thread % kQuads * 4 * plane + block.plan.origin - radius * (pitch + 1) + column;
  UNITFAST_ROLLED
  for (int first = first_row; first < rows; first += InFlight * step) {
    int row[InFlight] = {first}, source_y[InFlight];
    decltype(load(0, 0)) loaded[InFlight];
    UNITFAST_UNROLL
    for (int n = 1; n < InFlight; ++n) row[n] = first + n * step < rows ? first + n * step : row[n - 1];
    UNITFAST_UNROLL
    for (int n = 0; n < InFlight; ++n) source_y[n] = source(top + row[n], height);
    UNITFAST_UNROLL
    for (int n = 0; n < InFlight; ++n) loaded[n] = load(source_y[n], source_x);
    UNITFAST_UNROLL
    for (int n = 0; n < InFlight; ++n) {
      const bool kept = Reflected || (source_x == x && source_y[n] == top + row[n]);
      UNITFAST_UNROLL
      for (int i = 0; i < 4; ++i) {
        const T filled = value(i, loaded[n]);
        to[i * plane + row[n] * pitch] = kept ? filled : T(0);
      }
    }
  }
}

// The activated input, padded by reflection.
template <class T>
UNITFAST_INLINE void load_input(const Block<T>& block, int thread, const Tile& tile) {
  const Problem& problem = block.problem;
  const int channel = channel_of(block, thread);
  const Normaliser<T> norm(block, problem.x.of, channel);
  with_format<T>(problem.x.of.raw, [&](auto format) {
    using Source = typename decltype(format)::type;
    const Source raw(problem.x.of.raw, block.sample, channel, problem.channels);
    fill_halo<true, Source::kInFlight>(
        block, thread, tile, problem.branch[0].size / 2, block.plan.input,
        [&](int y, int x) { return raw.load(y, x); },
        [&](int i, const auto& quad) { return norm.activated(i, T(quad.at[i])); });
  });
}

template <class S>
struct GradientPixel {
  Quad<S> upstream, raw;
};

// The gradient of a branch's output, corrected for its GroupNorm if it has one, padded by zeros.
template <class T>
UNITFAST_INLINE void load_gradient(const Block<T>& block, int thread, const Tile& tile,
                                   const Branch& branch) {
  const Problem& problem = block.problem;
  const Gradient& dz = branch.z;
  const int channel = channel_of(block, thread), radius = branch.size / 2, buffer = block.plan.gradient;
  with_format<T>(dz.upstream, [&](auto format) {
    using Source = typename decltype(format)::type;
    using Pixel = GradientPixel<typename Source::Stored>;
    const Source upstream(dz.upstream, block.sample, channel, problem.channels);
    if (!problem.normalised) {
      fill_halo<false, Source::kInFlight>(
          block, thread, tile, radius, buffer, [&](int y, int x) { return upstream.load(y, x); },
          [](int i, const auto& quad) { return T(quad.at[i]); });
    } else if constexpr (Source::kPacked) {
      const Source raw(dz.of.raw, block.sample, channel, problem.channels);
      const auto factor = [&](int which) { return factors<T>(block, dz.correction, which, channel, 0); };
      const Quad<T> p = factor(kOfUpstream), q = factor(kOfRaw), r = factor(kConstant);
      fill_halo<false, Source::kInFlight / 2>(
          block, thread, tile, radius, buffer,
          [&](int y, int x) { return Pixel{upstream.load(y, x), raw.load(y, x)}; },
          [&](int i, const Pixel& pixel) {
            return p.at[i] * T(pixel.upstream.at[i]) + (q.at[i] * T(pixel.raw.at[i]) + r.at[i]);
          });
    }
  });
}

// Stores the result tile and adds to the thread's moments, which are those of the rounded values.
// In backward the result first passes back through the input's ReLU.
template <bool Backward, class T>
UNITFAST_INLINE void store_result(const Block<T>& block, int thread, const Tile& tile, const Tensor& tensor,
                                  T* moments) {
  constexpr int kThreads = Shape<T>::kThreads, kColumns = Shape<T>::kColumns;
  constexpr int kRowStep = kThreads / kQuads / kColumns, kPixels = Shape<T>::kRows / kRowStep;
  const Problem& problem = block.problem;
  const Activation& x = problem.x.of;
  const int channel = channel_of(block, thread);
  const int column = thread / kQuads % kColumns, first_row = thread / kQuads / kColumns;
  if (column >= tile.columns) return;
  const T* result = block.shared + block.plan.result + thread % kQuads * 4 * Shape<T>::kResultPlane + column;
  const Normaliser<T> norm(block, x, channel);
  const Quad<T> centre = factors<T>(block, x.stats, kCentre, channel, 0);
  T sums[kThreadMoments] = {};
  with_format<T>(tensor, [&](auto format) {
    using Target = typename decltype(format)::type;
    using S = typename Target::Stored;
    const Target target(tensor, block.sample, channel, problem.channels);
    const bool gated = Backward && Target::kPacked && problem.normalised;
    Quad<S> raw[kPixels] = {};
    if (gated) {
      const Target input(x.raw, block.sample, channel, problem.channels);
      UNITFAST_UNROLL
      for (int n = 0; n < kPixels; ++n)
        raw[n] = input.load(tile.top + smaller(first_row + n * kRowStep, tile.rows - 1), tile.left + column);
    }
    Quad<S> rounded[kPixels];
    UNITFAST_UNROLL
    for (int n = 0; n < kPixels; ++n) {
      const int row = first_row + n * kRowStep;
      UNITFAST_UNROLL
      for (int i = 0; i < 4; ++i) {
        const T value = result[i * Shape<T>::kResultPlane + row * kColumns], source = T(raw[n].at[i]);
        const bool dropped = (row >= tile.rows) | (gated & norm.clipped(i, source));
        rounded[n].at[i] = S(dropped ? T(0) : value);
        if (!Target::kPacked) continue;
        const T stored = T(rounded[n].at[i]);
        sums[i] += stored;
        sums[4 + i] += stored * (Backward ? source - centre.at[i] : stored);
      }
    }
    UNITFAST_UNROLL
    for (int n = 0; n < kPixels; ++n)
      if (const int row = first_row + n * kRowStep; row < tile.rows)
        target.store(tile.top + row, tile.left + column, rounded[n]);
  });
  if (!problem.normalised) return;
  UNITFAST_UNROLL
  for (int i = 0; i < kThreadMoments; ++i) moments[i * kThreads + thread] += sums[i];
}

}  // namespace unitfast::cuda
