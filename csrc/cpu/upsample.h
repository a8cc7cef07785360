// conv3(reflect(upsample(x))) along one axis, with the channels mixed at low resolution.
//
// Let a, b, c be the three taps applied to x, of length n. Bilinear upsampling is zero-stuffing
// and then the blur [1 3 3 1] / 4, and a blur commutes with the convolution. So the result is
//
//   out[y] = blur(s[y], s[y+1], s[y+2], s[y+3]),   s[2i+1] = a[i-1] + c[i],   s[2i+2] = b[i].
//
// This is exact at the borders too once the taps are extended: a[-1] = a[0], c[n] = c[n-1],
// b[-1] = b[0] + a[1] - a[0] and b[n] = b[n-1] + c[n-2] - c[n-1].
#pragma once

#include "tensor.h"

namespace unitfast {

// The two blurs' divisors, folded into the weights.
constexpr double kBlurScale = 1.0 / 16;

template <class V>
inline V blur(V s0, V s1, V s2, V s3) {
  return (s0 + s3) + 3 * (s1 + s2);
}

// body(tap, i, sign) for each term of s[m], for m in 0 .. 2n + 2. The first sign is positive.
template <class F>
inline void for_terms(Index m, Index n, F&& body) {
  const auto term = [&](Index tap, Index i, int sign) { body(tap, std::clamp<Index>(i, 0, n - 1), sign); };
  if (m % 2) {
    term(0, m / 2 - 1, 1);
    term(2, m / 2, 1);
    return;
  }
  term(1, m / 2 - 1, 1);
  if (m == 0) term(0, 1, 1), term(0, 0, -1);
  if (m == 2 * n + 2) term(2, n - 2, 1), term(2, n - 1, -1);
}

// body(m, tap, sign) for each term that reads x[i], in order of m.
template <class F>
inline void for_terms_of(Index i, Index n, F&& body) {
  for (const Index m : {Index{0}, 2 * i + 1, 2 * i + 2, 2 * i + 3, 2 * n + 2}) {
    for_terms(m, n, [&](Index tap, Index source, int sign) {
      if (source == i) body(m, tap, sign);
    });
  }
}

// A row's three taps, each with room for one pixel before and after.
template <class T>
struct Taps {
  T* data;
  Index tap_step, pixel_step, n;

  T* operator()(Index tap, Index i) const { return data + tap * tap_step + i * pixel_step; }

  // body(extension, a pixel it is made of, sign), in the order of for_terms.
  template <class F>
  void for_extensions(F&& body) const {
    body((*this)(0, -1), (*this)(0, 0), 1);
    body((*this)(2, n), (*this)(2, n - 1), 1);
    for (const Index i : {Index{-1}, n})
      for_terms(2 * i + 2, n,
                [&](Index tap, Index source, int sign) { body((*this)(1, i), (*this)(tap, source), sign); });
  }
  void extend() const {
    for_extensions([](T* to, T*, int) { *to = 0; });
    for_extensions([](T* to, T* from, int sign) { *to += sign * *from; });
  }
  // The transpose of extend, for that many channels.
  void fold(Index channels) const {
    for_extensions([&](T* from, T* to, int sign) {
      for (Index c = 0; c < channels; ++c) to[c] += sign * from[c];
    });
  }

  // s[2i+1] and s[2i+2].
  auto odd(Index i) const { return load((*this)(0, i - 1)) + load((*this)(2, i)); }
  auto even(Index i) const { return load((*this)(1, i)); }
};

// The four rows of s that make output row y, or the transpose: the four rows of the output's
// gradient that make s[m]'s, with `zeros` standing for those past its `height`.
template <class T, class Rows>
inline std::array<const T*, 4> blur_rows(Rows& rows, Index image, Index y) {
  return {rows(image, y), rows(image, y + 1), rows(image, y + 2), rows(image, y + 3)};
}
template <class T, class Rows>
inline std::array<const T*, 4> blur_rows_backward(Rows& rows, Index image, Index m, Index height,
                                                  const T* zeros) {
  const auto row = [&](Index y) { return y >= 0 && y < height ? rows(image, y) : zeros; };
  return {row(m - 3), row(m - 2), row(m - 1), row(m)};
}

template <class T>
inline Vec<T> blur_at(const std::array<const T*, 4>& rows, Index offset) {
  return blur(load(rows[0] + offset), load(rows[1] + offset), load(rows[2] + offset), load(rows[3] + offset));
}

}  // namespace unitfast
