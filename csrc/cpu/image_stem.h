// The first convolution, which reads the image.
#pragma once

#include "background.h"
#include "strided.h"

namespace unitfast {

// reader(n, y, row): an image row with its channels interleaved.
template <class T>
auto interleaving_reader(const Planes<T>& image) {
  return [rows = ColourRows<T>(image), width = image.width()](Index n, Index y, T* __restrict to) {
    const auto from = rows(n, y);
    for (Index x = 0; x < width; ++x)
      for (int c = 0; c < 3; ++c) to[3 * x + c] = from[c][x];
  };
}

// The second view is alpha * image + (1 - alpha) * A, so its convolution is alpha times the
// first's plus a constant per channel: the views share `out.raw` and differ in statistics.
template <class T>
void image_stem(int threads, Planes<T> image, View<T, 2> light, double alpha, View<T, 4> weight,
                Activation<T> out) {
  const StemInput in{image.height(), image.width(), 3};
  const Index width = out.width(), C = out.channels();
  const Bands bands(image.batch(), out.height(), width);
  Partials<T> partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const Packed<T> packed(3 * in.window(), weight, kOutputs, [&](auto... at) { return in.place(at...); });
    auto read = interleaving_reader(image);
    auto rows = cache_rows<T>(3, in.padded_width() * in.channels,
                              [&](Index b, Index y, T* row) { in.read_padded(read, b, y, row); });
    for (const Band band : share) {
      T* moments = partials.start(band);
      for (Index y = band.first_row; y < band.end_row; ++y) {
        Product<T> product(width, C, in.window());
        for (Index ky = 0; ky < 3; ++ky) {
          const T* row = rows(band.image, reflect(2 * y + ky - 1, in.height));
          product.add({row, 2 * in.channels, 1}, packed.from(ky * in.window()));
        }
        product.into({lookahead().stream(out.raw.at(band.image, y), width * C), C, 0, moments});
      }
    }
  });
  for (Index n = 0; n < image.batch(); ++n) {
    const auto moments = partials.totals(n);
    out.normalise(n * out.views(), moments.data());
    if (out.views() == 1) continue;
    std::vector<double> offset(out.channels());
    for_each_weight(weight, [&](Index, Index o, Index i, Index ky, Index kx) {
      offset[o] += (1 - alpha) * *light.at(n, i) * *weight.at(o, i, ky, kx);
    });
    out.normalise(2 * n + 1, moments.data(), alpha, offset.data());
  }
}

template <class T>
void image_stem_backward(int threads, Gradient<T> dz, Planes<T> image, View<T, 2> light, double alpha,
                         View<T, 4> weight, View<T, 2> dweight, Optional<T, 4> dimage, View<T, 2> dlight) {
  const Activation<T>& z = dz.of;
  const Index views = z.views();
  View<T, 2> first_views = dweight;
  first_views.size[0] /= views;
  first_views.stride[0] *= views;
  strided_conv_backward(
      threads, Bands(image.batch(), image.height(), image.width(), 4 * kWeightBandPixels),
      {image.height(), image.width(), 3}, [&] { return interleaving_reader(image); },
      [&](Index n, Index y, T* to) {
        for (Index view = 0; view < views; ++view)
          dz.read(n * views + view, y * z.width(), z.width(), to, view > 0);
      },
      weight, first_views, dimage.has_value(),
      [&](const Band& band, Index y, const T* gradient, const T*) {
        for (Index c = 0; c < 3; ++c) {
          T* out = dimage->at(band.image, c, y);
          for (Index x = 0; x < image.width(); ++x) out[x] += gradient[x * round_up(3, kLanes<T>) + c];
        }
      });
  if (views == 1) return;
  // The second view's constant takes the sum of that view's gradient, known in closed form.
  for (Index n = 0, b = 1; n < image.batch(); ++n, b += 2) {
    for_each_weight(weight, [&](Index flat, Index o, Index i, Index ky, Index kx) {
      const auto factor = [&](Correction which) { return double(*dz.correction.at(b, which, o)); };
      const double total = factor(kOfUpstream) * *dz.dbeta.at(b, o) +
                           z.area() * (factor(kOfRaw) * *z.stats.at(b, kMean, o) + factor(kConstant));
      const double doffset = total * (1 - alpha) / alpha;
      *dweight.at(b, flat) = doffset * *light.at(n, i);
      *dlight.at(n, i) += doffset * *weight.at(o, i, ky, kx);
    });
  }
}

}  // namespace unitfast
