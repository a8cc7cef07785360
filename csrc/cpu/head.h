// The head's first convolution with its upsampling, as upsample.h derives it.
#pragma once

#include "pool.h"
#include "spread.h"
#include "upsample.h"

namespace unitfast {

// Two rows of the output, from five of s.
template <class T>
__attribute__((flatten)) void blur_two_rows(const std::array<const T*, 5> rows, Index width, Index C, T* out,
                                            T* moments) {
  for_columns<T, 16>(width, C, [&](Index c, Index first, Index run) {
    const auto column = [&](Index x) {
      Vec<T> s[5];
      unroll<5>([&](auto i) { s[i] = load(rows[i] + x * C + c); });
      return std::array{blur(s[0], s[1], s[2], s[3]), blur(s[1], s[2], s[3], s[4])};
    };
    auto s0 = column(first), s1 = column(first + 1), s2 = column(first + 2);
    Vec<T> sum{}, squares{};
    for (Index x = first; x < first + run; ++x) {
      const auto s3 = column(x + 3);
      const Vec<T> upper = blur(s0[0], s1[0], s2[0], s3[0]), lower = blur(s0[1], s1[1], s2[1], s3[1]);
      store(out + x * C + c, upper);
      store(out + (width + x) * C + c, lower);
      sum += upper + lower;
      squares += upper * upper + lower * lower;
      s0 = s1, s1 = s2, s2 = s3;
    }
    add_to(moments + c, sum);
    add_to(moments + C + c, squares);
  });
}

template <class T>
void head(int threads, Activation<T> x, View<T, 4> weight, Activation<T> out) {
  const Index C = x.channels(), width = out.width();
  const Bands bands(x.batch(), x.height(), 2 * width);
  Partials<T> partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const PairedKernel<T> kernel(weight, kBlurScale);
    Spreader<T> spreader(x, kernel);
    auto spread = cache_rows<T>(5, spreader.row_size(), std::ref(spreader));
    for (const Band band : share) {
      T* moments = partials.start(band);
      for (Index y = 2 * band.first_row; y < 2 * band.end_row; y += 2) {
        std::array<const T*, 5> rows;
        for (Index i = 0; i < 5; ++i) rows[i] = spread(band.image, y + i) + Spreader<T>::kMargin * C;
        blur_two_rows(rows, width, C, out.stream(band.image, y * width, width), moments);
        out.stream(band.image, (y + 1) * width, width);
      }
    }
  });
  out.normalise(partials);
}

// Taps of a row as [pixel, kx, channel], starting one pixel into `buffer`.
template <class T>
Taps<T> interleaved_taps(T* buffer, Index width, Index channels) {
  return {buffer + 3 * channels, channels, 3 * channels, width};
}

// The transpose of both blurs. `rows` have kBlurMargin pixels of zeros on either side.
constexpr Index kBlurMargin = 4;

template <class T>
void upsample_row_backward(const std::array<const T*, 4> rows, Index C, const Taps<T> taps) {
  for_columns<T, 16>(taps.n + 2, C, [&](Index c, Index first, Index run) {
    const auto d = [&](Index x) { return blur_at(rows, (x + kBlurMargin) * C + c); };
    Index i = first - 1;
    Vec<T> d1 = d(2 * i - 1), d2 = d(2 * i), d3 = d(2 * i + 1), odd = blur(d(2 * i - 2), d1, d2, d3);
    for (Index k = 0; k < run; ++k, ++i) {
      const Vec<T> d4 = d(2 * i + 2), d5 = d(2 * i + 3);
      store(taps(2, i) + c, odd);
      store(taps(1, i) + c, blur(d1, d2, d3, d4));
      odd = blur(d2, d3, d4, d5);
      store(taps(0, i) + c, odd);
      d1 = d3, d2 = d4, d3 = d5;
    }
  });
  taps.fold(C);
}

template <class T>
void head_backward(int threads, Gradient<T> dz, View<T, 4> weight, View<T, 2> dweight, Optional<T, 4> dpooled,
                   Optional<Index, 4> winners, Gradient<T> dx) {
  const Activation<T>& x = dx.of;
  const Index C = x.channels(), height = x.height(), width = x.width();
  const Index views = dpooled ? x.batch() / dpooled->size[0] : 1;
  const Bands bands(x.batch(), height, width, kWeightBandPixels);
  Partials<T> weight_partials(bands, 9 * C * C), partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const Packed<T> packed(
        9 * C, weight, kInputs, [=](Index o, Index ky, Index kx) { return (3 * ky + kx) * C + o; },
        kBlurScale);
    const Index padded_row = 2 * (width + kBlurMargin) * C;
    Buffer<T> zeros(padded_row), input(width * C), dinput(width * C);
    auto gradients = cache_rows<T>(4, padded_row, [&](Index b, Index y, T* row) {
      dz.read(b, y * 2 * width, 2 * width, row + kBlurMargin * C);
    });
    auto dmixed = cache_rows<T>(1, (width + 2) * 3 * C, [&](Index b, Index m, T* row) {
      upsample_row_backward(blur_rows_backward<T>(gradients, b, m, 2 * height, zeros), C,
                            interleaved_taps(row, width, C));
    });
    for (const Band band : share) {
      const Index b = band.image;
      T *weight_sums = weight_partials.start(band), *sums = partials.start(band);
      for (Index y = band.first_row; y < band.end_row; ++y) {
        x.read(b, y * width, width, input);
        std::fill_n(&dinput[0], width * C, T{});
        for_terms_of(y, height, [&](Index m, Index ky, int sign) {
          const T* dtaps = dmixed(b, m) + 3 * C;
          add_weight_gradient<T>(weight_sums + ky * 3 * C * C, 3 * C, C, width, {dtaps, 1, 3 * C}, input,
                                 sign);
          Product<T>(width, C, 3 * C)
              .add({dtaps, 3 * C, 1}, packed.from(3 * ky * C))
              .into({dinput, C, T(sign)});
        });
        if (dpooled && b % views == 0)
          add_pool_gradient<T>(*dpooled, winners.value(), b / views, y, height, width, dinput);
        dx.write(b, y * width, width, dinput, input, sums);
      }
    }
  });
  dx.correct(partials);
  write_weight_gradient(
      threads, weight_partials, weight, dweight,
      [&](Index o, Index i, Index ky, Index kx) { return ((3 * ky + kx) * C + o) * C + i; }, kBlurScale);
}

}  // namespace unitfast
