// Makes rows of upsample.h's s, on both axes, with the products of pairs.h. Tile k has pixel 2k
// as its centre and makes s[4k + 1] and s[4k + 3]. A further tile at each end makes the part of
// the border's extension that is not a repeated pixel.
#pragma once

#include "pairs.h"

namespace unitfast {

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
        multiply({{kOuterSum, plain(b, inside(centre))}}, kShared, shared_);
      read_difference(centre + side, centre);
      multiply({{kMiddle + side, difference_}}, kPlusShared, row);
    } else if (const Index y = m / 2 - 1; y == inside(y)) {
      multiply({{kMiddle, plain(b, y)}}, kAlone, row);
    } else {
      read_difference(y < 0 ? 1 : last - 1, y);
      multiply({{kMiddle, plain(b, inside(y))}, {y < 0 ? kBefore : kAfter, difference_}}, kAlone, row);
    }
    T* s = row + kMargin * C_;
    const Index end = 2 * x_.width() + 2;
    for (Index c = 0; c < C_; c += kLanes<T>) {
      store(s + c, load(s + 2 * C_ + c) + load(row + c));
      store(s + end * C_ + c, load(s + (end - 2) * C_ + c) + load(s + (4 * tiles_ + 3) * C_ + c));
    }
  }

 private:
  enum Role { kAlone, kShared, kPlusShared };  // of a row: two odd rows of s share one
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
  void multiply(std::initializer_list<Term> terms, Role role, T* row) const {
    const bool add_shared = role == kPlusShared;
    T* centres = role == kShared ? shared_centres_ : centres_ + C_;  // the further tiles' stay zero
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
    for (Index side = 0; side < 2; ++side) {  // from tile -1 into s[-3], and from tile 0 into s[3]
      const T* own_centres = role == kShared ? nullptr : centres + (side - 1) * C_;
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

}  // namespace unitfast
