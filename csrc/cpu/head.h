// The head's first convolution with its upsampling, as upsample.h derives it.
#pragma once

#include "gemm.h"
#include "norm.h"
#include "pool.h"
#include "upsample.h"

namespace unitfast {

// Taps of a row as [pixel, kx, channel], starting one pixel into `buffer`.
template <class T>
Taps<T> interleaved_taps(T* buffer, Index width, Index channels) {
  return {buffer + 3 * channels, channels, 3 * channels, width};
}

template <class T>
void upsample_row(const Taps<T> taps, Index C, T* out) {
  taps.extend(C);
  for_columns<T>(taps.n, C, [&](Index c, Index i, auto run) {
    Vec<T> s0 = taps.even(i - 1, c), s1 = taps.odd(i, c), s2 = taps.even(i, c);
    for (Index k = 0; k < run; ++k, ++i) {
      const Vec<T> s3 = taps.odd(i + 1, c), s4 = taps.even(i + 1, c);
      store(out + 2 * i * C + c, blur(s0, s1, s2, s3));
      store(out + (2 * i + 1) * C + c, blur(s1, s2, s3, s4));
      s0 = s2, s1 = s3, s2 = s4;
    }
  });
}

template <class T>
void head(int threads, Activation<T> x, View<T, 4> weight, Activation<T> out) {
  const Index C = x.channels(), height = x.height(), width = x.width();
  Packed<T> packed(3 * C, 3 * C);
  for_each_weight(weight, [&](Index, Index o, Index i, Index ky, Index kx) {
    packed(ky * C + i, kx * C + o) = *weight.at(o, i, ky, kx) * T(kBlurScale);
  });
  const Bands bands(x.batch(), 2 * height, 2 * width);
  Partials<T> partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    Buffer<T> tap_buffer((width + 2) * 3 * C);
    const Taps<T> taps = interleaved_taps<T>(tap_buffer, width, C);
    auto inputs =
        cache_rows<T>(2, width * C, [&](Index b, Index y, T* row) { x.read(b, y * width, width, row); });
    auto mixed = cache_rows<T>(4, 2 * width * C, [&](Index b, Index m, T* row) {
      Product<T> added(width, 3 * C, C), subtracted = added;
      for_terms(m, height, [&](Index ky, Index y, int sign) {
        (sign > 0 ? added : subtracted).add({inputs(b, y), C, 1}, packed.from(ky * C));
      });
      added.into({taps.data, 3 * C});
      if (subtracted.terms) subtracted.into({taps.data, 3 * C, -1});
      upsample_row(taps, C, row);
    });
    for (const Band band : share) {
      T* moments = partials.start(band);
      for (Index y = band.first_row; y < band.end_row; ++y) {
        const auto rows = blur_rows<T>(mixed, band.image, y);
        T* to = out.stream(band.image, y * 2 * width, 2 * width);
        for_columns<T>(2 * width, C, [&](Index c, Index first, auto run) {
          out.write(to, c, first, run, moments, [&](Index i) { return blur_at(rows, i * C + c); });
        });
      }
    }
  });
  out.normalise(partials);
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
  Packed<T> packed(9 * C, C);
  for_each_weight(weight, [&](Index, Index o, Index i, Index ky, Index kx) {
    packed((3 * ky + kx) * C + o, i) = *weight.at(o, i, ky, kx) * T(kBlurScale);
  });
  const Bands bands(x.batch(), height, width, kWeightBandPixels);
  Partials<T> weight_partials(bands, 9 * C * C), partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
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
