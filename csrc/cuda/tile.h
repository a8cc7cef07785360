// Moves tiles between tensors and shared memory, where each channel is a plane of its own. A
// thread moves the same four channels of every pixel it visits, so their factors stay in registers.
// Planes lie an odd number of quads apart, which keeps these transposes off each other's banks.
#pragma once

#include "norm.h"

namespace unitfast::cuda {

// The units in which window.h reads a tile. A partial tile is filled up to whole ones.
constexpr int kPatchRows = 2, kPatchColumns = 8, kRunColumns = 16;
// Pixels whose loads a thread issues before it waits for the first.
constexpr int kPixelsInFlight = 4;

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

// Reflection padding as an index rule. On tiny maps it repeats, as numpy.pad does.
UNITFAST_INLINE int reflect(int i, int size) {
  UNITFAST_ROLLED
  while (unsigned(i) >= unsigned(size)) i = size == 1 ? 0 : i < 0 ? -i : 2 * size - 2 - i;
  return i;
}

// Fills `buffer` with the tile and its halo: value(i, load(y, x)) for the thread's i-th channel.
template <class T, class Load, class Value>
UNITFAST_INLINE void fill_halo(const Block<T>& block, int thread, const Tile& tile, int radius, int buffer,
                               Load load, Value value) {
  constexpr int kStep = Shape<T>::kThreads / kQuads, kFractionBits = 20;
  const int pitch = block.plan.pitch, plane = block.plan.plane;
  const int columns = round_up(tile.columns, kRunColumns) + 2 * radius;
  const int pixels = columns * (round_up(tile.rows, kPatchRows) + 2 * radius);
  const int per_column = (1 << kFractionBits) / columns + 1;  // exact while pixels * columns < 2^20
  T* corner = block.shared + buffer + thread % kQuads * 4 * plane + block.plan.origin - radius * (pitch + 1);
  UNITFAST_ROLLED
  for (int first = thread / kQuads; first < pixels; first += kPixelsInFlight * kStep) {
    decltype(load(0, 0)) loaded[kPixelsInFlight];
    int place[kPixelsInFlight];
    UNITFAST_UNROLL
    for (int n = 0; n < kPixelsInFlight; ++n) {
      const int pixel = smaller(first + n * kStep, pixels - 1);
      const int row = pixel * per_column >> kFractionBits, column = pixel - row * columns;
      place[n] = row * pitch + column;
      loaded[n] = load(tile.top - radius + row, tile.left - radius + column);
    }
    UNITFAST_UNROLL
    for (int n = 0; n < kPixelsInFlight; ++n) {
      if (first + n * kStep >= pixels) continue;
      UNITFAST_UNROLL
      for (int i = 0; i < 4; ++i) corner[i * plane + place[n]] = value(i, loaded[n]);
    }
  }
}

template <class T>
UNITFAST_INLINE int channel_of(const Block<T>& block, int thread) {
  return block.first_channel() + thread % kQuads * 4;
}

// The activated input, padded by reflection.
template <class T>
UNITFAST_INLINE void load_input(const Block<T>& block, int thread, const Tile& tile) {
  const Problem& problem = block.problem;
  const int channel = channel_of(block, thread);
  const Normaliser<T> norm(block, problem.x.of, channel);
  with_format<T>(problem.x.of.raw, [&](auto format) {
    const typename decltype(format)::type raw(problem.x.of.raw, block.sample, channel, problem.channels);
    fill_halo(
        block, thread, tile, problem.branch[0].size / 2, block.plan.input,
        [&](int y, int x) { return raw.load(reflect(y, problem.height), reflect(x, problem.width)); },
        [&](int i, const auto& quad) { return norm.activated(i, T(quad.at[i])); });
  });
}

template <class S>
struct GradientPixel {
  Quad<S> upstream, raw;
  bool inside;
};

// The corrected gradient of a branch's output, padded by zeros.
template <class T>
UNITFAST_INLINE void load_gradient(const Block<T>& block, int thread, const Tile& tile,
                                   const Branch& branch) {
  const Problem& problem = block.problem;
  const Gradient& dz = branch.z;
  const int channel = channel_of(block, thread);
  const Quad<T> p = factors<T>(block, dz.correction, kOfUpstream, channel, 1),
                q = factors<T>(block, dz.correction, kOfRaw, channel, 0),
                r = factors<T>(block, dz.correction, kConstant, channel, 0);
  with_format<T>(dz.upstream, [&](auto format) {
    using Source = typename decltype(format)::type;
    using Pixel = GradientPixel<typename Source::Stored>;
    const Source upstream(dz.upstream, block.sample, channel, problem.channels);
    const Source raw(dz.of.raw, block.sample, channel, problem.channels);
    fill_halo(
        block, thread, tile, branch.size / 2, block.plan.gradient,
        [&](int y, int x) {
          Pixel pixel{};
          pixel.inside = unsigned(y) < unsigned(problem.height) && unsigned(x) < unsigned(problem.width);
          if (pixel.inside) pixel.upstream = upstream.load(y, x);
          if (pixel.inside && problem.normalised) pixel.raw = raw.load(y, x);
          return pixel;
        },
        [&](int i, const Pixel& pixel) {
          const T value = p.at[i] * T(pixel.upstream.at[i]) + (q.at[i] * T(pixel.raw.at[i]) + r.at[i]);
          return pixel.inside ? value : T(0);
        });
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
    const Target input(x.raw, block.sample, channel, problem.channels);
    const bool gated = Backward && problem.normalised;
    Quad<S> raw[kPixels] = {};
    UNITFAST_UNROLL
    for (int n = 0; n < kPixels; ++n)
      if (const int row = first_row + n * kRowStep; gated && row < tile.rows)
        raw[n] = input.load(tile.top + row, tile.left + column);
    UNITFAST_UNROLL
    for (int n = 0; n < kPixels; ++n) {
      const int row = first_row + n * kRowStep;
      if (row >= tile.rows) continue;
      Quad<S> rounded;
      UNITFAST_UNROLL
      for (int i = 0; i < 4; ++i) {
        const T value = result[i * Shape<T>::kResultPlane + row * kColumns], source = T(raw[n].at[i]);
        rounded.at[i] = S(gated && norm.clipped(i, source) ? T(0) : value);
        const T stored = T(rounded.at[i]);
        sums[i] += stored;
        sums[4 + i] += stored * (Backward ? source - centre.at[i] : stored);
      }
      target.store(tile.top + row, tile.left + column, rounded);
    }
  });
  if (!problem.normalised) return;
  UNITFAST_UNROLL
  for (int i = 0; i < kThreadMoments; ++i) moments[i * kThreads + thread] += sums[i];
}

}  // namespace unitfast::cuda
