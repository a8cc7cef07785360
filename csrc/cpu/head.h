// The head's first convolution with its upsampling, as upsample.h derives it.
#pragma once

#include "pairs.h"
#include "pool.h"
#include "upsample.h"

namespace unitfast {

// Taps of a row as [pixel, kx, channel], starting one pixel into `buffer`.
template <class T>
Taps<T> interleaved_taps(T* buffer, Index width, Index channels) {
  return {buffer + 3 * channels, channels, 3 * channels, width};
}

// Makes rows of upsample.h's s, on both axes, with the products of pairs.h. Tile k has pixel 2k
// as its centre and makes s[4k + 1] and s[4k + 3]. A further tile at each end makes the part of
// the border's extension that is not a repeated pixel.
template <class T>
class Spreader {
 public:
  static constexpr Index kMargin = 3;  // pixels of a row of s before s[0]

  Spreader(const Activation<T>& x, const PairedKernel<T>& kernel)
      : x_(x),
        kernel_(kernel),
        C_(x.channels()),
        tiles_(x.width() / 2 + 1),
        plain_(input_size()),
        difference_(input_size()),
        centres_((tiles_ + 2) * C_),
        shared_centres_(tiles_ * C_, false),
        shared_(row_size(), false) {}

  Index row_size() const { return (4 * tiles_ + 4 + kMargin) * C_; }

  void operator()(Index b, Index m, T* row) {
    const Index last = x_.height() - 1;
    const auto inside = [=](Index y) { return std::clamp<Index>(y, 0, last); };
    const auto read_difference = [&](Index y, Index minus) {
      read({x_, b, inside(y), inside(minus)}, difference_);
    };
    if (m % 2) {
      const Index centre = m / 4 * 2, side = m % 4 - 2;
      if (std::exchange(shared_key_, {b, centre}) != std::pair(b, centre))
        multiply({{kOuterSum, plain(b, inside(centre))}}, false, shared_centres_, shared_);
      read_difference(centre + side, centre);
      multiply({{kMiddle + side, difference_}}, true, centres_ + C_, row);
    } else if (const Index y = m / 2 - 1; y == inside(y)) {
      multiply({{kMiddle, plain(b, y)}}, false, centres_ + C_, row);
    } else {
      read_difference(y < 0 ? 1 : last - 1, y);
      multiply({{kMiddle, plain(b, inside(y))}, {y < 0 ? kBefore : kAfter, difference_}}, false,
               centres_ + C_, row);
    }
    T* s = row + kMargin * C_;
    const Index end = 2 * x_.width() + 2;
    for (Index c = 0; c < C_; c += kLanes<T>) {
      store(s + c, load(s + 2 * C_ + c) + load(row + c));
      store(s + end * C_ + c, load(s + (end - 2) * C_ + c) + load(s + (4 * tiles_ + 3) * C_ + c));
    }
  }

 private:
  struct Term {
    Index ky;
    const T* input;
  };

  // An input is a row's pixels, then for each tile from -1 its two neighbours less its centre.
  Index input_size() const { return (4 * tiles_ + 4) * C_; }
  Index neighbour(Index k, Index side) const { return (2 * tiles_ + 2 * (k + 1) + side) * C_; }

  void read(const RowSource<T>& source, T* to) const {
    const Index C = C_, last = x_.width() - 1;
    T* neighbours = to + neighbour(0, 0);
    source.template for_tiles<2>(
        tiles_, [=](Index x) { return std::clamp<Index>(x, 0, last); },
        [=](Index c, Index k, auto run, auto value) {
          Vec<T> outer = value(2 * k - 1);
          for (Index i = 0, at = 2 * k * C + c; i < run; ++i, ++k, at += 2 * C) {
            const Vec<T> centre = value(2 * k);
            store(neighbours + at, outer - centre);
            outer = value(2 * k + 1);
            store(neighbours + at + C, outer - centre);
            store(to + at, centre);
            store(to + at + C, outer);
          }
        });
    for (Index c = 0; c < C; c += kLanes<T>) {
      const auto pixel = [&](Index x) { return load(to + x * C + c); };
      store(to + neighbour(-1, 0) + c, pixel(1) - pixel(0));
      store(to + neighbour(tiles_, 1) + c, pixel(std::max<Index>(last - 1, 0)) - pixel(last));
    }
  }

  const T* plain(Index b, Index y) {
    if (std::exchange(plain_key_, {b, y}) != std::pair(b, y)) {
      x_.stream(b, y * x_.width(), x_.width());
      read({x_, b, y}, plain_);
    }
    return plain_;
  }

  // The shared row keeps its centres apart, so that they are added once.
  void multiply(std::initializer_list<Term> terms, bool add_shared, T* centres, T* row) const {
    const auto product = [&](Index count, Index kx, Index first, Index step) {
      Product<T> sum(count, C_, C_);
      for (const Term& term : terms) sum.add({term.input + first, step * C_, 1}, kernel_(term.ky, kx));
      return sum;
    };
    const auto finish = [&](Product<T> sum, Index m, Index step) {
      const Index at = (kMargin + m) * C_;
      sum.plus(add_shared ? shared_ + at : nullptr, step * C_).into({row + at, step * C_});
    };
    product(tiles_, kOuterSum, 0, 2).plus(add_shared ? &shared_centres_[0] : nullptr, C_).into({centres, C_});
    for (Index side = 0; side < 2; ++side) {
      const T* own_centres = row == shared_ ? nullptr : centres + (side - 1) * C_;
      finish(product(tiles_ + 1, 2 * side, neighbour(side - 1, side), 2).plus(own_centres, C_), 6 * side - 3,
             4);
    }
    finish(product(x_.width(), kMiddle, 0, 1), 2, 2);
  }

  const Activation<T>& x_;
  const PairedKernel<T>& kernel_;
  Index C_, tiles_;
  Buffer<T> plain_, difference_, centres_, shared_centres_, shared_;
  std::pair<Index, Index> plain_key_{-1, -1}, shared_key_{-1, -1};
};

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
