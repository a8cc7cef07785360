// The tail in one sweep: upsampling, last convolution, sigmoid, floor, inversion, clamp and
// losses. With only three channels out, lanes run along the row here, not across channels.
#pragma once

#include "gemm.h"
#include "inversion.h"
#include "losses.h"
#include "norm.h"
#include "upsample.h"

namespace unitfast {

// What the forward and backward sweeps both read.
template <class T>
struct Scene {
  Planes<T> image;
  View<T, 2> light;
  double alpha, t_min;
  std::optional<T> pad_value;

  T gain(Index view) const { return view ? T(alpha) : 1; }
};

// Rows are kept as planes `pitch` apart, with kPlaneMargin values before the first pixel.
// An odd number of cache lines spreads the planes over all of L1's sets.
constexpr Index kPlaneMargin = 16;
inline Index plane_pitch(Index width) { return 16 * (ceil_div(width + 3 * kPlaneMargin, 16) | 1); }

// Channel c of planes ordered [kx, channel].
template <class T>
Taps<T> planar_taps(T* planes, Index c, Index width) {
  return {planes + c * plane_pitch(width) + kPlaneMargin, 3 * plane_pitch(width), 1, width};
}

// A run of activated pixels as a right operand: [panel of pixels, channel, pixel].
template <class T>
__attribute__((flatten)) void read_transposed(const Activation<T>& x, Index b, const T* from, Index count,
                                              T* to) {
  constexpr int L = kLanes<T>;
  const Index C = x.channels();
  for (Index first = 0; first < count; first += L) {
    T* panel = to + first / kPanel<T> * kPanel<T> * C + first % kPanel<T>;
    for (Index c = 0; c < C; c += L) {
      const auto value = x.activated(from, b, c);
      Vec<T> square[L];
      if (first + L <= count) {
        unroll<L>([&](auto i) { square[i] = value(first + i); });
      } else {
        unroll<L>([&](auto i) { square[i] = value(std::min(first + i, count - 1)); });
      }
      transpose<T>(square);
      unroll<L>([&](auto i) { store(panel + (c + i) * kPanel<T>, square[i]); });
    }
  }
}

// rows(sample, y): all 27 taps of a row, as planes ordered [ky, kx, channel].
template <class T>
auto tap_rows(const Activation<T>& x, const T* packed) {
  const Index C = x.channels(), width = x.width(), pitch = plane_pitch(width);
  return cache_rows<T>(2, 27 * pitch,
                       [=, &x, input = Buffer<T>(kRunPixels * C, false)](Index b, Index y, T* row) {
                         for_runs(0, width, [&](Index first, Index count) {
                           read_transposed<T>(x, b, x.stream(b, y * width + first, count), count, input);
                           Product<T>(27, round_up(count, kLanes<T>), C)
                               .add({packed, C, 1}, {input, kPanel<T>, kPanel<T> * C})
                               .into({row + kPlaneMargin + first, pitch});
                         });
                         for (Index ky = 0; ky < 3; ++ky)
                           for (Index c = 0; c < 3; ++c) planar_taps(row + 9 * ky * pitch, c, width).extend();
                       });
}

// rows(image, m): row m of upsample.h's s for one view, upsampled along x, as three planes.
template <class T>
auto mixed_logit_rows(const Activation<T>& x, Index views, Index view, const T* packed) {
  const Index height = x.height(), width = x.width(), pitch = plane_pitch(width),
              out_pitch = plane_pitch(2 * width);
  return cache_rows<T>(
      4, 3 * out_pitch, [=, taps_of = tap_rows(x, packed)](Index n, Index m, T* row) mutable {
        const T* terms[3];  // a third is subtracted
        Index count = 0;
        for_terms(m, height, [&](Index ky, Index y, int) {
          terms[count++] = taps_of(n * views + view, y) + 9 * ky * pitch;
        });
        with_constant<3>(count, [&](auto count) __attribute__((flatten)) {
          for (Index c = 0; c < 3; ++c) {
            const auto total = [&](auto&& s) {
              Vec<T> sum = s(planar_taps(terms[0], c, width));
              if (count > 1) sum += s(planar_taps(terms[1], c, width));
              return count > 2 ? sum - s(planar_taps(terms[2], c, width)) : sum;
            };
            const auto odd = [&](Index i) { return total([=](auto taps) { return taps.odd(i); }); };
            const auto even = [&](Index i) { return total([=](auto taps) { return taps.even(i); }); };
            for (Index i = 0; i < width; i += kLanes<T>) {
              const Vec<T> s1 = odd(i), s2 = even(i), s3 = odd(i + 1);
              store_interleaved(row + c * out_pitch + 2 * i, blur(even(i - 1), s1, s2, s3),
                                blur(s1, s2, s3, even(i + 1)));
            }
          }
        });
      });
}

// Where the last convolution's weight lies in its [27, channels] matrix.
inline Index tail_row(Index o, Index ky, Index kx) { return 9 * ky + 3 * kx + o; }

template <class T>
__attribute__((noinline, flatten)) void restore_row(const std::array<const T*, 4> mixed, Index offset, T bias,
                                                    T t_min, const T* image, T light, T gain, Index width,
                                                    T* t, T* enhanced) {
  constexpr int L = kLanes<T>, together = std::min(4, 32 / L);  // within the planes' margin
  for (Index x = 0; x < width; x += together * L) {
    Vec<T> value[together];
    unroll<together>([&](auto i) { value[i] = blur_at(mixed, offset + x + i * L); });
    sigmoid<T>(value, bias);
    unroll<together>([&](auto i) { store(t + x + i * L, at_least(value[i], splat(t_min))); });
  }
  sweep<T>(width,
           [&](auto at) { store(enhanced + at.x, invert(at.load(image), load(t + at.x), light, gain)); });
}

template <class T>
__attribute__((flatten)) void write_clamped(const T* enhanced, const std::array<const T*, 3> image, Index c,
                                            std::optional<T> pad_value, Index width, T* out) {
  sweep<T>(width, [&](auto at) {
    const Vec<T> value = at_most(at_least(load(enhanced + at.x), Vec<T>{}), splat<T>(1));
    at.store(out, pad_value ? (is_bar(image, at, *pad_value) ? at.load(image[c]) : value) : value);
  });
}

// Three planes in 0..1 into row y of a uint8 image, as round(255 * value) with NaN as 0.
template <class T>
__attribute__((flatten)) void write_bytes(const T* planes, Index pitch, const Planes<T>& to, Index n, Index y,
                                          Integer<T>* pixels) {
  using Levels = Vec<Integer<T>>;
  const Index width = to.width(), channel_step = to.values.stride[1], pixel_step = to.values.stride[3];
  for (Index x = 0; x < width; x += kLanes<T>) {
    Levels packed{};
    unroll<3>([&](auto c) {
      const Vec<T> level = 255 * load(planes + c * pitch + x) + T(0.5);
      packed |= __builtin_convertvector(level > 0 ? level : Vec<T>{}, Levels) << 8 * c;
    });
    store(pixels + x, packed);
  }
  std::uint8_t* out = to.bytes + n * to.values.stride[0] + y * to.values.stride[2];
  Index x = 0;
  if (channel_step == 1 && pixel_step == 3 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
    for (; x + 1 < width; ++x) std::memcpy(out + 3 * x, pixels + x, 4);  // the next pixel covers the excess
  }
  for (; x < width; ++x)
    unroll<3>([&](auto c) { out[c * channel_step + x * pixel_step] = std::uint8_t(pixels[x] >> 8 * c); });
}

template <class T>
void tail(int threads, Activation<T> x, View<T, 4> weight, View<T, 1> bias, Scene<T> scene,
          Planes<T> enhanced, std::optional<Planes<T>> transmission, Optional<T, 2> losses,
          Optional<T, 2> colour) {
  const Index images = scene.image.batch(), height = scene.image.height(), width = scene.image.width();
  const Index views = x.batch() / images, C = x.channels(), pitch = plane_pitch(2 * x.width());
  // A restored row is planes [view, channel, (t, J)].
  const auto t_at = [=](Index view, Index c) { return 2 * (3 * view + c) * pitch; };
  const auto enhanced_at = [=](Index view, Index c) { return t_at(view, c) + pitch; };
  const Bands bands(images, height, width, kImageBandPixels);
  Partials<T> partials(bands, kLossSums);
  parallel(threads, bands, [&](Share share) {
    Buffer<T> packed(27 * C);
    for_each_weight(weight, [&](Index, Index o, Index i, Index ky, Index kx) {
      packed[tail_row(o, ky, kx) * C + i] = *weight.at(o, i, ky, kx) * T(kBlurScale);
    });
    const ColourRows<T> image_rows(scene.image);
    std::array<const T*, 3> image{};  // of the latest restored row
    const Buffer<T> clamped(enhanced.bytes ? 3 * pitch : 0);
    const Buffer<Integer<T>> pixels(pitch);
    std::vector<decltype(mixed_logit_rows<T>(x, 0, 0, packed))> mixed;
    for (Index view = 0; view < views; ++view) mixed.push_back(mixed_logit_rows<T>(x, views, view, packed));
    auto restored = cache_rows<T>(losses ? 2 : 1, t_at(views, 0), [&](Index n, Index y, T* row) {
      image = image_rows(n, y);
      scene.image.stream(n, y);
      enhanced.stream(n, y);
      for (Index view = 0; view < views; ++view) {
        const auto rows = blur_rows<T>(mixed[view], n, y);
        for (Index c = 0; c < 3; ++c)
          restore_row<T>(rows, c * pitch, *bias.at(c), scene.t_min, image[c], *scene.light.at(n, c),
                         scene.gain(view), width, row + t_at(view, c), row + enhanced_at(view, c));
      }
    });
    for (const Band band : share) {
      const Index n = band.image;
      T* sums = partials.start(band);
      for (Index y = band.first_row; y < band.end_row; ++y) {
        const T *above = restored(n, losses && y > 0 ? y - 1 : y), *row = restored(n, y);
        for (Index c = 0; c < 3; ++c) {
          T* out = enhanced.bytes ? clamped + c * pitch : enhanced.values.at(n, c, y);
          write_clamped(row + enhanced_at(0, c), image, c, scene.pad_value, width, out);
          if (!losses) continue;
          LossRows<T> rows{above + enhanced_at(0, c), row + enhanced_at(0, c)};
          if (views == 2)
            rows.enhanced2 = row + enhanced_at(1, c), rows.t = row + t_at(0, c), rows.t2 = row + t_at(1, c);
          add_losses<T>(rows, width, c, scene.alpha, sums);
        }
        if (enhanced.bytes) write_bytes<T>(clamped, pitch, enhanced, n, y, pixels);
        for (Index view = 0, b = n * views; transmission && view < views; ++view, ++b) {
          transmission->stream(b, y);
          if (transmission->bytes)
            write_bytes<T>(row + t_at(view, 0), 2 * pitch, *transmission, b, y, pixels);
          for (Index c = 0; !transmission->bytes && c < 3; ++c)
            std::copy_n(row + t_at(view, c), width, transmission->values.at(b, c, y));
        }
      }
    }
  });
  if (losses) write_losses(partials, {height, width}, *losses, colour.value());
}

}  // namespace unitfast
