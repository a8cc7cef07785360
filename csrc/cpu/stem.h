// The second convolution. Forward takes the products of pairs.h: each two rows share those of the
// input row between them.
#pragma once

#include "pairs.h"
#include "strided.h"

namespace unitfast {

// The five pixels under each two outputs, as pairs.h multiplies them: [tile, 5, channel].
template <class T>
void read_tiles(const RowSource<T>& source, Index tiles, T* row) {
  const Index C = source.of.channels();
  source.template for_tiles<4>(
      tiles, [width = source.of.width()](Index x) { return reflect(x, width); },
      [=](Index c, Index k, auto run, auto value) {
        Vec<T> outer = value(4 * k - 1);
        for (Index i = 0; i < run; ++i, ++k) {
          T* to = row + 5 * k * C + c;
          const Vec<T> centre = value(4 * k + 1);
          store(to, outer - centre);
          store(to + C, value(4 * k));
          store(to + 2 * C, centre);
          store(to + 3 * C, value(4 * k + 2));
          outer = value(4 * k + 3);
          store(to + 4 * C, outer - centre);
        }
      });
}

template <class T>
void stem(int threads, Activation<T> x, View<T, 4> weight, Activation<T> out) {
  const Index in = x.channels(), C = out.channels(), width = out.width(), tiles = ceil_div(width, 2);
  const Bands bands(out.batch(), ceil_div(out.height(), 2), 2 * width);
  Partials<T> partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const PairedKernel<T> kernel(weight);
    const Buffer<T> one(5 * tiles * in, false), two(5 * tiles * in, false);
    const Buffer<T> shared_centres(tiles * C, false), shared(width * C, false), centres(tiles * C, false);
    // Pixel `first` and on of each tile, in `one` under kernel row ky and in `two` under the next.
    const auto product = [&](Index count, Index first, Index ky, Index kx) {
      Product<T> sum(count, C, kx == kOuterSum ? in : 2 * in);
      sum.add({one + first * in, 5 * in, 1}, kernel(ky, kx));
      if (ky != kOuterSum) sum.add({two + first * in, 5 * in, 1}, kernel(ky + 1, kx));
      return sum;
    };
    for (const Band band : share) {
      const Index b = band.image;
      T* moments = partials.start(band);
      for (Index y = 2 * band.first_row; y < std::min(2 * band.end_row, out.height()); ++y) {
        const auto row = [&](Index dy) { return reflect(2 * y + dy, x.height()); };
        for (Index dy = 0; dy < 2; ++dy) x.stream(b, row(dy) * x.width(), x.width());
        const Index side = y % 2, centre = row(side ? -1 : 1);
        if (!side) {
          read_tiles<T>({x, b, centre}, tiles, one);
          product(tiles, 2, kOuterSum, kOuterSum).into({shared_centres, C});
          for (Index k = 0; k < 2; ++k)
            product((width + 1 - k) / 2, 3 * k, kOuterSum, k).into({shared + k * C, 2 * C});
        }
        read_tiles<T>({x, b, row(side ? 1 : -1), centre}, tiles, side ? two : one);
        read_tiles<T>({x, b, row(0)}, tiles, side ? one : two);
        product(tiles, 2, side, kOuterSum).plus(shared_centres, C).into({centres, C});
        T* to = out.stream(b, y * width, width);
        for (Index k = 0; k < 2; ++k)
          product((width + 1 - k) / 2, 3 * k, side, k)
              .plus(centres, C)
              .plus(shared + k * C, 2 * C)
              .into({to + k * C, 2 * C, 0, moments});
      }
    }
  });
  out.normalise(partials);
}

template <class T>
void stem_backward(int threads, Gradient<T> dz, View<T, 4> weight, View<T, 2> dweight, Gradient<T> dx) {
  const Activation<T>& x = dx.of;
  const Bands bands(x.batch(), x.height(), x.width(), 4 * kWeightBandPixels);
  Partials<T> sums(bands, 2 * x.channels());
  const auto read = [&](Index b, Index y, T* to) { x.read(b, y * x.width(), x.width(), to); };
  strided_conv_backward(
      threads, bands, {x.height(), x.width(), x.channels()}, [&] { return read; },
      [&](Index b, Index y, T* to) { dz.read(b, y * dz.of.width(), dz.of.width(), to); }, weight, dweight,
      true,
      [&](const Band& band, Index y, const T* gradient, const T* input) {
        if (y == band.first_row) sums.start(band);
        dx.write(band.image, y * x.width(), x.width(), gradient, input, sums[band.index]);
      });
  dx.correct(sums);
}

}  // namespace unitfast
