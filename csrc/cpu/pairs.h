// 3x3 convolutions of stride 2 in 25 products for each 2x2 tile, in place of 36. Along one axis,
// neighbouring pixels of the finer grid meet the outer taps a and c in pairs, and
//
//   a u + c v = a (u - v) + (a + c) v,     a v + c w = (a + c) v + c (w - v)
//
// share one product. This is Winograd's F(2, 2); it only adds and subtracts, so it rounds well.
#pragma once

#include "gemm.h"
#include "norm.h"

namespace unitfast {

enum Tap { kBefore, kMiddle, kAfter, kOuterSum, kTaps };  // a, b, c and a + c

// A 3x3 kernel with the fourth tap on both axes. One row's first three taps are consecutive.
template <class T>
class PairedKernel {
 public:
  PairedKernel(const View<T, 4>& weight, T scale = 1)
      : inputs_(weight.size[1]),
        packed_(
            kTaps * kTaps * inputs_, weight, kOutputs,
            [this](Index i, Index ky, Index kx) { return at(ky, kx) + i; }, scale) {
    for (Index ky = 0; ky < kOuterSum; ++ky)
      packed_.set_sum(at(ky, kOuterSum), at(ky, kBefore), at(ky, kAfter), inputs_);
    packed_.set_sum(at(kOuterSum, 0), at(kBefore, 0), at(kAfter, 0), kTaps * inputs_);
  }
  Right<T> operator()(Index ky, Index kx) const { return packed_.from(at(ky, kx)); }

 private:
  Index at(Index ky, Index kx) const { return (kTaps * ky + kx) * inputs_; }

  Index inputs_;
  Packed<T> packed_;
};

// One row of an activation, or the difference of two.
template <class T>
struct RowSource {
  const Activation<T>& of;
  Index b, y;
  std::optional<Index> minus = {};

  // body(c, k, run, value) for each vector of channels over short runs of `tiles` tiles, each
  // `Step` pixels on. value(x) may look one pixel before a tile and maps an x outside by `edge`.
  template <Index Step, class Edge, class F>
  __attribute__((flatten)) void for_tiles(Index tiles, Edge edge, F&& body) const {
    const Index width = of.width();
    const T* row = of.pixel(b, y * width);
    const Index other = (minus.value_or(y) - y) * width * of.channels();
    const auto over = [&](auto difference) {
      const auto columns = [&](Index from, Index to, auto column) {
        for_columns<T, 16 / Step>(to - from, of.channels(), [&](Index c, Index k, auto run) {
          const auto read = of.activated(row, b, c);
          body(c, from + k, run, [&](Index x) {
            return difference ? read(column(x)) - read(column(x), other) : read(column(x));
          });
        });
      };
      const Index inner = std::max<Index>(width / Step, 1);
      columns(0, 1, edge);
      columns(1, inner, [](Index x) { return x; });
      columns(inner, tiles, edge);
    };
    minus ? over(std::true_type{}) : over(std::false_type{});
  }
};

}  // namespace unitfast
