// The colour-cast predictor's 7x7 adaptive max pool, over the first view of each image.
#pragma once

#include "norm.h"

namespace unitfast {

constexpr Index kPoolCells = 7;

inline Index cell_start(Index cell, Index size) { return cell * size / kPoolCells; }
inline Index cell_end(Index cell, Index size) { return ceil_div((cell + 1) * size, kPoolCells); }

template <class T>
void pool(int threads, Activation<T> x, View<T, 4> pooled, View<Index, 4> winners) {
  const Index images = pooled.size[0], views = x.batch() / images, width = x.width();
  parallel_range(threads, images * kPoolCells * kPoolCells, [&](Index cell, Index end) {
    for (; cell < end; ++cell) {
      const Index j = cell % kPoolCells, i = cell / kPoolCells % kPoolCells,
                  n = cell / kPoolCells / kPoolCells;
      const Index top = cell_start(i, x.height()), left = cell_start(j, width);
      const Index rows = cell_end(i, x.height()) - top, columns = cell_end(j, width) - left;
      for (Index c = 0; c < x.channels(); c += kLanes<T>) {
        const auto value = x.activated(x.pixel(n * views, top * width + left), n * views, c);
        Vec<T> best = value(0);
        Vec<Integer<T>> winner{};  // counted within the cell
        for (Index y = 0; y < rows; ++y) {
          for (Index column = 0; column < columns; ++column) {
            const Vec<T> candidate = value(y * width + column);
            const auto wins = (candidate > best) | (candidate != candidate);
            best = wins ? candidate : best;
            winner = wins ? splat(Integer<T>(y * columns + column)) : winner;
          }
        }
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          *pooled.at(n, c + lane, i, j) = best[lane];
          *winners.at(n, c + lane, i, j) =
              (top + winner[lane] / columns) * width + left + winner[lane] % columns;
        }
      }
    }
  });
}

// Adds the gradient of every cell that was won in row y to that row, [width, channels].
template <class T>
void add_pool_gradient(const View<T, 4>& dpooled, const View<Index, 4>& winners, Index n, Index y,
                       Index height, Index width, T* row) {
  const Index C = dpooled.size[1];
  for (Index i = 0; i < kPoolCells; ++i) {
    if (y < cell_start(i, height) || y >= cell_end(i, height)) continue;
    for (Index c = 0; c < C; ++c) {
      for (Index j = 0; j < kPoolCells; ++j) {
        const Index x = *winners.at(n, c, i, j) - y * width;
        if (x >= 0 && x < width) row[x * C + c] += *dpooled.at(n, c, i, j);
      }
    }
  }
}

}  // namespace unitfast
