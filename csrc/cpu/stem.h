// The stem: 3x3 convolutions of stride 2. With channels last, the three taps of a kernel row
// are one contiguous window of the padded input row, so no patch matrix is built.
#pragma once

#include "background.h"
#include "pairs.h"

namespace unitfast {

// The input of a stem convolution. A padded row holds input columns -1 .. 2 * out_width - 1.
struct StemInput {
  Index height, width, channels;

  Index padded_width() const { return 2 * ceil_div(width, 2) + 1; }
  Index window() const { return 3 * channels; }
  Index place(Index i, Index ky, Index kx) const { return ky * window() + kx * channels + i; }

  // body(padding column, the column it mirrors), as positions in the padded row.
  template <class F>
  void for_padding(F&& body) const {
    body(0, reflect(-1, width) + 1);
    if (width % 2) body(width + 1, reflect(width, width) + 1);
  }
  template <class T, class Read>
  void read_padded(Read& read, Index b, Index y, T* row) const {
    read(b, y, row + channels);
    for_padding(
        [&](Index to, Index from) { std::copy_n(row + from * channels, channels, row + to * channels); });
  }
};

// reader(n, y, row): an image row with its channels interleaved.
template <class T>
auto interleaving_reader(const Planes<T>& image) {
  return [rows = ColourRows<T>(image), width = image.width()](Index n, Index y, T* __restrict to) {
    const auto from = rows(n, y);
    for (Index x = 0; x < width; ++x)
      for (int c = 0; c < 3; ++c) to[3 * x + c] = from[c][x];
  };
}

template <class T>
auto row_reader(const Activation<T>& x) {
  return [&x](Index b, Index y, T* to) { x.read(b, y * x.width(), x.width(), to); };
}

template <class T, class MakeReader>
Partials<T> strided_conv(int threads, StemInput in, MakeReader make_reader, const View<T, 4>& weight,
                         const View<T, 4>& out) {
  const Index width = out.size[2], C = out.size[3];
  const Bands bands(out.size[0], out.size[1], width);
  Partials<T> partials(bands, 2 * C);
  parallel(threads, bands, [&](Share share) {
    const Packed<T> packed(3 * in.window(), weight, kOutputs, [&](auto... at) { return in.place(at...); });
    auto read = make_reader();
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
        product.into({lookahead().stream(out.at(band.image, y), width * C), C, 0, moments});
      }
    }
  });
  return partials;
}

// Walks the input rows. For each it adds to the weight gradient and, if `need_input`, calls
// write(band, y, gradient row, input row). The gradient's channels are padded to whole vectors.
template <class T, class MakeReader, class ReadGradient, class Write>
void strided_conv_backward(int threads, const Bands& bands, StemInput in, MakeReader make_reader,
                           ReadGradient read_gradient, const View<T, 4>& weight, const View<T, 2>& dweight,
                           bool need_input, Write write) {
  const Index C = weight.size[0], height = ceil_div(in.height, 2), width = ceil_div(in.width, 2);
  const Index step = round_up(in.channels, kLanes<T>);
  Partials<T> partials(bands, 3 * in.window() * C);
  parallel(threads, bands, [&](Share share) {
    // Even padded columns take taps 2 and 0 of two neighbouring outputs; odd ones take tap 1.
    const Packed<T> packed(9 * C, weight, kInputs,
                           [=](Index o, Index ky, Index kx) { return (3 * ky + (kx + 1) % 3) * C + o; });
    auto read = make_reader();
    auto gradients =
        cache_rows<T>(2, (width + 2) * C, [&](Index b, Index y, T* row) { read_gradient(b, y, row + C); });
    Buffer<T> x(in.padded_width() * in.channels), dx(need_input ? in.padded_width() * step : 0);
    for (const Band band : share) {
      T* sums = partials.start(band);
      for (Index y = band.first_row; y < band.end_row; ++y) {
        in.read_padded<T>(read, band.image, y, x);
        Product<T> even(width + 1, step, 2 * C), odd(width, step, C);
        for (Index out_y = y / 2; out_y <= std::min((y + 1) / 2, height - 1); ++out_y) {
          for (Index ky = 0; ky < 3; ++ky) {
            if (reflect(2 * out_y + ky - 1, in.height) != y) continue;
            const T* dz = gradients(band.image, out_y);
            add_weight_gradient<T>(sums + ky * in.window() * C, in.window(), C, width,
                                   {x, 1, 2 * in.channels}, dz + C);
            even.add({dz, C, 1}, packed.from(3 * ky * C));
            odd.add({dz + C, C, 1}, packed.from((3 * ky + 2) * C));
          }
        }
        if (!need_input) continue;
        even.into({dx, 2 * step});
        odd.into({dx + step, 2 * step});
        in.for_padding([&](Index from, Index to) {
          for (Index c = 0; c < step; ++c) dx[to * step + c] += dx[from * step + c];
        });
        write(band, y, dx + step, x + in.channels);
      }
    }
  });
  write_weight_gradient(threads, partials, weight, dweight,
                        [&](Index o, Index i, Index ky, Index kx) { return in.place(i, ky, kx) * C + o; });
}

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
  strided_conv_backward(
      threads, bands, {x.height(), x.width(), x.channels()}, [&] { return row_reader(x); },
      [&](Index b, Index y, T* to) { dz.read(b, y * dz.of.width(), dz.of.width(), to); }, weight, dweight,
      true,
      [&](const Band& band, Index y, const T* gradient, const T* input) {
        if (y == band.first_row) sums.start(band);
        dx.write(band.image, y * x.width(), x.width(), gradient, input, sums[band.index]);
      });
  dx.correct(sums);
}

// The second view is alpha * image + (1 - alpha) * A, so its convolution is alpha times the
// first's plus a constant per channel: the views share `out.raw` and differ in statistics.
template <class T>
void image_stem(int threads, Planes<T> image, View<T, 2> light, double alpha, View<T, 4> weight,
                Activation<T> out) {
  const StemInput in{image.height(), image.width(), 3};
  const auto partials =
      strided_conv(threads, in, [&] { return interleaving_reader(image); }, weight, out.raw);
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
