// GroupNorm without a pass of its own. A stage writes its raw output and the moments of it;
// the next stage normalises as it loads. Backward mirrors this: a stage writes the gradient
// of the normalised values and two sums, and the next applies the correction as it loads.
// kernels/stages.py documents the tensors.
#pragma once

#include <cmath>
#include <limits>

#include "parallel.h"

namespace unitfast {

constexpr Index kGroups = 8;
constexpr double kEpsilon = 1e-5;
enum Statistic { kScale, kShift, kCentre, kInverseStd, kMean };
enum Correction { kOfUpstream, kOfRaw, kConstant };

// body(channel, first, count) for each vector of channels over short runs of pixels: per-channel
// constants and sums stay in registers, while memory is still read nearly in order. Whole runs
// get their own copy of the body, with a constant length that unrolls.
template <class T, Index Run = 8, class F>
inline __attribute__((always_inline)) void for_columns(Index pixels, Index channels, F&& body) {
  Index first = 0;
  for (; first + Run <= pixels; first += Run)
    for (Index c = 0; c < channels; c += kLanes<T>) body(c, first, std::integral_constant<Index, Run>{});
  for (Index c = 0; c < channels && first < pixels; c += kLanes<T>) body(c, first, pixels - first);
}

template <class T>
struct Activation {
  View<T, 4> raw;
  View<T, 3> stats;
  View<T, 1> gamma, beta;
  bool relu;

  Index batch() const { return stats.size[0]; }
  Index height() const { return raw.size[1]; }
  Index width() const { return raw.size[2]; }
  Index channels() const { return raw.size[3]; }
  Index area() const { return height() * width(); }
  // Views that share one raw image.
  Index views() const { return batch() / raw.size[0]; }
  T* pixel(Index b, Index index) const { return raw.at(b / views()) + index * channels(); }
  T* stream(Index b, Index first, Index count) const {
    return lookahead().stream(pixel(b, first), count * channels());
  }
  T floor() const { return relu ? 0 : -std::numeric_limits<T>::infinity(); }

  // reader(x): channels c.. of pixel `first + x`, normalised but not yet rectified. `offset` values
  // further on lies another row.
  struct Reader {
    const T* raw;
    Index step;
    Vec<T> scale, shift;
    Vec<T> operator()(Index x, Index offset = 0) const {
      return load(raw + offset + x * step) * scale + shift;
    }
  };
  Reader normalised(const T* first, Index b, Index c) const {
    return {first + c, channels(), load(stats.at(b, kScale) + c), load(stats.at(b, kShift) + c)};
  }
  auto activated(const T* first, Index b, Index c) const {
    return [read = normalised(first, b, c), floor = splat(floor())](Index x, Index offset = 0) {
      return at_least(read(x, offset), floor);
    };
  }

  __attribute__((flatten)) void read(Index b, Index first, Index count, T* to) const {
    const Index C = channels();
    const T* from = stream(b, first, count);
    for_columns<T>(count, C, [&](Index c, Index start, auto run) {
      const auto value = activated(from + start * C, b, c);
      for (Index x = 0; x < run; ++x) store(to + (start + x) * C + c, value(x));
    });
  }

  // Writes the statistics of `gain * raw + offset`, given each channel's [sum, sum of squares].
  void normalise(Index b, const double* moments, double gain = 1, const double* offset = nullptr) const {
    const Index C = channels(), group = C / kGroups;
    for (Index first = 0; first < C; first += group) {
      double mean = 0, square = 0;
      for (Index c = first; c < first + group; ++c) {
        const double k = offset ? offset[c] : 0, average = gain * moments[c] / area();
        mean += (average + k) / group;
        square += (gain * gain * moments[C + c] / area() + 2 * average * k + k * k) / group;
      }
      const double inverse_std = gain / std::sqrt(at_least(square - mean * mean, 0.0) + kEpsilon);
      for (Index c = first; c < first + group; ++c) {
        const double centre = (mean - (offset ? offset[c] : 0)) / gain, scale = *gamma.at(c) * inverse_std;
        *stats.at(b, kScale, c) = scale;
        *stats.at(b, kShift, c) = *beta.at(c) - centre * scale;
        *stats.at(b, kCentre, c) = centre;
        *stats.at(b, kInverseStd, c) = inverse_std;
        *stats.at(b, kMean, c) = moments[c] / area();
      }
    }
  }
  void normalise(const Partials<T>& moments) const {
    for (Index b = 0; b < batch(); ++b) normalise(b, moments.totals(b).data());
  }

  // Stores value(x) to channels c.. of `to` for `count` pixels from `first`, and adds up its moments.
  template <class F>
  __attribute__((always_inline)) void write(T* to, Index c, Index first, Index count, T* moments,
                                            F&& value) const {
    const Index C = channels();
    Vec<T> sum{}, squares{};
    for (Index i = 0, x = first; i < count; ++i, ++x) {
      const Vec<T> z = value(x);
      store(to + x * C + c, z);
      sum += z;
      squares += z * z;
    }
    add_to(moments + c, sum);
    add_to(moments + C + c, squares);
  }
};

template <class T>
struct Gradient {
  Activation<T> of;
  View<T, 4> upstream;
  View<T, 3> correction;
  View<T, 2> dgamma, dbeta;

