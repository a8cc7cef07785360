// The colour-cast predictor and its loss: a 1x1 convolution to three channels, then for each
// channel three linear layers over the 49 cells. It is tiny, so plain loops in double will do.
#pragma once

#include "pool.h"

namespace unitfast {

constexpr Index kCells = kPoolCells * kPoolCells;

// One colour channel's pass through the layers.
template <class T>
struct CastPrediction {
  static constexpr int kLayers = 3;
  std::vector<double> values[kLayers + 1];  // each layer's input, then the prediction

  // `weights` and `biases` are the convolution's, as a matrix, and then each layer's.
  CastPrediction(const T* pooled, Index colour, const std::vector<View<T, 2>>& weights,
                 const std::vector<View<T, 1>>& biases) {
    values[0].assign(kCells, *biases[0].at(colour));
    for (Index c = 0; c < weights[0].size[1]; ++c)
      for (Index cell = 0; cell < kCells; ++cell)
        values[0][cell] += double(*weights[0].at(colour, c)) * pooled[c * kCells + cell];
    for (int layer = 1; layer <= kLayers; ++layer) {
      for (Index o = 0; o < weights[layer].size[0]; ++o) {
        double sum = *biases[layer].at(o);
        for (Index i = 0; i < weights[layer].size[1]; ++i)
          sum += *weights[layer].at(o, i) * values[layer - 1][i];
        values[layer].push_back(sum);
      }
    }
  }
  double cast() const { return values[kLayers][0]; }
};

template <class T>
void predictor(int, View<T, 4> pooled, View<T, 2> light, std::vector<View<T, 2>> weights,
               std::vector<View<T, 1>> biases, View<T, 1> loss) {
  for (Index n = 0; n < pooled.size[0]; ++n) {
    double sum = 0;
    for (Index colour = 0; colour < 3; ++colour)
      sum +=
          std::pow(CastPrediction<T>(pooled.at(n), colour, weights, biases).cast() - *light.at(n, colour), 2);
    *loss.at(n) = sum / 3;
  }
}

template <class T>
void predictor_backward(int, View<T, 1> dloss, View<T, 4> pooled, View<T, 2> light,
                        std::vector<View<T, 2>> weights, std::vector<View<T, 1>> biases,
                        std::vector<View<T, 2>> dweights, std::vector<View<T, 2>> dbiases, View<T, 4> dpooled,
                        View<T, 2> dlight) {
  const Index C = pooled.size[1], views = dweights[0].size[0] / pooled.size[0];
  for (const auto* gradients : {&dweights, &dbiases})
    for (const auto& gradient : *gradients)
      for (Index b = 0; b < gradient.size[0]; ++b) std::fill_n(gradient.at(b), gradient.size[1], T{});
  for (Index n = 0, b = 0; n < pooled.size[0]; ++n, b += views) {
    std::fill_n(dpooled.at(n), C * kCells, T{});
    for (Index colour = 0; colour < 3; ++colour) {
      const CastPrediction<T> prediction(pooled.at(n), colour, weights, biases);
      std::vector<double> dout{2.0 / 3 * *dloss.at(n) * (prediction.cast() - *light.at(n, colour))};
      *dlight.at(n, colour) -= dout[0];
      for (int layer = prediction.kLayers; layer > 0; --layer) {
        const auto& input = prediction.values[layer - 1];
        std::vector<double> dinput(input.size());
        for (Index o = 0, flat = 0; o < Index(dout.size()); ++o) {
          *dbiases[layer].at(b, o) += dout[o];
          for (Index i = 0; i < Index(input.size()); ++i, ++flat) {
            *dweights[layer].at(b, flat) += dout[o] * input[i];
            dinput[i] += dout[o] * *weights[layer].at(o, i);
          }
        }
        dout = dinput;
      }
      for (Index cell = 0; cell < kCells; ++cell) {
        *dbiases[0].at(b, colour) += dout[cell];
        for (Index c = 0; c < C; ++c) {
          *dweights[0].at(b, colour * C + c) += dout[cell] * pooled.at(n, c)[cell];
          dpooled.at(n, c)[cell] += dout[cell] * *weights[0].at(colour, c);
        }
      }
    }
  }
}

}  // namespace unitfast
