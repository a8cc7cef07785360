// A block's shortcut: the sum of its input and its branch, with the moments of that sum.
#pragma once

#include "norm.h"

namespace unitfast {

template <class T>
void residual(int threads, Activation<T> x, Activation<T> branch, Activation<T> out) {
  const Bands bands(x.batch(), x.height(), x.width());
  Partials<T> partials(bands, 2 * x.channels());
  parallel(threads, bands, [&](Share share) {
    for (const Band band : share) {
      const Index b = band.image, first = band.first_row * x.width(),
                  count = band.end_row * x.width() - first;
      const T *from = x.pixel(b, first), *branch_from = branch.pixel(b, first);
      T *to = out.pixel(b, first), *moments = partials.start(band);
      for_columns<T>(count, x.channels(), [&](Index c, Index start, auto run) {
        const auto shortcut = x.activated(from, b, c);
        const auto change = branch.normalised(branch_from, b, c);
        out.write(to, c, start, run, moments, [&](Index i) { return shortcut(i) + change(i); });
      });
    }
  });
  out.normalise(partials);
}

template <class T>
void residual_backward(int threads, Gradient<T> dsum, Gradient<T> dbranch) {
  const Activation<T>& z = dsum.of;
  const Bands bands(z.batch(), z.height(), z.width());
  Partials<T> partials(bands, 2 * z.channels());
  parallel(threads, bands, [&](Share share) {
    for (const Band band : share) {
      const Index first = band.first_row * z.width(), count = band.end_row * z.width() - first;
      const auto from = dsum.run(band.image, first), to = dbranch.run(band.image, first);
      T* sums = partials.start(band);
      for_columns<T>(count, z.channels(), [&](Index c, Index start, auto run) {
        dbranch.write(to, c, start, run, sums, dsum.corrected(from, c));
      });
    }
  });
  dbranch.correct(partials);
}

}  // namespace unitfast
