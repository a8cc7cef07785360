// The arithmetic, on tiles in shared memory. A row of a tile is read into registers as aligned
// quads, and a kernel row slides over it there.
#pragma once

#include <type_traits>

#include "tile.h"

namespace unitfast::cuda {

// Columns on either side of a tile, and the length of a stored kernel row: both whole quads.
UNITFAST_INLINE constexpr int margin(int size) { return round_up(size / 2, 4); }
UNITFAST_INLINE constexpr int tap_pitch(int size) { return round_up(size, 4); }

// body(size as a constant). Only the loops below exist once for each size.
template <int K = kSmallestKernel, class F>
UNITFAST_INLINE void with_size(int size, F body) {
  if (size == K) return body(std::integral_constant<int, K>{});
  if constexpr (K < kLargestKernel) with_size<K + 2>(size, body);
}

template <class T, int N>
struct Registers {
  Quad<T> quads[N / 4];

  UNITFAST_INLINE static Registers load(const T* from) {
    Registers loaded;
    UNITFAST_UNROLL
    for (int i = 0; i < N / 4; ++i) loaded.quads[i] = reinterpret_cast<const Quad<T>*>(from)[i];
    return loaded;
  }
  UNITFAST_INLINE void store(T* to) const {
    UNITFAST_UNROLL
    for (int i = 0; i < N / 4; ++i) reinterpret_cast<Quad<T>*>(to)[i] = quads[i];
  }
  UNITFAST_INLINE T& operator[](int i) { return quads[i / 4].at[i % 4]; }
  UNITFAST_INLINE T operator[](int i) const { return quads[i / 4].at[i % 4]; }
};

// sums[j] += sum over t of taps[t] * window[Skip + j + t].
template <int Outputs, int Taps, int Skip, class Sums, class Row, class Window>
UNITFAST_INLINE void slide(Sums& sums, const Row& taps, const Window& window) {
  UNITFAST_UNROLL
  for (int t = 0; t < Taps; ++t) {
    UNITFAST_UNROLL
    for (int j = 0; j < Outputs; ++j) sums[j] += taps[t] * window[Skip + j + t];
  }
}

// One row of [kSlice, size, tap_pitch]. The input's gradient is a correlation with the flipped kernel.
template <class T>
UNITFAST_INLINE void load_taps(const Block<T>& block, int row, int branch) {
  static_assert(kSlice * kLargestKernel <= Shape<T>::kThreads);
  const Tensor& weight = block.problem.branch[branch].weight;
  const int size = block.problem.branch[branch].size;
  if (row >= kSlice * size) return;
  const bool flip = block.problem.backward;
  const int channel = smaller(block.first_channel() + row / size, block.problem.channels - 1);
  const int ky = flip ? size - 1 - row % size : row % size;
  const Index step = flip ? -weight.stride[3] : weight.stride[3];
  T* to = block.shared + block.plan.taps[branch] + row * tap_pitch(size);
  with_elements(weight, [&](auto* elements) {
    const auto* from = elements + channel * weight.stride[0] + ky * weight.stride[2] +
                       (flip ? size - 1 : 0) * weight.stride[3];
    T taps[kLargestKernel];
    UNITFAST_UNROLL
    for (int kx = 0; kx < kLargestKernel; ++kx) taps[kx] = T(from[unsigned(smaller(kx, size - 1)) * step]);
    UNITFAST_UNROLL
    for (int kx = 0; kx < kLargestKernel; ++kx) to[smaller(kx, size - 1)] = taps[kx];
  });
}

// Correlates `buffer` with a branch's taps into the result tile. A thread makes two rows of eight
// outputs, so each row that it reads serves two kernel rows. Eight neighbouring threads read four
// patches of two channels, which lie in different banks.
template <int K, class T>
UNITFAST_INLINE void correlate(const Block<T>& block, int thread, const Tile& tile, int buffer, int branch,
                               bool add) {
  constexpr int kColumns = Shape<T>::kColumns, kAcross = kColumns / kPatchColumns, kSkip = margin(K) - K / 2;
  static_assert(kAcross * kSlice * (Shape<T>::kRows / kPatchRows) <= Shape<T>::kThreads);
  using Sums = Registers<T, kPatchColumns>;
  using Taps = Registers<T, tap_pitch(K)>;
  using Window = Registers<T, kPatchColumns + 2 * margin(K)>;
  const Plan& plan = block.plan;
  const int column = thread % kAcross * kPatchColumns, c = thread / kAcross % kSlice;
  const int row = thread / (kAcross * kSlice) * kPatchRows;
  if (row >= tile.rows || column >= tile.columns) return;
  const T* input =
      block.shared + buffer + c * plan.plane + plan.origin + (row - K / 2) * plan.pitch + column - margin(K);
  const T* taps = block.shared + plan.taps[branch] + c * K * tap_pitch(K);
  T* result = block.shared + plan.result + c * Shape<T>::kResultPlane + row * kColumns + column;

  Sums upper{}, lower{};
  if (add) upper = Sums::load(result), lower = Sums::load(result + kColumns);
  Window window = Window::load(input);
  UNITFAST_UNROLL_TWICE
  for (int ky = 0; ky < K; ++ky) {
    const Taps tap_row = Taps::load(taps + ky * tap_pitch(K));
    const Window next = Window::load(input + (ky + 1) * plan.pitch);
    slide<kPatchColumns, K, kSkip>(upper, tap_row, window);
    slide<kPatchColumns, K, kSkip>(lower, tap_row, next);
    window = next;
  }
  upper.store(result);
  lower.store(result + kColumns);
}

// Threads that share each kernel row's gradient. Their sums are [kx, part, ky, kSlice].
template <class T>
UNITFAST_INLINE constexpr int tap_parts(int size) {
  return Shape<T>::kThreads / (kSlice * size);
}

// A kernel row's gradient is the same correlation, with the output's gradient as the taps.
template <int K, class T>
UNITFAST_INLINE void add_tap_gradients(const Block<T>& block, int thread, const Tile& tile, int branch) {
  constexpr int kParts = tap_parts<T>(K), kAcross = Shape<T>::kColumns / kRunColumns;
  static_assert(kParts > 0);
  const Plan& plan = block.plan;
  const int c = thread % kSlice, ky = thread / kSlice % K, part = thread / (kSlice * K);
  if (part >= kParts) return;
  const T* gradient = block.shared + plan.gradient + c * plan.plane + plan.origin;
  const T* input =
      block.shared + plan.input + c * plan.plane + plan.origin + (ky - K / 2) * plan.pitch - margin(K);
  T sums[K] = {};
  UNITFAST_ROLLED
  for (int run = part; run < tile.rows * kAcross; run += kParts) {
    const int column = run % kAcross * kRunColumns, offset = run / kAcross * plan.pitch + column;
    if (column >= tile.columns) continue;
    slide<K, kRunColumns, margin(K) - K / 2>(sums, Registers<T, kRunColumns>::load(gradient + offset),
                                             Registers<T, kRunColumns + 2 * margin(K)>::load(input + offset));
  }
  UNITFAST_UNROLL
  for (int kx = 0; kx < K; ++kx)
    block.shared[plan.tap_sums[branch] + kx * kParts * K * kSlice + thread] += sums[kx];
}

}  // namespace unitfast::cuda
