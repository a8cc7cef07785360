// Depthwise convolutions of any odd size. Rows are staged as strips: one vector of channels
// for each pixel, contiguous along x, so that a window slides through registers. Several
// kernels share one read of the input.
#pragma once

#include "parallel.h"

namespace unitfast {

constexpr int kWindowOutputs = kVectorRegisters == 32 ? 16 : 10;

template <int N, int Taps, class V>
inline __attribute__((always_inline)) void slide(V (&sums)[N], const V* input, const V* taps) {
  V tap[Taps];
  unroll<Taps>([&](auto t) { tap[t] = taps[t], pin(tap[t]); });
  unroll<N + Taps - 1>([&](auto i) {
    V value = input[i];
    if constexpr (Taps > 1) pin(value);
    unroll<Taps>([&](auto t) {
      constexpr int j = decltype(i)::value - decltype(t)::value;
      if constexpr (j >= 0 && j < N) sums[j] += tap[t] * value;
    });
  });
}

// sums[j] += sum over t of taps[t] * input[j + t]. Three taps at a time halve the loads.
template <int N, class V>
inline __attribute__((always_inline)) void correlate(V (&sums)[N], const V* input, const V* taps, Index count,
                                                     Fetcher& fetch) {
  for (; count >= 3; count -= 3, input += 3, taps += 3) fetch(), slide<N, 3>(sums, input, taps);
  for (; count > 0; --count, ++input, ++taps) slide<N, 1>(sums, input, taps);
}

// One kernel row and the strip it slides over.
template <class T>
struct Window {
  const Vec<T>*input, *taps;
  Index size;
};

template <class T, int N>
inline void convolve_tile(const std::vector<Window<T>>& windows, Index x, Vec<T>* out, Lookahead& ahead) {
  Fetcher fetch = ahead.take(windows.size() * (windows[0].size / 3), 3 * N);
  Vec<T> sums[N];
  unroll<N>([&](auto j) { sums[j] = Vec<T>{}; });
  for (const Window<T>& window : windows) correlate(sums, window.input + x, window.taps, window.size, fetch);
  unroll<N>([&](auto j) { out[x + j] = sums[j]; });
}

// Writes whole tiles: up to kWindowOutputs - 1 pixels past `width`.
template <class T>
__attribute__((noinline, flatten)) void convolve_strip(const std::vector<Window<T>>& windows, Index width,
                                                       Vec<T>* out, Lookahead& ahead) {
  Index x = 0;
  for (; x + kWindowOutputs / 2 < width; x += kWindowOutputs)
    convolve_tile<T, kWindowOutputs>(windows, x, out, ahead);
  if (x < width) convolve_tile<T, kWindowOutputs / 2>(windows, x, out, ahead);
}

// A kernel row's gradient is the same correlation, with the output's gradient as the taps.
template <class T, int N>
__attribute__((noinline, flatten)) void add_tap_gradients(const Vec<T>* input, const Vec<T>* gradient,
                                                          Index width, T* out, Lookahead& ahead) {
  Vec<T> sums[N];
  unroll<N>([&](auto j) { sums[j] = Vec<T>{}; });
  Fetcher fetch = ahead.take(width / 3, 3 * N);
  if constexpr (N <= 4) {  // too few sums to hide the multiply-add's latency, so keep three sets
    Vec<T> second[N], third[N];
    unroll<N>([&](auto j) { second[j] = third[j] = Vec<T>{}; });
    for (; width >= 3; width -= 3, input += 3, gradient += 3) {
      fetch();
      slide<N, 1>(sums, input, gradient);
      slide<N, 1>(second, input + 1, gradient + 1);
      slide<N, 1>(third, input + 2, gradient + 2);
    }
    unroll<N>([&](auto j) { sums[j] += second[j] + third[j]; });
  }
  correlate(sums, input, gradient, width, fetch);
  unroll<N>([&](auto j) { add_to(out + j * kLanes<T>, sums[j]); });
}

template <class T>
void add_row_gradient(const Vec<T>* input, const Vec<T>* gradient, Index width, Index K, T* sums,
                      Lookahead& ahead) {
  constexpr int most = 11;
  const Index part = K <= most ? K : ceil_div(K, ceil_div(K, most));
  for (Index kx = 0; kx < K; kx += part) {
    with_constant<most>(std::min(part, K - kx), [&](auto count) {
      add_tap_gradients<T, decltype(count)::value>(input + kx, gradient, width, sums + kx * kLanes<T>, ahead);
    });
  }
}

// body(padding pixel, the pixel it mirrors).
template <class F>
void for_padding(Index width, Index radius, F&& body) {
  for (Index i = 1; i <= radius; ++i)
    body(-i, reflect(-i, width)), body(width - 1 + i, reflect(width - 1 + i, width));
}

// The gradient of a padded row, with the padding's part added to the pixels that it mirrors.
template <class T>
void convolve_and_fold(const std::vector<Window<T>>& windows, Index width, Index radius, Vec<T>* out,
                       Lookahead& ahead) {
  convolve_strip<T>(windows, width + 2 * radius, out, ahead);
  for_padding(width, radius, [&](Index from, Index to) { out[radius + to] += out[radius + from]; });
}

// The kernels of one call, as [vector of channels, ky, kx], and how their work is divided.
// An "image" of the bands is one group of channel vectors of one sample.
template <class T>
struct Depthwise {
  Index batch, height, width, vectors, group, groups, radius = 0;
  std::vector<View<T, 4>> weights;
  std::vector<Buffer<Vec<T>>> packed;

