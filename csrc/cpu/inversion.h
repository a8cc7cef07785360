// Koschmieder's model inverted: J = gain * (I - A) / t + A. The gain is alpha for the second view.
#pragma once

#include "background.h"

namespace unitfast {

template <class T>
inline Vec<T> invert(Vec<T> image, Vec<T> t, T light, T gain = 1) {
  return gain * (image - light) / t + light;
}

template <class T>
struct InversionGradient {
  Vec<T> image, t, light;
};

template <class T>
inline InversionGradient<T> invert_backward(Vec<T> denhanced, Vec<T> image, Vec<T> t, T light, T gain = 1) {
  const Vec<T> inverse = 1 / t, dimage = gain * denhanced * inverse;
  return {dimage, dimage * inverse * (light - image), denhanced - dimage};
}

template <class T>
void inversion(int threads, Planes<T> image, Planes<T> transmission, View<T, 2> light, View<T, 4> enhanced) {
  parallel(threads, Bands(image.batch(), image.height(), image.width(), kImageBandPixels), [&](Share share) {
    const ColourRows<T> images(image), transmissions(transmission);
    for (const Band band : share) {
      const Index n = band.image;
      for (Index c = 0; c < 3; ++c) {
        for (Index y = band.first_row; y < band.end_row; ++y) {
          const T *row = images(n, c, y), *t = transmissions(n, c, y), a = *light.at(n, c);
          T* out = enhanced.at(n, c, y);
          sweep<T>(image.width(), [&](auto at) { at.store(out, invert(at.load(row), at.load(t), a)); });
        }
      }
    }
  });
}

template <class T>
void inversion_backward(int threads, Planes<T> denhanced, Planes<T> image, Planes<T> transmission,
                        View<T, 2> light, Optional<T, 4> dimage, Optional<T, 4> dtransmission,
                        View<T, 2> dlight) {
  const Bands bands(image.batch(), image.height(), image.width(), kImageBandPixels);
  Partials<T> partials(bands, 3);
  parallel(threads, bands, [&](Share share) {
    const ColourRows<T> gradients(denhanced), images(image), transmissions(transmission);
    for (const Band band : share) {
      const Index n = band.image;
      T* sums = partials.start(band);
      for (Index c = 0; c < 3; ++c) {
        for (Index y = band.first_row; y < band.end_row; ++y) {
          const T *g = gradients(n, c, y), *row = images(n, c, y), *t = transmissions(n, c, y),
                  a = *light.at(n, c);
          T* drow = dimage ? dimage->at(n, c, y) : nullptr;
          T* dt = dtransmission ? dtransmission->at(n, c, y) : nullptr;
          Vec<T> sum{};
          sweep<T>(image.width(), [&](auto at) {
            const auto d = invert_backward(at.load(g), at.load(row), at.load(t), a);
            if (drow) at.store(drow, d.image);
            if (dt) at.store(dt, d.t);
            sum += at.inside(d.light);
          });
          sums[c] += sum_lanes(sum);
        }
      }
    }
  });
  for (Index n = 0; n < image.batch(); ++n) std::copy_n(partials.totals(n).begin(), 3, dlight.at(n));
}

}  // namespace unitfast
