// The full-size sweeps on a video frame as codecs hold it, so that no RGB copy of it ever exists.
#pragma once

#include "restore.h"

namespace unitfast {

// Planes of bytes in 4:2:0, of even size and with contiguous rows.
struct Yuv {
  View<std::uint8_t, 2> luma, blue, red;
};

// Three values through a [3, 4] matrix whose last column is an offset.
template <class T>
struct Affine {
  T terms[3][4];

  explicit Affine(const View<T, 2>& matrix) {
    for (Index c = 0; c < 3; ++c)
      for (Index k = 0; k < 4; ++k) terms[c][k] = *matrix.at(c, k);
  }
  template <class V>
  V operator()(Index c, V first, V second, V third) const {
    return terms[c][3] + terms[c][2] * third + terms[c][1] * second + terms[c][0] * first;
  }
};

// The means of a row of square cells. `sums` and `columns` are scratch.
template <class T>
void plane_means(const View<std::uint8_t, 2>& plane, Index i, Index factor, std::uint16_t* __restrict sums,
                 T* __restrict columns, T* means) {
  const auto [height, width] = plane.size;
  std::fill_n(sums, width, 0);
  for (Index y = i * factor; y < std::min((i + 1) * factor, height); ++y) {
    const std::uint8_t* __restrict row = plane.at(y);
    for (Index x = 0; x < width; ++x) sums[x] += row[x];
  }
  std::copy_n(sums, width, columns);
  write_means(columns, width, factor, pooling_share(i, factor, height), means);
}

// The conversion is linear, so it is done on the means.
template <class T>
void shrink_yuv(int threads, Yuv frame, View<T, 2> to_rgb, Index factor, View<T, 3> small) {
  const Index width = frame.luma.size[1], pitch = resampled_pitch(width), count = small.size[2];
  const Affine<T> rgb(to_rgb);
  const Bands bands(1, small.size[1], width * factor, kImageBandPixels);
  parallel(threads, bands, [&](Share share) {
    const Buffer<std::uint16_t> sums(width, false);
    const Buffer<T> columns(4 * pitch);
    T *luma = columns + pitch, *blue = luma + pitch, *red = blue + pitch;
    for (const Band band : share) {
      for (Index i = band.first_row; i < band.end_row; ++i) {
        plane_means<T>(frame.luma, i, factor, sums, columns, luma);
        plane_means<T>(frame.blue, i, factor / 2, sums, columns, blue);
        plane_means<T>(frame.red, i, factor / 2, sums, columns, red);
        for (Index c = 0; c < 3; ++c) {
          sweep<T>(count, [=, out = small.at(c, i)](auto at) {
            at.store(out, clamped<T>(rgb(c, load(luma + at.x), load(blue + at.x), load(red + at.x))));
          });
        }
      }
    }
  });
}

// `count` words of a row, as the lanes of a vector. Two pixels' luma is one word.
template <class T, class Word>
struct Lanes {
  typedef Word Narrow __attribute__((vector_size(kLanes<T> * sizeof(Word))));
  using Wide = Vec<Integer<T>>;

