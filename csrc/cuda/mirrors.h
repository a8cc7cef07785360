// The input's gradient through the padding. window.h gives each pixel the gradient of its own
// position; pixels near an edge also get that of each padding position that mirrors them.
#pragma once

#include "window.h"

namespace unitfast::cuda {

// body(p) for each position p of the padded axis with reflect(p) == i, including i.
template <class F>
UNITFAST_INLINE void for_mirrors(int i, int size, int radius, F body) {
  const int step = period(size), sides = i == 0 || i == size - 1 ? 1 : 2;
  UNITFAST_ROLLED
  for (int side = 0; side < sides; ++side) {
    int p = side ? step - i : i;
    UNITFAST_ROLLED
    while (p - step >= -radius) p -= step;
    UNITFAST_ROLLED
    for (; p < size + radius; p += step) body(p);
  }
}

// Along one axis of a tile: `before` positions near the image's start, then `inner` ones that
// nothing mirrors, then the rest of the `near` ones.
struct Margins {
  int before, inner, near;

  UNITFAST_INLINE Margins(int start, int length, int size, int radius)
      : before(larger(smaller(radius + 1 - start, length), 0)),
        inner(larger(smaller(size - 1 - radius - start, length) - before, 0)),
        near(length - inner) {}

  UNITFAST_INLINE int nth_near(int n) const { return n < before ? n : n + inner; }
};

// The pixels of a tile that may be mirrored, numbered so that they spread over all threads.
struct Border {
  Margins rows, columns;
  int in_whole_rows, pixels;

  UNITFAST_INLINE Border(const Problem& problem, const Tile& tile, int radius)
      : rows(tile.top, tile.rows, problem.height, radius),
        columns(tile.left, tile.columns, problem.width, radius),
        in_whole_rows(rows.near * tile.columns),
        pixels(in_whole_rows + rows.inner * columns.near) {}
};

// Reflection never moves two positions apart, so all that a mirror reads is in its pixel's halo.
template <class T>
UNITFAST_INLINE void add_mirrors(const Block<T>& block, int thread, const Tile& tile, const Border& border,
                                 int branch) {
  const Plan& plan = block.plan;
  const int height = block.problem.height, width = block.problem.width;
  const int size = block.problem.branch[branch].size, radius = size / 2, c = thread % kSlice;
  const T* gradient = block.shared + plan.gradient + c * plan.plane + plan.origin;
  const T* taps = block.shared + plan.taps[branch] + c * size * tap_pitch(size);
  UNITFAST_ROLLED
  for (int n = thread / kSlice; n < border.pixels; n += Shape<T>::kThreads / kSlice) {
    const int beside = n - border.in_whole_rows;
    const int row =
        beside < 0 ? border.rows.nth_near(n / tile.columns) : border.rows.before + beside % border.rows.inner;
    const int column = beside < 0 ? n % tile.columns : border.columns.nth_near(beside / border.rows.inner);
    const int y = tile.top + row, x = tile.left + column;
    T sum = 0;
    for_mirrors(y, height, radius, [&](int py) {
      for_mirrors(x, width, radius, [&](int px) {
        if (py == y && px == x) return;
        const int top = py - radius, left = px - radius;
        const int first_kx = larger(-left, 0), count = smaller(size, width - left) - first_kx;
        UNITFAST_ROLLED
        for (int ky = larger(-top, 0); ky < smaller(size, height - top); ++ky) {
          const T* tap_row = taps + ky * tap_pitch(size) + first_kx;
          const T* values = gradient + (top + ky - tile.top) * plan.pitch + (left + first_kx - tile.left);
          for (int i = 0; i < count; ++i) sum += tap_row[i] * values[i];
        }
      });
    });
    block.shared[plan.result + c * Shape<T>::kResultPlane + row * Shape<T>::kColumns + column] += sum;
  }
}

}  // namespace unitfast::cuda
