// The CPU stages by name. The bindings are compiled once for all instruction sets, so no stage's
// arguments may depend on the width of a vector.
#pragma once

#include <tuple>
#include <utility>

#include "cpu/depthwise.h"
#include "cpu/depthwise_conv.h"
#include "cpu/head.h"
#include "cpu/image_stem.h"
#include "cpu/pointwise.h"
#include "cpu/predictor.h"
#include "cpu/residual.h"
#include "cpu/restore.h"
#include "cpu/stem.h"
#include "cpu/tail_backward.h"
#include "cpu/yuv.h"

namespace unitfast {

template <class T>
auto list_stages() {
  // clang-format off
  return std::tuple{
      std::pair("background", background<T>),
      std::pair("background_backward", background_backward<T>),
      std::pair("image_stem", image_stem<T>),
      std::pair("image_stem_backward", image_stem_backward<T>),
      std::pair("stem", stem<T>),
      std::pair("stem_backward", stem_backward<T>),
      std::pair("pointwise", pointwise<T>),
      std::pair("pointwise_backward", pointwise_backward<T>),
      std::pair("depthwise", depthwise<T>),
      std::pair("depthwise_backward", depthwise_backward<T>),
      std::pair("residual", residual<T>),
      std::pair("residual_backward", residual_backward<T>),
      std::pair("pool", pool<T>),
      std::pair("predictor", predictor<T>),
      std::pair("predictor_backward", predictor_backward<T>),
      std::pair("head", head<T>),
      std::pair("head_backward", head_backward<T>),
      std::pair("tail", tail<T>),
      std::pair("tail_backward", tail_backward<T>),
      std::pair("restore", restore<T>),
      std::pair("restore_backward", restore_backward<T>),
      std::pair("shrink_yuv", shrink_yuv<T>),
      std::pair("restore_yuv", restore_yuv<T>),
      std::pair("sum_samples", sum_samples<T>),
      std::pair("depthwise_conv", depthwise_conv<T>),
      std::pair("depthwise_conv_backward", depthwise_conv_backward<T>),
      std::pair("inversion", inversion<T>),
      std::pair("inversion_backward", inversion_backward<T>),
      std::pair("losses", losses<T>),
      std::pair("losses_backward", losses_backward<T>),
  };
  // clang-format on
}

// The list, from the code that is linked into this module. Calling `list_stages` would compile it again.
template <class T>
decltype(list_stages<T>()) linked_stages();
int linked_vector_bytes();

}  // namespace unitfast