  static Wide read(const std::uint8_t* from, Index count) {
    Narrow words{};
    std::memcpy(&words, from, count * sizeof(Word));
    Wide wide;
    unroll<kLanes<T>>([&](auto i) { wide[int(i)] = words[int(i)]; });
    return wide;
  }
  static void write(std::uint8_t* to, Index count, Wide wide) {
    // By halves, or GCC goes lane by lane.
    const auto halves = __builtin_convertvector(wide, typename Lanes<T, std::uint16_t>::Narrow);
    const Narrow words = __builtin_convertvector(halves, Narrow);
    std::memcpy(to, &words, count * sizeof(Word));
  }
};

// Each lane is a chroma sample, with the four pixels that share it.
template <bool Graded, class T, class Transmission>
__attribute__((flatten, noinline)) void restore_row_pair(const Yuv frame, Index pair, const Affine<T> rgb,
                                                         const Affine<T> yuv, const std::array<T, 3> light,
                                                         const std::array<Transmission, 2> t_at,
                                                         const Grading<T> grading, const Yuv out) {
  using Luma = Lanes<T, std::uint16_t>;
  using Chroma = Lanes<T, std::uint8_t>;
  using Wide = typename Luma::Wide;
  const auto real = [](Wide levels) { return __builtin_convertvector(levels, Vec<T>); };
  const auto rounded = [](Vec<T> levels) { return __builtin_convertvector(levels + T(0.5), Wide); };
  const auto rows_of = [pair](const Yuv& planes) {
    return std::array{planes.luma.at(2 * pair), planes.luma.at(2 * pair + 1), planes.blue.at(pair),
                      planes.red.at(pair)};
  };
  const auto from = rows_of(frame), to = rows_of(out);
  const auto restore_lanes = [=](Index x, auto count) {
    const Vec<T> blue = real(Chroma::read(from[2] + x, count));
    const Vec<T> red = real(Chroma::read(from[3] + x, count));
    Vec<T> sums[3] = {};
    unroll<2>([&](auto row) {
      const Wide given = Luma::read(from[row] + 2 * x, count);
      Wide made{};
      unroll<2>([&](auto odd) {
        constexpr int shift = 8 * (decltype(odd)::value ^ (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__));
        const Vec<T> luma = real(given >> shift & 255);
        const Place<T, false> at{2 * x + odd * kLanes<T>, 0};
        std::array<Vec<T>, 3> image, values;
        unroll<3>([&](auto c) {
          image[c] = rgb(c, luma, blue, red);
          // Without a grade, what lies outside 0..1 stays outside, and the last clamp is enough.
          if (Graded) image[c] = clamped<T>(image[c]);
          values[c] = invert(image[c], t_at[row](c, at), light[c]);
          if (!Graded) values[c] = clamped<T>(values[c]);
        });
        if (Graded) grading.apply(values, [&](Index c) { return image[c]; });
        unroll<3>([&](auto c) { sums[c] = row || odd ? sums[c] + values[c] : values[c]; });
        made |= rounded(yuv(0, values[0], values[1], values[2])) << shift;
      });
      Luma::write(to[row] + 2 * x, count, made);
    });
    unroll<2>([&](auto c) {
      const Vec<T> level = yuv(c + 1, sums[0] / 4, sums[1] / 4, sums[2] / 4);  // up to 255.5 in full range
      Chroma::write(to[2 + c] + x, count, rounded(at_most(level, splat<T>(255))));
    });
  };
  const Index width = frame.blue.size[1], whole = width - width % kLanes<T>;
  for (Index x = 0; x < whole; x += kLanes<T>) restore_lanes(x, std::integral_constant<Index, kLanes<T>>{});
  if (whole < width) restore_lanes(whole, width - whole);
}

template <class T>
void restore_yuv(int threads, Yuv frame, View<T, 2> to_rgb, View<T, 2> to_yuv, View<T, 2> light,
                 Optional<T, 3> grade, View<T, 4> t, Index factor, Yuv out) {
  const Affine<T> rgb(to_rgb), yuv(to_yuv);
  const Grading<T> grading(grade, 0);
  const std::array<T, 3> a{*light.at(0, 0), *light.at(0, 1), *light.at(0, 2)};
  const Bands bands(1, frame.blue.size[0], 2 * frame.luma.size[1], kImageBandPixels);
  parallel(threads, bands, [&](Share share) {
    auto t_rows = upsampled_rows<true>(t, factor);
    using Transmission = decltype(t_rows(0, 0));
    const auto restore_pair =
        grade ? restore_row_pair<true, T, Transmission> : restore_row_pair<false, T, Transmission>;
    for (const Band band : share) {
      for (Index pair = band.first_row; pair < band.end_row; ++pair)
        restore_pair(frame, pair, rgb, yuv, a, {t_rows(0, 2 * pair), t_rows(0, 2 * pair + 1)}, grading, out);
    }
  });
}

}  // namespace unitfast
