// What the two stems share: 3x3 convolutions of stride 2. With channels last, the three taps of a
// kernel row are one contiguous window of the padded input row, so no patch matrix is built.
#pragma once

#include "gemm.h"
#include "norm.h"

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

}  // namespace unitfast
