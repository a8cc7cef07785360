// From J to the picture that the caller gets: the grade, the clamp, the bars and the rounding to bytes.
#pragma once

#include "background.h"

namespace unitfast {

// What the forward and backward sweeps both read.
template <class T>
struct Scene {
  Planes<T> image;
  View<T, 2> light;
  double alpha, t_min;
  Bars bars;
  Optional<T, 3> grade;

  T gain(Index view) const { return view ? T(alpha) : 1; }
};

// Incoming gradients; those that are absent count as zero.
template <class T>
struct Cotangents {
  std::optional<Planes<T>> enhanced, transmission;
  Optional<T, 2> losses;
};

enum Grade { kOffset = 3, kStrength, kGradeColumns };  // after a row of the colour matrix

template <class T>
inline Vec<T> clamped(Vec<T> value) {
  return at_most(at_least(value, Vec<T>{}), splat<T>(1));
}

// One image's grade, if it has one, and then the clamp.
template <class T>
struct Grading {
  bool is_set;
  std::array<T, 3 * kGradeColumns> terms{};

  Grading(const Optional<T, 3>& grade, Index n) : is_set(grade.has_value()) {
    if (is_set) std::copy_n(grade->at(n), terms.size(), terms.begin());
  }

  // `values` are J, and image(c) gives the input there.
  template <class F>
  void apply(std::array<Vec<T>, 3>& values, const F image) const {
    if (is_set) {
      Vec<T> blended[3];
      unroll<3>([&](auto c) {
        const Vec<T> given = image(c);
        blended[c] = given + terms[c * kGradeColumns + kStrength] * (values[c] - given);
      });
      unroll<3>([&](auto c) {
        const T* row = &terms[c * kGradeColumns];
        values[c] = row[kOffset] + row[0] * blended[0] + row[1] * blended[1] + row[2] * blended[2];
      });
    }
    unroll<3>([&](auto c) { values[c] = clamped<T>(values[c]); });
  }
};

// Writes rows of values in 0..1 into an image of T, or of bytes as round(255 * value) with NaN as 0.
template <class T>
class RowWriter {
 public:
  explicit RowWriter(const Planes<T>& to, bool streaming = false)
      : to_(to), streaming_(streaming), pixels_(to.bytes ? to.width() + kLanes<T> : 0, false) {}

  // colours(place) gives the three channels there.
  template <class F>
  __attribute__((flatten)) void operator()(Index n, Index y, const F colours) const {
    if (to_.bytes) return write_bytes(n, y, colours);
    T* const rows[] = {to_.values.at(n, 0, y), to_.values.at(n, 1, y), to_.values.at(n, 2, y)};
    sweep<T>(to_.width(), [&, streaming = streaming_](auto at) {
      const std::array<Vec<T>, 3> values = colours(at);
      unroll<3>([&](auto c) { at.store_final(rows[c], values[c], streaming); });
    });
  }

 private:
  template <class F>
  void write_bytes(Index n, Index y, const F colours) const {
    using Levels = Vec<Integer<T>>;
    Integer<T>* const pixels = pixels_;
    sweep<T>(to_.width(), [&](auto at) {
      const std::array<Vec<T>, 3> values = colours(at);
      Levels packed{};
      unroll<3>([&](auto c) {
        const Vec<T> level = 255 * values[c] + T(0.5);
        packed |= __builtin_convertvector(level > 0 ? level : Vec<T>{}, Levels) << 8 * c;
      });
      store(pixels + at.x, packed);
    });
    unpack(to_.bytes + n * to_.values.stride[0] + y * to_.values.stride[2]);
  }

  __attribute__((noinline)) void unpack(std::uint8_t* __restrict out) const {
    const Integer<T>* pixels = pixels_;
    const Index width = to_.width(), channel_step = to_.values.stride[1], pixel_step = to_.values.stride[3];
    Index x = 0;
    if (channel_step == 1 && pixel_step == 3 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) {
      if constexpr (kCanShuffleBytes && sizeof(T) == 4) {
        for (; 3 * x + kVectorBytes <= 3 * width; x += kLanes<T>) store_pixels(out + 3 * x, load(pixels + x));
      }
      for (; x + 1 < width; ++x) std::memcpy(out + 3 * x, pixels + x, 4);  // the next pixel covers the excess
    }
    for (; x < width; ++x)
      unroll<3>([&](auto c) { out[c * channel_step + x * pixel_step] = std::uint8_t(pixels[x] >> 8 * c); });
  }

  Planes<T> to_;
  bool streaming_;
  Buffer<Integer<T>> pixels_;
};

// enhanced(c, place) gives J before the clamp.
template <class T, class F>
void present(const Scene<T>& scene, Index n, Index y, const std::array<const T*, 3> image,
             const RowWriter<T>& write, const F enhanced) {
  const Word* bars = bar_row(scene.bars, n, y);
  const Grading<T> grading(scene.grade, n);
  write(n, y, [=](auto at) {
    std::array<Vec<T>, 3> values;
    unroll<3>([&](auto c) { values[c] = enhanced(c, at); });
    grading.apply(values, [&](Index c) { return at.load(image[c]); });
    if (bars) unroll<3>([&](auto c) { values[c] = is_bar<T>(bars, at.x) ? at.load(image[c]) : values[c]; });
    return values;
  });
}

template <class T>
struct PresentedGradient {
  Vec<T> enhanced, image;
};

// The clamp passes the gradient on its bounds. A bar's goes straight to the image.
template <class T>
inline PresentedGradient<T> present_backward(Vec<T> gradient, Vec<T> enhanced, const Word* bars, Index x) {
  const Vec<T> passed = ((enhanced >= 0) & (enhanced <= 1)) ? gradient : Vec<T>{};
  if (!bars) return {passed, Vec<T>{}};
  const auto bar = is_bar<T>(bars, x);
  return {bar ? Vec<T>{} : passed, bar ? gradient : Vec<T>{}};
}

}  // namespace unitfast
