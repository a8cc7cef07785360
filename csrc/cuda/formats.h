// Reading and writing tensors whose dtype and layout are known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "block.h"

namespace unitfast::cuda {

template <class S>
struct alignas(sizeof(S) == 2 ? 8 : 16) Quad {
  S at[4];
};

// body(the elements), for parameters, which may have any dtype whatever the activations have.
template <class F>
UNITFAST_INLINE auto with_elements(const Tensor& tensor, F body) {
  if (tensor.dtype == Dtype::kFloat32) return body(static_cast<const float*>(tensor.data));
  if (tensor.dtype == Dtype::kFloat16) return body(static_cast<const __half*>(tensor.data));
  if (tensor.dtype == Dtype::kBfloat16) return body(static_cast<const __nv_bfloat16*>(tensor.data));
  return body(static_cast<const double*>(tensor.data));
}

UNITFAST_INLINE double parameter(const Tensor& vector, int channel) {
  return with_elements(vector, [&](auto* elements) { return double(elements[channel * vector.stride[0]]); });
}

// For statistics, corrections and parameter gradients: the arithmetic's type, in contiguous rows.
template <class T>
UNITFAST_INLINE T* exact_row(const Tensor& tensor, int sample, int row = 0) {
  return static_cast<T*>(tensor.data) + sample * tensor.stride[0] + row * tensor.stride[1];
}

// Four channels of one sample. Past the last channel, loads repeat a real one and stores do nothing.
template <class S, bool Packed>
struct Channels {
  using Stored = S;
  static constexpr bool kPacked = Packed;
  // Pixels to load at once, as registers allow. At 9x9, a thread loads eight for each tile.
  static constexpr int kInFlight = Packed ? 8 : 4;
  char* first;
  std::size_t channel_step, row_step, column_step;  // in bytes, which spares each access a shift
  int count;

  UNITFAST_INLINE Channels(const Tensor& tensor, int sample, int channel, int channels)
      : first(static_cast<char*>(tensor.data) +
              (sample * tensor.stride[0] + (channel < channels ? channel : 0) * tensor.stride[1]) *
                  sizeof(S)),
        channel_step(tensor.stride[1] * sizeof(S)),
        row_step(tensor.stride[2] * sizeof(S)),
        column_step(tensor.stride[3] * sizeof(S)),
        count(channels - channel) {}

  template <class Value>
  UNITFAST_INLINE Value& at(unsigned y, unsigned x, unsigned channel = 0) const {
    return *reinterpret_cast<Value*>(first + x * column_step + channel * channel_step + y * row_step);
  }

  UNITFAST_INLINE Quad<S> load(int y, int x) const {
    if constexpr (Packed) {
      return at<Quad<S>>(y, x);
    } else {
      const auto channel = [&](int i) { return at<S>(y, x, i < count ? i : 0); };
      return {{at<S>(y, x), channel(1), channel(2), channel(3)}};
    }
  }

  UNITFAST_INLINE void store(int y, int x, const Quad<S>& quad) const {
    if constexpr (Packed) {
      if (count > 0) at<Quad<S>>(y, x) = quad;
    } else if (count >= 4) {
      UNITFAST_UNROLL
      for (int i = 0; i < 4; ++i) at<S>(y, x, i) = quad.at[i];
    } else {
      UNITFAST_UNROLL
      for (int i = 0; i < 3; ++i)
        if (i < count) at<S>(y, x, i) = quad.at[i];
    }
  }
};

template <class C>
struct Format {
  using type = C;
};

// body(Format<Channels<...>>). Choosing outside the loops keeps their loads free of branches.
template <class T, class F>
UNITFAST_INLINE void with_format(const Tensor& tensor, F body) {
  if constexpr (sizeof(T) == 8) {
    tensor.packed ? body(Format<Channels<double, true>>{}) : body(Format<Channels<double, false>>{});
  } else if (tensor.dtype == Dtype::kFloat32) {
    tensor.packed ? body(Format<Channels<float, true>>{}) : body(Format<Channels<float, false>>{});
  } else if (tensor.dtype == Dtype::kFloat16) {
    tensor.packed ? body(Format<Channels<__half, true>>{}) : body(Format<Channels<__half, false>>{});
  } else {
    tensor.packed ? body(Format<Channels<__nv_bfloat16, true>>{})
                  : body(Format<Channels<__nv_bfloat16, false>>{});
  }
}

}  // namespace unitfast::cuda
