// Large depthwise kernels three output rows at a time, by Winograd's F(3, 3) down the columns.
// A kernel is cut into segments of three rows about its centre, and each segment takes five
// row convolutions in place of nine. Segments and outputs have the same step, so one transformed
// group of rows serves every segment of both kernels.
#pragma once

#include "norm.h"
#include "strips.h"

namespace unitfast {

constexpr int kTriple = 3, kPoints = 5;  // the points are 0, 1, -1, 2 and infinity

template <class V>
inline std::array<V, kPoints> transform_kernel(V a, V b, V c) {
  return {a / 2, -(a + b + c) / 2, (b - a - c) / 6, (a + 2 * b + 4 * c) / 6, c};
}
inline constexpr auto transform_input = [](auto row) {
  const auto d0 = row(0), d1 = row(1), d2 = row(2), d3 = row(3), odd = d3 - d1, step = d3 - d2;
  return std::array{2 * (d0 - d2) + odd, step - 2 * d1, 2 * (d1 - d2) + step, odd, (row(4) - d2) - 2 * odd};
};
template <class V>
inline std::array<V, kTriple> transform_output(V m0, V m1, V m2, V m3, V m4) {
  const V sum = m1 + m2;
  return {(m0 + m3) + sum, 2 * m3 + (m1 - m2), (4 * m3 + m4) + sum};
}

// How a kernel is cut.
struct Segments {
  Index size, reach, count;

  explicit Segments(Index size) : size(size), reach((size + 1) / (2 * kTriple)), count(2 * reach + 1) {}
  // The kernel's row at row i of a segment. It may lie outside the kernel.
  Index row(Index segment, Index i) const { return size / 2 + kTriple * (segment - reach) + i - 1; }
  // Where a row of taps starts in [vector of channels, point, segment, kx].
  Index at(Index vector, Index point = 0, Index segment = 0) const {
    return ((vector * kPoints + point) * count + segment) * size;
  }
};

template <class T>
struct TripleKernel : Segments {
  Buffer<Vec<T>> taps;