  // Where a run of pixels starts, in the raw activation and in its gradient.
  struct Run {
    Index b;
    const T* raw;
    T* upstream;
  };
  Run run(Index b, Index first) const {
    return {b, of.pixel(b, first), upstream.at(b) + first * of.channels()};
  }

  Run stream(Index b, Index first, Index count, bool with_raw = true, Index steps = 2) const {
    const Run at = run(b, first);
    if (with_raw) lookahead().stream(at.raw, count * of.channels(), steps);
    lookahead().stream(at.upstream, count * of.channels(), steps);
    return at;
  }

  // reader(x): the gradient of the raw activation, for channels c.. of the run's pixel x.
  auto corrected(const Run& run, Index c) const {
    const auto factor = [&](Correction which) { return load(correction.at(run.b, which) + c); };
    return [g = run.upstream + c, z = run.raw + c, step = of.channels(), p = factor(kOfUpstream),
            q = factor(kOfRaw),
            r = factor(kConstant)](Index x) { return p * load(g + x * step) + (q * load(z + x * step) + r); };
  }

  __attribute__((flatten)) void read(Index b, Index first, Index count, T* to, bool add = false) const {
    const Index C = of.channels();
    const Run from = stream(b, first, count, !add);
    for_columns<T>(count, C, [&](Index c, Index start, auto run) {
      const auto dz = corrected(from, c);
      for (Index i = 0, x = start; i < run; ++i, ++x)
        store(to + x * C + c, add ? dz(x) + load(to + x * C + c) : dz(x));
    });
  }

  // Stores value(x) as the upstream gradient of channels c.., and adds up [sum, sum * (z - centre)].
  template <class F>
  __attribute__((always_inline)) void write(const Run& to, Index c, Index first, Index count, T* sums,
                                            F&& value) const {
    const Index C = of.channels();
    const Vec<T> centre = load(of.stats.at(to.b, kCentre) + c);
    Vec<T> sum{}, moment{};
    for (Index i = 0, x = first; i < count; ++i, ++x) {
      const Vec<T> g = value(x);
      store(to.upstream + x * C + c, g);
      sum += g;
      moment += g * (load(to.raw + x * C + c) - centre);
    }
    add_to(sums + c, sum);
    add_to(sums + C + c, moment);
  }

  // The same for a run of gradients of the activated values, which pass back through the ReLU.
  __attribute__((flatten)) void write(Index b, Index first, Index count, const T* gradient,
                                      const T* activated, T* sums) const {
    const Index C = of.channels();
    const Run to = stream(b, first, count, false);
    const T floor = of.floor();
    for_columns<T>(count, C, [&](Index c, Index start, auto run) {
      write(to, c, start, run, sums, [&](Index x) {
        const Vec<T> g = load(gradient + x * C + c);
        return load(activated + x * C + c) <= floor ? Vec<T>{} : g;
      });
    });
  }

  void correct(Index b, const double* sums) const {
    const Index C = of.channels(), group = C / kGroups;
    for (Index first = 0; first < C; first += group) {
      const double inverse_std = *of.stats.at(b, kInverseStd, first), count = double(group) * of.area();
      double mean = 0, projection = 0;
      for (Index c = first; c < first + group; ++c) {
        mean += *of.gamma.at(c) * sums[c] / count;
        projection += *of.gamma.at(c) * sums[C + c] * inverse_std / count;
      }
      const double of_raw = -inverse_std * inverse_std * projection;
      for (Index c = first; c < first + group; ++c) {
        *correction.at(b, kOfUpstream, c) = *of.stats.at(b, kScale, c);
        *correction.at(b, kOfRaw, c) = of_raw;
        *correction.at(b, kConstant, c) = -inverse_std * mean - of_raw * *of.stats.at(b, kCentre, c);
        *dgamma.at(b, c) = sums[C + c] * inverse_std;
        *dbeta.at(b, c) = sums[c];
      }
    }
  }
  void correct(const Partials<T>& sums) const {
    for (Index b = 0; b < of.batch(); ++b) correct(b, sums.totals(b).data());
  }
};

// Combines the bands' partial weight gradients; place(o, i, ky, kx) says where each lies in them.
template <class T, class F>
void write_weight_gradient(int threads, const Partials<T>& partials, const View<T, 4>& weight,
                           const View<T, 2>& dweight, F&& place, double scale = 1) {
  constexpr Index block = 512;
  const Index blocks = ceil_div(partials.size(), block);
  std::vector<int> flat_at(blocks * block, -1);
  for_each_weight(weight, [&](Index flat, auto... index) { flat_at[place(index...)] = flat; });
  parallel_range(threads, dweight.size[0] * blocks, [&](Index task, Index end) {
    for (; task < end; ++task) {
      const Index b = task / blocks, first = task % blocks * block;
      double totals[block] = {};
      partials.add_up(b, first, std::min(first + block, partials.size()), totals);
      for (Index i = 0; i < block; ++i)
        if (const Index flat = flat_at[first + i]; flat >= 0) *dweight.at(b, flat) = scale * totals[i];
    }
  });
}

}  // namespace unitfast