  Depthwise(Index batch, Index height, Index width, Index group_channels, std::vector<View<T, 4>> kernels)
      : batch(batch),
        height(height),
        width(width),
        vectors(ceil_div(kernels[0].size[0], kLanes<T>)),
        group(std::min(ceil_div(group_channels, kLanes<T>), vectors)),
        groups(ceil_div(vectors, group)),
        weights(std::move(kernels)) {
    for (const auto& weight : weights) {
      const Index size = weight.size[2];
      radius = std::max(radius, size / 2);
      Vec<T>* taps = packed.emplace_back(vectors * size * size, false);
      for (Index c = 0; c < weight.size[0]; c += kLanes<T>)
        for (Index ky = 0; ky < size; ++ky)
          for (Index kx = 0; kx < size; ++kx)
            *taps++ = gather(weight.at(c, 0, ky, kx), weight.stride[0], weight.size[0] - c);
    }
  }

  Index branches() const { return weights.size(); }
  Index size(Index branch) const { return weights[branch].size[2]; }
  const Vec<T>* taps(Index branch, Index vector, Index ky) const {
    return packed[branch] + (vector * size(branch) + ky) * size(branch);
  }
  Bands bands(Index pixels) const { return {batch * groups, height, width, pixels}; }
  // Room for a row with `margin` pixels on either side and a last, partial tile.
  Index pitch(Index margin) const { return width + 2 * margin + std::max<Index>(kWindowOutputs, kLanes<T>); }

  // body(sample, vector, its place in the group) over one group.
  template <class F>
  void for_vectors(Index image, F&& body) const {
    const Index first = image % groups * group;
    for (Index v = first; v < std::min(first + group, vectors); ++v) body(image / groups, v, v - first);
  }
  template <class Read>
  void read_padded(Read& read, Index b, Index v, Index y, Vec<T>* strip) const {
    read(b, v * kLanes<T>, y, strip + radius);
    for_padding(width, radius, [&](Index to, Index from) { strip[radius + to] = strip[radius + from]; });
  }

  // read(sample, channel, y, strip) fills a strip; write(branch, band, sample, channel, y, strip) takes one.
  template <class Read, class Write>
  void forward(int threads, const Bands& bands, Read read, Write write) const {
    const Index strip = pitch(radius);
    parallel(threads, bands, [&](Share share) {
      auto rows = cache_rows<Vec<T>>(2 * radius + 1, group * strip, [&](Index image, Index y, Vec<T>* row) {
        for_vectors(image,
                    [&](Index b, Index v, Index slot) { read_padded(read, b, v, y, row + slot * strip); });
      });
      Buffer<Vec<T>> out(pitch(0));
      std::vector<const Vec<T>*> near(2 * radius + 1);
      std::vector<Window<T>> windows;
      Lookahead& ahead = lookahead();
      for (const Band band : share) {
        for (Index y = band.first_row; y < band.end_row; ++y) {
          for (Index dy = -radius; dy <= radius; ++dy)
            near[radius + dy] = rows(band.image, reflect(y + dy, height));
          for_vectors(band.image, [&](Index b, Index v, Index slot) {
            for (Index branch = 0; branch < branches(); ++branch) {
              const Index K = size(branch), inset = radius - K / 2;
              windows.resize(K);
              for (Index ky = 0; ky < K; ++ky)
                windows[ky] = {near[inset + ky] + slot * strip + inset, taps(branch, v, ky), K};
              convolve_strip<T>(windows, width, out, ahead);
              write(branch, band, b, v * kLanes<T>, y, out);
            }
          });
        }
      }
    });
  }

