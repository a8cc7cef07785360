// The depthwise convolution on its own: plain [N, C, H, W] tensors of any strides and channel count.
#pragma once

#include "strips.h"

namespace unitfast {

// Moves a strip out of (or, with Write, into) row y of channels c.. of a tensor.
template <class T, bool Write>
__attribute__((flatten)) void move_strip(const View<T, 4>& tensor, Index b, Index c, Index y, Vec<T>* strip) {
  constexpr int L = kLanes<T>;
  const Index width = tensor.size[3], lanes = std::min<Index>(L, tensor.size[1] - c);
  const Index channel_step = tensor.stride[1], pixel_step = tensor.stride[3];
  T* row = tensor.at(b, c, y);
  const auto move = [](T* memory, Vec<T>& vector) {
    if constexpr (Write) {
      store(memory, vector);
    } else {
      vector = load(memory);
    }
  };
  Index x = 0;
  if (channel_step == 1 && lanes == L) {
    if (c == 0) lookahead().stream(row, width * pixel_step);
    for (; x < width; ++x) move(row + x * pixel_step, strip[x]);
  } else if (pixel_step == 1 && width >= L) {
    for (; x < width; x += L) {
      const Index at = std::min(x, width - L);  // the last square overlaps the one before
      Vec<T> square[L];
      unroll<L>([&](auto i) { square[i] = Write ? strip[at + i] : Vec<T>{}; });
      if (Write) transpose<T>(square);
      unroll<L>([&](auto i) {
        if (i < lanes) move(row + i * channel_step + at, square[i]);
      });
      if (Write) continue;
      transpose<T>(square);
      unroll<L>([&](auto i) { strip[at + i] = square[i]; });
    }
  }
  for (; x < width; ++x) {
    T* pixel = row + x * pixel_step;
    if constexpr (Write) {
      unroll<L>([&, value = strip[x]](auto lane) {
        if (lane < lanes) pixel[lane * channel_step] = value[int(lane)];
      });
    } else {
      strip[x] = gather(pixel, channel_step, lanes);
    }
  }
}

// Planar tensors go a vector of channels at a time, which keeps the rows in L1, unless they are too
// narrow to be worth a row's upkeep. Channels-last ones go whole pixels at a time, if they fit in L2.
template <class T>
Depthwise<T> plain_depthwise(const View<T, 4>& x, const View<T, 4>& weight) {
  constexpr Index some = 32, most_values = 1 << 16;
  const auto [batch, channels, height, width] = x.size;
  Index group = width <= 8 ? some : kLanes<T>;
  if (x.stride[1] == 1) group = channels * width * weight.size[2] <= most_values ? channels : some;
  return {batch, height, width, group, {weight}};
}

template <class T>
void depthwise_conv(int threads, View<T, 4> x, View<T, 4> weight, View<T, 4> out) {
  const auto conv = plain_depthwise(x, weight);
  conv.forward(
      threads, conv.bands(kBandPixels), [&](auto... where) { move_strip<T, false>(x, where...); },
      [&](Index, const Band&, Index b, Index c, Index y, Vec<T>* strip) {
        move_strip<T, true>(out, b, c, y, strip);
      });
}

template <class T>
void depthwise_conv_backward(int threads, View<T, 4> dout, View<T, 4> x, View<T, 4> weight, Optional<T, 4> dx,
                             Optional<T, 2> dweight) {
  const auto conv = plain_depthwise(x, weight.reversed(3));
  conv.backward(
      threads, conv.bands(kWeightBandPixels), [&](auto... where) { move_strip<T, false>(x, where...); },
      [&](Index, auto... where) { move_strip<T, false>(dout, where...); }, dx.has_value(),
      [&](const Band&, Index b, Index c, Index y, Vec<T>* gradient, const Vec<T>*) {
        move_strip<T, true>(*dx, b, c, y, gradient);
      },
      dweight ? std::vector{*dweight} : std::vector<View<T, 2>>{});
}

}  // namespace unitfast
