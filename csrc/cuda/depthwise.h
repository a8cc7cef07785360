// What one block does, forward and backward, and the memory that it needs for that.
#pragma once

#include <climits>

#include "mirrors.h"

namespace unitfast::cuda {

// Bounds what the last block adds up. It depends on neither batch nor device, so nor do the bits.
constexpr int kMostBlocksPerSlice = 128;

template <class T>
bool make_plan(const Problem& problem, Plan& plan) {
  using S = Shape<T>;
  for (int b = 0; b < problem.branches; ++b)
    if (problem.branch[b].size < kSmallestKernel || problem.branch[b].size > kLargestKernel) return false;
  if (problem.normalised && (problem.channels % kGroups || kSlice % (problem.channels / kGroups)))
    return false;

  plan.slices = ceil_div(problem.channels, kSlice);
  plan.tiles_across = ceil_div(problem.width, S::kColumns);
  const Index tiles = Index(plan.tiles_across) * ceil_div(problem.height, S::kRows);
  if (tiles > INT_MAX / 2) return false;
  plan.tiles = tiles;
  plan.blocks = ceil_div(plan.tiles, ceil_div(plan.tiles, kMostBlocksPerSlice));
  plan.grid = Index(problem.batch) * plan.slices * plan.blocks;

  const int size = problem.branch[0].size, written = problem.backward ? 1 : problem.branches;
  plan.pitch = S::kColumns + 2 * margin(size);
  plan.plane = (S::kRows + size - 1) * plan.pitch + 4;
  plan.origin = size / 2 * plan.pitch + margin(size);
  plan.shared_size = 0;
  const auto reserve = [&](int count) { return (plan.shared_size += count) - count; };
  plan.input = reserve(kSlice * plan.plane);
  plan.gradient = reserve(problem.backward ? kSlice * plan.plane : 0);
  plan.result = reserve(kSlice * S::kResultPlane);
  for (int b = 0; b < problem.branches; ++b)
    plan.taps[b] = reserve(kSlice * problem.branch[b].size * tap_pitch(problem.branch[b].size));
  // Everything from here to `is_last` starts at zero.
  plan.moments = reserve(problem.normalised ? written * kThreadMoments * S::kThreads : 0);
  plan.partial_size = problem.normalised ? written * kSliceMoments : 0;
  for (int b = 0; b < problem.branches; ++b) {
    const int K = problem.branch[b].size, taps = problem.branch[b].dweight.data ? kSlice * K * K : 0;
    plan.tap_sums[b] = reserve(tap_parts<T>(K) * taps);
    plan.partial_dweight[b] = plan.partial_size;
    plan.partial_size += taps;
  }
  plan.is_last = reserve(1);
  plan.shared_bytes = plan.shared_size * sizeof(T);
  return plan.grid <= INT_MAX;
}

// Shares a phase with the first tile's load. The branches' taps go to different warps.
template <class T>
UNITFAST_INLINE void prepare(const Block<T>& block, int thread) {
  constexpr int kThreads = Shape<T>::kThreads;
  UNITFAST_ROLLED
  for (int b = 0; b < block.problem.branches; ++b) load_taps(block, b ? kThreads - 1 - thread : thread, b);
  UNITFAST_ROLLED
  for (int i = block.plan.moments + 4 * thread; i < block.plan.is_last; i += 4 * kThreads)
    Registers<T, 4>{}.store(block.shared + i);
}

template <class T>
UNITFAST_INLINE void forward(const Block<T>& block) {
  const Problem& problem = block.problem;
  for (int index = block.rank; index < block.plan.tiles; index += block.plan.blocks) {
    const Tile tile = tile_at(block, index);
    block.phase([&](int thread) {
      if (index == block.rank) prepare(block, thread);
      load_input(block, thread, tile);
    });
    UNITFAST_ROLLED
    for (int b = 0; b < problem.branches; ++b) {
      block.phase([&](int thread) {
        with_size(problem.branch[b].size, [&](auto size) {
          correlate<decltype(size)::value>(block, thread, tile, block.plan.input, b, false);
        });
      });
      block.phase([&](int thread) {
        store_result<false>(block, thread, tile, problem.branch[b].z.of.raw, thread_moments(block, b));
      });
    }
  }
  if (!problem.normalised) return;
  publish_moments(block, problem.branches);
  if (!block.arrives_last()) return;
  finish_moments(block, problem.branches, [&](int b, int c, const double* moments) {
    write_statistics(block, problem.branch[b].z.of, c, moments);
  });
}

// As [kx, ky, kSlice].
template <class T>
UNITFAST_INLINE void publish_weight_gradient(const Block<T>& block, int thread, int branch) {
  const int size = block.problem.branch[branch].size, parts = tap_parts<T>(size), column = size * kSlice;
  for (int i = thread; i < size * column; i += Shape<T>::kThreads) {
    const T* sums = block.shared + block.plan.tap_sums[branch] + i / column * parts * column + i % column;
    T sum = 0;
    for (int part = 0; part < parts; ++part) sum += sums[part * column];
    block.partials(block.rank)[block.plan.partial_dweight[branch] + i] = sum;
  }
}

template <class T>
UNITFAST_INLINE void write_weight_gradient(const Block<T>& block, int thread, int branch) {
  const int size = block.problem.branch[branch].size;
  for (int i = thread; i < size * size * kSlice; i += Shape<T>::kThreads) {
    const int channel = block.first_channel() + i % kSlice, ky = i / kSlice % size, kx = i / kSlice / size;
    if (channel >= block.problem.channels) continue;
    exact_row<T>(block.problem.branch[branch].dweight,
                 block.sample)[(Index(channel) * size + ky) * size + kx] =
        block.template total<T>(block.plan.partial_dweight[branch] + i);
  }
}

// Both gradients come from one read of each tensor.
template <class T>
UNITFAST_INLINE void backward(const Block<T>& block) {
  const Problem& problem = block.problem;
  const bool need_input = problem.x.upstream.data, need_weights = problem.branch[0].dweight.data;
  for (int index = block.rank; index < block.plan.tiles; index += block.plan.blocks) {
    const Tile tile = tile_at(block, index);
    UNITFAST_ROLLED
    for (int b = 0; b < problem.branches; ++b) {
      block.phase([&](int thread) {
        if (b == 0 && index == block.rank) prepare(block, thread);
        if (b == 0 && need_weights) load_input(block, thread, tile);
        load_gradient(block, thread, tile, problem.branch[b]);
      });
      block.phase([&](int thread) {
        with_size(problem.branch[b].size, [&](auto size) {
          constexpr int K = decltype(size)::value;
          if (need_input) correlate<K>(block, thread, tile, block.plan.gradient, b, b > 0);
          if (need_weights) add_tap_gradients<K>(block, thread, tile, b);
        });
      });
      const Border border(problem, tile, problem.branch[b].size / 2);
      if (need_input && border.pixels > 0)
        block.phase([&](int thread) { add_mirrors(block, thread, tile, border, b); });
    }
    if (need_input)
      block.phase([&](int thread) {
        store_result<true>(block, thread, tile, problem.x.upstream, thread_moments(block, 0));
      });
  }
  if (!need_weights) return;  // only the plain operator, which has no moments either
  if (problem.normalised) publish_moments(block, 1);
  block.phase([&](int thread) {
    for (int b = 0; b < problem.branches; ++b) publish_weight_gradient(block, thread, b);
  });
  if (!block.arrives_last()) return;
  block.phase([&](int thread) {
    for (int b = 0; b < problem.branches; ++b) write_weight_gradient(block, thread, b);
  });
  if (problem.normalised)
    finish_moments(block, 1,
                   [&](int, int c, const double* sums) { write_correction(block, problem.x, c, sums); });
}

}  // namespace unitfast::cuda
