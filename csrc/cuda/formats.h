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

// For parameters, which are read once for each block.
template <class T>
UNITFAST_INLINE T read_any(const Tensor& tensor, Index offset) {
  switch (tensor.dtype) {
    case Dtype::kFloat32:
      return static_cast<const float*>(tensor.data)[offset];
    case Dtype::kFloat16:
      return __half2float(static_cast<const __half*>(tensor.data)[offset]);
    case Dtype::kBfloat16:
      return __bfloat162float(static_cast<const __nv_bfloat16*>(tensor.data)[offset]);
    default:
      return static_cast<const double*>(tensor.data)[offset];
  }
}

// For statistics, corrections and parameter gradients, which have the arithmetic's type.
template <class T>
UNITFAST_INLINE T& exact(const Tensor& tensor, int sample, Index i, int j = 0) {
  return static_cast<T*>(
      tensor.data)[sample * tensor.stride[0] + i * tensor.stride[1] + j * tensor.stride[2]];
}

// Four channels of one sample. Past the last channel, loads repeat a real one and stores do nothing.
template <class S, bool Packed>
struct Channels {
  using Stored = S;
  S* first;
  Index channel_step, row_step, column_step;
  int count;

  UNITFAST_INLINE Channels(const Tensor& tensor, int sample, int channel, int channels)
      : first(static_cast<S*>(tensor.data) + sample * tensor.stride[0] +
              (channel < channels ? channel : 0) * tensor.stride[1]),
        channel_step(tensor.stride[1]),
        row_step(tensor.stride[2]),
        column_step(tensor.stride[3]),
        count(channels - channel) {}

  UNITFAST_INLINE Quad<S> load(int y, int x) const {
    const S* from = first + y * row_step + x * column_step;
    if constexpr (Packed) {
      return *reinterpret_cast<const Quad<S>*>(from);
    } else {
      const auto channel = [&](int i) { return from[i < count ? i * channel_step : 0]; };
      return {{channel(0), channel(1), channel(2), channel(3)}};
    }
  }

  UNITFAST_INLINE void store(int y, int x, const Quad<S>& quad) const {
    S* to = first + y * row_step + x * column_step;
    if constexpr (Packed) {
      if (count > 0) *reinterpret_cast<Quad<S>*>(to) = quad;
    } else {
      UNITFAST_UNROLL
      for (int i = 0; i < 4; ++i)
        if (i < count) to[i * channel_step] = quad.at[i];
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