  // Walks the input rows. read_gradient(branch, sample, channel, y, strip) fills a strip;
  // write(band, sample, channel, y, gradient strip, input strip) takes the input's gradient.
  // Without `dweights` the input is not read. The kernels must have been given with kx reversed.
  template <class Read, class ReadGradient, class Write>
  void backward(int threads, const Bands& bands, Read read, ReadGradient read_gradient, bool need_input,
                Write write, const std::vector<View<T, 2>>& dweights) const {
    const Index margin = 2 * radius, strip = pitch(margin);
    std::vector<Partials<T>> partials;
    for (Index branch = 0; branch < Index(dweights.size()); ++branch)
      partials.emplace_back(bands, group * size(branch) * size(branch) * kLanes<T>);
    parallel(threads, bands, [&](Share share) {
      const auto gradient_rows = [&](Index branch) {
        return cache_rows<Vec<T>>(size(branch), group * strip,
                                  [&, branch](Index image, Index y, Vec<T>* row) {
                                    for_vectors(image, [&](Index b, Index v, Index slot) {
                                      read_gradient(branch, b, v * kLanes<T>, y, row + slot * strip + margin);
                                    });
                                  });
      };
      std::vector<decltype(gradient_rows(0))> gradients;
      for (Index branch = 0; branch < branches(); ++branch) gradients.push_back(gradient_rows(branch));
      struct Use {
        Index branch, ky;
        const Vec<T>* gradient;
      };
      std::vector<Use> uses;
      std::vector<Window<T>> windows;
      Lookahead& ahead = lookahead();
      Buffer<Vec<T>> input(pitch(radius)), dinput(pitch(radius));
      for (const Band band : share) {
        for (auto& sums : partials) sums.start(band);
        for (Index y = band.first_row; y < band.end_row; ++y) {
          uses.clear();  // the output rows, and their kernel rows, that read row y
          for (Index branch = 0; branch < branches(); ++branch) {
            const Index r = size(branch) / 2;
            for (Index out_y = std::max<Index>(y - r, 0); out_y <= std::min(y + r, height - 1); ++out_y)
              for (Index ky = 0; ky <= 2 * r; ++ky)
                if (reflect(out_y + ky - r, height) == y)
                  uses.emplace_back() = {branch, ky, gradients[branch](band.image, out_y) + margin};
          }
          for_vectors(band.image, [&](Index b, Index v, Index slot) {
            if (!partials.empty()) read_padded(read, b, v, y, input);
            windows.clear();
            for (const Use& use : uses) {
              const Index K = size(use.branch);
              const Vec<T>* gradient = use.gradient + slot * strip;
              // push_back would copy it through the stack, and stall.
              windows.emplace_back() = {gradient - radius - K / 2, taps(use.branch, v, use.ky), K};
              if (partials.empty()) continue;
              add_row_gradient(input + radius - K / 2, gradient, width, K,
                               partials[use.branch][band.index] + (slot * K + use.ky) * K * kLanes<T>, ahead);
            }
            if (!need_input) return;
            convolve_and_fold<T>(windows, width, radius, dinput, ahead);
            write(band, b, v * kLanes<T>, y, dinput + radius, input + radius);
          });
        }
      }
    });
    parallel_range(threads, batch * groups * partials.size(), [&](Index task, Index end) {
      for (; task < end; ++task) {
        const Index branch = task % partials.size();
        write_gradient(partials[branch], task / partials.size(), size(branch), dweights[branch]);
      }
    });
  }

 private:
  void write_gradient(const Partials<T>& partials, Index image, Index K, const View<T, 2>& dweight) const {
    const auto totals = partials.totals(image);
    for_vectors(image, [&](Index b, Index v, Index slot) {
      for (Index lane = 0, c = v * kLanes<T>; lane < kLanes<T> && c < weights[0].size[0]; ++lane, ++c)
        for (Index tap = 0; tap < K * K; ++tap)
          *dweight.at(b, c * K * K + tap) = totals[(slot * K * K + tap) * kLanes<T> + lane];
    });
  }
};

}  // namespace unitfast
