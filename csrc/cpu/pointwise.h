// The 1x1 convolutions, of one activation or of the rectified sum of two.
#pragma once

#include "gemm.h"
#include "norm.h"

namespace unitfast {

template <class T>
void read_sum(const Activation<T>& x, const Activation<T>* other, Index b, Index first, Index count, T* to) {
  if (!other) return x.read(b, first, count, to);
  const Index C = x.channels();
  const T *from = x.stream(b, first, count), *other_from = other->stream(b, first, count);
  const Vec<T> floor = splat(x.floor());
  for_columns<T>(count, C, [&](Index c, Index start, auto run) {
    const auto one = x.normalised(from, b, c), two = other->normalised(other_from, b, c);
    for (Index k = 0, i = start; k < run; ++k, ++i) store(to + i * C + c, at_least(one(i) + two(i), floor));
  });
}

template <class T>
void pointwise(int threads, Activation<T> x, std::optional<Activation<T>> other, View<T, 4> weight,
               Activation<T> out) {
  const Index C = x.channels(), width = x.width();
  const Bands bands(x.batch(), x.height(), width);
  Partials<T> partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const Packed<T> packed(C, weight, kOutputs, [](Index i, Index, Index) { return i; });
    Buffer<T> input(kRunPixels * C, false);
    for (const Band band : share) {
      T* moments = partials.start(band);
      for_runs(band.first_row * width, band.end_row * width, [&](Index first, Index count) {
        read_sum<T>(x, other ? &*other : nullptr, band.image, first, count, input);
        Product<T>(count, C, C)
            .add({input, C, 1}, packed.from(0))
            .into({out.stream(band.image, first, count), C, 0, moments});
      });
    }
  });
  out.normalise(partials);
}

template <class T>
void pointwise_backward(int threads, Gradient<T> dz, View<T, 4> weight, View<T, 2> dweight,
                        Optional<T, 4> shortcut, Gradient<T> dx, std::optional<Gradient<T>> dother) {
  const Activation<T>& x = dx.of;
  const Index C = x.channels(), width = x.width();
  const Bands bands(x.batch(), x.height(), width, kWeightBandPixels);
  Partials<T> weight_partials(bands, C * C), partials(bands, 2 * C), other_partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const Packed<T> packed(C, weight, kInputs, [](Index o, Index, Index) { return o; });
    Buffer<T> input(kRunPixels * C), gradient(kRunPixels * C), dinput(kRunPixels * C);
    for (const Band band : share) {
      const Index b = band.image;
      T *weight_sums = weight_partials.start(band), *sums = partials.start(band),
        *other_sums = other_partials.start(band);
      for_runs(band.first_row * width, band.end_row * width, [&](Index first, Index count) {
        read_sum<T>(x, dother ? &dother->of : nullptr, b, first, count, input);
        dz.read(b, first, count, gradient);
        add_weight_gradient<T>(weight_sums, C, C, count, {input, 1, C}, gradient);
        if (shortcut)
          std::copy_n(lookahead().stream(shortcut->at(b) + first * C, count * C), count * C, &dinput[0]);
        Product<T>(count, C, C)
            .add({gradient, C, 1}, packed.from(0))
            .into({dinput, C, T(shortcut.has_value())});
        dx.write(b, first, count, dinput, input, sums);
        if (dother) dother->write(b, first, count, dinput, input, other_sums);
      });
    }
  });
  dx.correct(partials);
  if (dother) dother->correct(other_partials);
  write_weight_gradient(threads, weight_partials, weight, dweight,
                        [&](Index o, Index i, Index, Index) { return i * C + o; });
}

}  // namespace unitfast
