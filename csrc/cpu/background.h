// The background light A: each channel's mean, letterbox bars left out.
#pragma once

#include <limits>

#include "parallel.h"

namespace unitfast {

constexpr Index kImageBandPixels = 4096;
enum Survey { kContentPixels, kLowest, kHighest };

// Whether to write a contiguous result past the cache: it is large, and its rows are whole lines.
template <class T>
bool worth_streaming(const View<T, 4>& planes) {
  constexpr Index line = 64, large_plane = 1 << 20;
  const Index row = planes.size[3] * sizeof(T);
  return row % line == 0 && reinterpret_cast<std::uintptr_t>(planes.data) % line == 0 &&
         row * planes.size[2] >= large_plane;
}

// Reads the three channels of image rows.
template <class T>
class ColourRows {
 public:
  explicit ColourRows(const Planes<T>& image) : image_(image), scratch_(3 * image.width(), false) {}

  const T* operator()(Index n, Index c, Index y) const {
    return image_.row(n, c, y, scratch_ + c * image_.width());
  }
  std::array<const T*, 3> operator()(Index n, Index y) const {
    return {(*this)(n, 0, y), (*this)(n, 1, y), (*this)(n, 2, y)};
  }

 private:
  Planes<T> image_;
  Buffer<T> scratch_;
};

// Lanes whose three channels are all within half a level of the padding value.
template <class T, class At>
inline auto is_bar(const std::array<const T*, 3>& rows, At at, T pad_value) {
  const auto near = [&](int c) {
    const Vec<T> gap = at.load(rows[c]) - pad_value;
    return (gap <= T(0.5 / 255)) & (gap >= T(-0.5 / 255));
  };
  return near(0) & near(1) & near(2);
}

template <class T>
__attribute__((flatten)) void survey_row(std::array<const T*, 3> rows, Index width,
                                         std::optional<T> pad_value, T* sums, Vec<T>& lowest,
                                         Vec<T>& highest) {
  Vec<T> total[3] = {}, count{}, low = lowest, high = highest;
  sweep<T>(width, [&](auto at) {
    Vec<T> content = at.inside(splat<T>(1)), finite[3];
    if (pad_value) content = is_bar(rows, at, *pad_value) ? Vec<T>{} : content;
    count += content;
    unroll<3>([&](auto c) {
      const Vec<T> value = at.load(rows[c]);
      total[c] += content * value;
      finite[c] = value + (value - value);  // an infinity becomes NaN, which no comparison picks
    });
    unroll<3>([&](auto c) {
      low = at_most(low, finite[c]);
      high = at_least(high, finite[c]);
    });
  });
  for (int c = 0; c < 3; ++c) sums[c] += sum_lanes(total[c]);
  sums[3] += sum_lanes(count);
  lowest = low;
  highest = high;
}

template <class T>
void background(int threads, Planes<T> image, std::optional<T> pad_value, View<T, 2> light,
                View<T, 2> survey) {
  constexpr T infinity = std::numeric_limits<T>::infinity();
  const Bands bands(image.batch(), image.height(), image.width(), kImageBandPixels);
  Partials<T> partials(bands, 4);
  Buffer<Vec<T>> lowest(bands.count()), highest(bands.count());
  parallel(threads, bands, [&](Share share) {
    const ColourRows<T> rows(image);
    for (const Band band : share) {
      T* sums = partials.start(band);
      Vec<T> low = splat(infinity), high = -low;
      for (Index y = band.first_row; y < band.end_row; ++y)
        survey_row<T>(rows(band.image, y), image.width(), pad_value, sums, low, high);
      lowest[band.index] = low;
      highest[band.index] = high;
    }
  });
  for (Index n = 0; n < image.batch(); ++n) {
    const auto totals = partials.totals(n);
    for (int c = 0; c < 3; ++c) *light.at(n, c) = totals[3] > 0 ? totals[c] / totals[3] : *pad_value;
    T low = infinity, high = -infinity;
    for (Index band = n * bands.per_image; band < (n + 1) * bands.per_image; ++band) {
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        low = std::min(low, T(lowest[band][lane]));
        high = std::max(high, T(highest[band][lane]));
      }
    }
    *survey.at(n, kContentPixels) = totals[3];
    *survey.at(n, kLowest) = low;
    *survey.at(n, kHighest) = high;
  }
}

template <class T>
void background_backward(int threads, Planes<T> image, std::optional<T> pad_value, View<T, 2> survey,
                         View<T, 2> dlight, View<T, 4> dimage) {
  const Bands bands(image.batch(), image.height(), image.width(), kImageBandPixels);
  parallel(threads, bands, [&](Share share) {
    const ColourRows<T> image_rows(image);
    for (const Band band : share) {
      const Index n = band.image;
      for (Index y = band.first_row; y < band.end_row; ++y) {
        const auto rows = pad_value ? image_rows(n, y) : std::array<const T*, 3>{};
        for (int c = 0; c < 3; ++c) {
          const Vec<T> portion = splat(*dlight.at(n, c) / *survey.at(n, kContentPixels));
          T* out = dimage.at(n, c, y);
          sweep<T>(image.width(), [&](auto at) {
            const Vec<T> gain = pad_value ? (is_bar(rows, at, *pad_value) ? Vec<T>{} : portion) : portion;
            at.store(out, at.load(out) + gain);
          });
        }
      }
    }
  });
}

}  // namespace unitfast