  explicit TripleKernel(const View<T, 4>& weight)
      : Segments(weight.size[2]), taps(at(weight.size[0] / kLanes<T>), false) {
    for (Index v = 0; v < weight.size[0] / kLanes<T>; ++v) {
      for (Index segment = 0; segment < count; ++segment) {
        for (Index kx = 0; kx < size; ++kx) {
          const auto tap = [&](Index i) {
            const Index ky = row(segment, i);
            return ky >= 0 && ky < size ? gather(weight.at(v * kLanes<T>, 0, ky, kx), weight.stride[0])
                                        : Vec<T>{};
          };
          const auto points = transform_kernel(tap(0), tap(1), tap(2));
          for (Index p = 0; p < kPoints; ++p) taps[at(v, p, segment) + kx] = points[p];
        }
      }
    }
  }
};

// Room for strips of that many pixels and a last, partial tile. An odd number of cache lines
// spreads the strips over all of L1's sets.
inline Index strip_pitch(Index pixels) {
  return (ceil_div((pixels + kWindowOutputs) * kVectorBytes, 64) | 1) * 64 / kVectorBytes;
}

// Writes the strips [vector of channels, point] from reader(c)(i, x): pixel x of row i.
template <class T, class Transform, class Reader>
__attribute__((noinline, flatten)) void write_points(Index width, Index C, Index pitch, Vec<T>* strips,
                                                     Transform transform, Reader reader) {
  for_columns<T>(width, C, [&](Index c, Index first, auto run) {
    const auto value = reader(c);
    Vec<T>* to = strips + c / kLanes<T> * kPoints * pitch;
    for (Index k = 0, x = first; k < run; ++k, ++x) {
      const auto points = transform([&](Index i) { return value(i, x); });
      unroll<kPoints>([&](auto p) { to[p * pitch + x] = points[p]; });
    }
  });
}

// The points of `Rows` rows from y on, with reflection padding on both axes.
template <int Rows, class T, class Transform>
void read_points(const Activation<T>& x, Index b, Index y, Index radius, Index pitch, Vec<T>* strips,
                 Transform transform) {
  const Index C = x.channels(), width = x.width();
  const T* image = x.pixel(b, 0);
  std::array<Index, Rows> rows;
  for (Index i = 0; i < Rows; ++i) rows[i] = reflect(y + i, x.height()) * width * C;
  for (Index i = Rows - kTriple; i < Rows; ++i) lookahead().stream(image + rows[i], width * C, kTriple);
  strips += radius;
  write_points<T>(width, C, pitch, strips, transform, [=, &x](Index c) {
    return [=, read = x.activated(image, b, c)](Index i, Index at) { return read(at, rows[i]); };
  });
  for_padding(width, radius, [&](Index to, Index from) {
    for (Index strip = 0; strip < C / kLanes<T> * kPoints; ++strip)
      strips[strip * pitch + to] = strips[strip * pitch + from];
  });
}

// Where one vector of channels of three output rows comes from and goes to.
template <class T>
struct Triple {
  const Vec<T>* const* groups;  // one for each segment
  Index offset, pitch;          // of the first point's strip in a group, and to the next
  std::array<T*, kTriple> out, moments;
  Index channels;
};

template <class T, int N>
__attribute__((noinline, flatten)) void convolve_triple(const TripleKernel<T>& kernel, Index v,
                                                        const Triple<T> triple, Index x, Index end) {
  const Index size = kernel.size, segments = kernel.count, C = triple.channels;
  Lookahead& ahead = lookahead();
  Vec<T> sum[kTriple] = {}, squares[kTriple] = {};
  for (; x < end; x += N) {
    Vec<T> points[kPoints][N];
    Fetcher fetch = ahead.take(kPoints * segments * (size / 3), 3 * N);
    const Vec<T>* taps = kernel.taps + kernel.at(v);
    for (Index p = 0, at = triple.offset + x; p < kPoints; ++p, at += triple.pitch) {
      Vec<T> sums[N];
      unroll<N>([&](auto j) { sums[j] = Vec<T>{}; });
      for (Index segment = 0; segment < segments; ++segment, taps += size)
        correlate(sums, triple.groups[segment] + at, taps, size, fetch);
      unroll<N>([&](auto j) { points[p][j] = sums[j]; });
    }
    for (Index j = 0; j < std::min<Index>(N, end - x); ++j) {
      const auto rows =
          transform_output(points[0][j], points[1][j], points[2][j], points[3][j], points[4][j]);
      unroll<kTriple>([&](auto i) {
        store(triple.out[i] + (x + j) * C, rows[i]);
        sum[i] += rows[i];
        squares[i] += rows[i] * rows[i];
      });
    }
  }
  unroll<kTriple>(
      [&](auto i) { add_to(triple.moments[i], sum[i]), add_to(triple.moments[i] + C, squares[i]); });
}

template <class T>
void depthwise_in_triples(int threads, const Activation<T>& x, const std::vector<View<T, 4>>& weights,
                          const std::vector<Activation<T>>& outs) {
  constexpr int L = kLanes<T>, N = kWindowOutputs;
  const Index C = x.channels(), width = x.width(), height = x.height();
  const Bands bands(x.batch(), ceil_div(height, kTriple), kTriple * width);
  std::vector<Partials<T>> partials;
  for (size_t branch = 0; branch < weights.size(); ++branch) partials.emplace_back(bands, 2 * C);
  const Index radius = weights[0].size[2] / 2;
  const Index pitch = strip_pitch(width + 2 * radius);
  const Index in_whole_tiles = std::min((width + N / 2 - 1) / N * N, width);
  parallel(threads, bands, [&](Share share) {
    const std::vector<TripleKernel<T>> kernels(weights.begin(), weights.end());
    const Index reach = kernels[0].reach;
    auto groups =
        cache_rows<Vec<T>>(2 * reach + 1, C / L * kPoints * pitch, [&](Index b, Index key, Vec<T>* strips) {
          read_points<kPoints>(x, b, kTriple * (key - reach) - 1, radius, pitch, strips, transform_input);
        });
    std::vector<const Vec<T>*> near(2 * reach + 1);
    const Buffer<T> below((width + 2) * C);  // takes the moments and values of rows past the last
    for (const Band band : share) {
      const Index b = band.image;
      for (auto& sums : partials) sums.start(band);
      for (Index y = kTriple * band.first_row; y < kTriple * band.end_row; y += kTriple) {
        for (Index i = 0; i <= 2 * reach; ++i) near[i] = groups(b, y / kTriple + i);
        for (Index v = 0; v < C / L; ++v) {
          for (size_t branch = 0; branch < kernels.size(); ++branch) {
            const TripleKernel<T>& kernel = kernels[branch];
            Triple<T> triple{&near[reach - kernel.reach],
                             v * kPoints * pitch + radius - kernel.size / 2,
                             pitch,
                             {},
                             {},
                             C};
            for (Index i = 0; i < kTriple; ++i) {
              const bool inside = y + i < height;
              triple.out[i] = (inside ? outs[branch].raw.at(b, y + i) : below + 2 * C) + v * L;
              triple.moments[i] = (inside ? partials[branch][band.index] : below) + v * L;
              if (inside && v == 0) lookahead().stream(triple.out[i], width * C, kTriple);
            }
            convolve_triple<T, N>(kernel, v, triple, 0, in_whole_tiles);
            if (in_whole_tiles < width) convolve_triple<T, N / 2>(kernel, v, triple, in_whole_tiles, width);
          }
        }
      }
    }
  });
  for (size_t branch = 0; branch < weights.size(); ++branch) outs[branch].normalise(partials[branch]);
}

}  // namespace unitfast
