// A block's two depthwise convolutions.
#pragma once

#include "triples_backward.h"

namespace unitfast {

// Smaller kernels, and in backward this size too, are quicker row by row.
constexpr Index kSmallestForTriples = 7;

template <class T, class F>
inline void fill_strip(Vec<T>* strip, Index width, F value) {
  for (Index x = 0; x < width; ++x) strip[x] = value(x);
}

template <class T>
auto strip_reader(const Activation<T>& x) {
  return [&x](Index b, Index c, Index y, Vec<T>* strip) {
    if (c == 0) x.stream(b, y * x.width(), x.width());
    fill_strip<T>(strip, x.width(), x.activated(x.pixel(b, y * x.width()), b, c));
  };
}

template <class T>
void depthwise(int threads, Activation<T> x, std::vector<View<T, 4>> weights,
               std::vector<Activation<T>> outs) {
  if (weights[0].size[2] >= kSmallestForTriples) return depthwise_in_triples(threads, x, weights, outs);
  const Depthwise<T> conv(x.batch(), x.height(), x.width(), x.channels(), weights);
  const Bands bands = conv.bands(kBandPixels);
  std::vector<Partials<T>> partials;
  for (size_t branch = 0; branch < weights.size(); ++branch) partials.emplace_back(bands, 2 * x.channels());
  conv.forward(threads, bands, strip_reader(x),
               [&](Index branch, const Band& band, Index b, Index c, Index y, const Vec<T>* strip) {
                 if (y == band.first_row && c == 0) partials[branch].start(band);
                 if (c == 0) outs[branch].stream(b, y * x.width(), x.width());
                 outs[branch].write(outs[branch].raw.at(b, y), c, 0, x.width(), partials[branch][band.index],
                                    [&](Index i) { return strip[i]; });
               });
  for (size_t branch = 0; branch < weights.size(); ++branch) outs[branch].normalise(partials[branch]);
}

template <class T>
void depthwise_backward(int threads, std::vector<Gradient<T>> dzs, std::vector<View<T, 4>> weights,
                        std::vector<View<T, 2>> dweights, Gradient<T> dx) {
  if (weights[0].size[2] > kSmallestForTriples)
    return depthwise_backward_in_triples(threads, dzs, weights, dweights, dx);
  const Activation<T>& x = dx.of;
  const Index width = x.width();
  for (auto& weight : weights) weight = weight.reversed(3);
  const Depthwise<T> conv(x.batch(), x.height(), width, x.channels(), weights);
  const Bands bands = conv.bands(kWeightBandPixels);
  Partials<T> partials(bands, 2 * x.channels());
  conv.backward(
      threads, bands, strip_reader(x),
      [&](Index branch, Index b, Index c, Index y, Vec<T>* strip) {
        if (c == 0) dzs[branch].stream(b, y * width, width);
        fill_strip<T>(strip, width, dzs[branch].corrected(dzs[branch].run(b, y * width), c));
      },
      true,
      [&](const Band& band, Index b, Index c, Index y, const Vec<T>* gradient, const Vec<T>* input) {
        if (y == band.first_row && c == 0) partials.start(band);
        if (c == 0) dx.stream(b, y * width, width, false);
        dx.write(dx.run(b, y * width), c, 0, width, partials[band.index],
                 [=, floor = x.floor()](Index i) { return input[i] <= floor ? Vec<T>{} : gradient[i]; });
      },
      dweights);
  dx.correct(partials);
}

}  // namespace unitfast
