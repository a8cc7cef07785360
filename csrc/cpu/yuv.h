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
    return terms[c][3] + terms[c][0] * first + terms[c][1] * second + terms[c][2] * third;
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

template <class T>
__attribute__((noinline)) void read_luma(const std::uint8_t* __restrict bytes, Index width,
                                         T* __restrict levels) {
  for (Index x = 0; x < width; ++x) levels[x] = bytes[x];
}

// Each sample stands for two pixels.
template <class T>
__attribute__((noinline)) void read_chroma(const std::uint8_t* __restrict bytes, Index width,
                                           T* __restrict levels) {
  for (Index x = 0; x < width / 2; ++x) levels[2 * x] = levels[2 * x + 1] = bytes[x];
}

// The rounded means of runs of `Run` values, of which each is the sum of `Run` rows. NaN gives 0.
template <int Run, class T>
__attribute__((noinline)) void write_levels(const T* __restrict levels, Index width,
                                            std::uint8_t* __restrict bytes) {
  for (Index x = 0; x < width / Run; ++x) {
    const T mean = Run == 1 ? levels[x] : (levels[2 * x] + levels[2 * x + 1]) / 4;
    const T level = mean > 0 ? mean : 0;
    bytes[x] = std::uint8_t(std::int32_t((level < 255 ? level : 255) + T(0.5)));
  }
}

// `given` and `made` are three rows of levels, `pitch` apart. The second row of a pair adds its chroma.
template <bool Second, class T, class Transmission>
__attribute__((flatten, noinline)) void restore_yuv_row(const T* given, const Affine<T> rgb,
                                                        const Affine<T> yuv, const std::array<T, 3> light,
                                                        const Transmission t_at, const Grading<T> grading,
                                                        Index width, Index pitch, T* made) {
  for (Index x = 0; x < width; x += kLanes<T>) {
    const Vec<T> luma = load(given + x), blue = load(given + pitch + x), red = load(given + 2 * pitch + x);
    // Without a grade, what lies outside 0..1 stays outside, and one clamp at the end is enough.
    std::array<Vec<T>, 3> image, values;
    unroll<3>([&](auto c) { image[c] = rgb(c, luma, blue, red); });
    if (grading.is_set) unroll<3>([&](auto c) { image[c] = clamped<T>(image[c]); });
    unroll<3>([&](auto c) { values[c] = invert(image[c], t_at(c, Place<T, false>{x, width}), light[c]); });
    grading.apply(values, [&](Index c) { return image[c]; });
    unroll<3>([&](auto c) {
      const Vec<T> level = yuv(c, values[0], values[1], values[2]);
      Second && c > 0 ? add_to(made + c * pitch + x, level) : store(made + c * pitch + x, level);
    });
  }
}

template <class T>
void restore_yuv(int threads, Yuv frame, View<T, 2> to_rgb, View<T, 2> to_yuv, View<T, 2> light,
                 Optional<T, 3> grade, View<T, 4> t, Index factor, Yuv out) {
  const Index width = frame.luma.size[1], pitch = round_up(width, 16);
  const Affine<T> rgb(to_rgb), yuv(to_yuv);
  const Grading<T> grading(grade, 0);
  const std::array<T, 3> a{*light.at(0, 0), *light.at(0, 1), *light.at(0, 2)};
  const Bands bands(1, frame.blue.size[0], 2 * width, kImageBandPixels);
  parallel(threads, bands, [&](Share share) {
    const Buffer<T> given(3 * pitch), made(3 * pitch, false);
    auto t_rows = upsampled_rows(t, factor);
    for (const Band band : share) {
      for (Index pair = band.first_row; pair < band.end_row; ++pair) {
        read_chroma<T>(frame.blue.at(pair), width, given + pitch);
        read_chroma<T>(frame.red.at(pair), width, given + 2 * pitch);
        unroll<2>([&](auto second) {
          const Index y = 2 * pair + second;
          read_luma<T>(frame.luma.at(y), width, given);
          restore_yuv_row<decltype(second)::value, T>(given, rgb, yuv, a, t_rows(0, y), grading, width, pitch,
                                                      made);
          write_levels<1, T>(made, width, out.luma.at(y));
        });
        write_levels<2, T>(made + pitch, width, out.blue.at(pair));
        write_levels<2, T>(made + 2 * pitch, width, out.red.at(pair));
      }
    }
  });
}

}  // namespace unitfast
