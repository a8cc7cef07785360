// The backward pass of triples.h. The padded input's gradient is the same convolution, of the
// outputs' gradients with the kernels turned round. A kernel's gradient correlates those same
// transformed rows with the transposed output transform of the input.
#pragma once

#include "triples.h"

namespace unitfast {

inline constexpr auto transform_output_transposed = [](auto row) {
  const auto x0 = row(0), x1 = row(1), x2 = row(2), outer = x0 + x2;
  return std::array{x0, outer + x1, outer - x1, 4 * x2 + (2 * x1 + x0), x2};
};

// The points of five rows of a gradient from y on. Rows outside are zero.
template <class T>
void read_gradient_points(const Gradient<T>& dz, Index b, Index y, Index pitch, Vec<T>* strips) {
  const Index width = dz.of.width(), C = dz.of.channels();
  const auto inside = [=, height = dz.of.height()](Index i) { return y + i >= 0 && y + i < height; };
  for (Index i = kPoints - kTriple; i < kPoints; ++i)
    if (inside(i)) dz.stream(b, (y + i) * width, width, true, kTriple);
  const auto write = [&](auto inside) {
    write_points<T>(width, C, pitch, strips, transform_input, [=, &dz](Index c) {
      return [=, read = dz.corrected(dz.run(b, 0), c)](Index i, Index x) {
        return inside(i) ? read((y + i) * width + x) : Vec<T>{};
      };
    });
  };
  inside(0) && inside(kPoints - 1) ? write([](Index) { return true; }) : write(inside);
}

// Row i of the three that the strips `points` make, into channels c.. of a run.
template <class T>
__attribute__((noinline, flatten)) void write_gradient_row(const Gradient<T>& dx,
                                                           const typename Gradient<T>::Run to, Index c,
                                                           Index i, const Vec<T>* points, Index pitch,
                                                           T* sums) {
  const auto input = dx.of.activated(to.raw, to.b, c);
  const T floor = dx.of.floor();
  with_constant<kTriple>(i + 1, [&](auto row) {
    dx.write(to, c, 0, dx.of.width(), sums, [=](Index x) {
      const Vec<T>* m = points + x;
      const Vec<T> g = transform_output(m[0], m[pitch], m[2 * pitch], m[3 * pitch], m[4 * pitch])[row - 1];
      return input(x) <= floor ? Vec<T>{} : g;
    });
  });
}

// From a sample's sums for each tap of a turned TripleKernel, whose kx is not turned, to the weight's
// gradient.
template <class T>
void write_kernel_gradient(const Segments& kernel, const double* sums, Index C, T* dweight) {
  constexpr int L = kLanes<T>;
  const Index K = kernel.size;
  for (Index segment = 0; segment < kernel.count; ++segment) {
    for (Index i = 0; i < kTriple; ++i) {
      const Index ky = K - 1 - kernel.row(segment, i);
      const auto shares = transform_kernel<double>(i == 0, i == 1, i == 2);
      for (Index c = 0; c < C && ky >= 0 && ky < K; ++c) {
        for (Index kx = 0; kx < K; ++kx) {
          double total = 0;
          for (Index p = 0; p < kPoints; ++p)
            total += shares[p] * sums[(kernel.at(c / L, p, segment) + kx) * L + c % L];
          dweight[(c * K + ky) * K + kx] = total;
        }
      }
    }
  }
}

template <class T>
void depthwise_backward_in_triples(int threads, const std::vector<Gradient<T>>& dzs,
                                   const std::vector<View<T, 4>>& weights,
                                   const std::vector<View<T, 2>>& dweights, const Gradient<T>& dx) {
  constexpr int L = kLanes<T>;
  const Activation<T>& x = dx.of;
  const Index C = x.channels(), width = x.width(), height = x.height(), branches = weights.size();
  const Index radius = weights[0].size[2] / 2, pitch = strip_pitch(width + 4 * radius),
              group = C / L * kPoints * pitch;
  const Bands bands(x.batch(), ceil_div(height + 2 * radius, kTriple), kTriple * width, kWeightBandPixels);
  Partials<T> partials(bands, 2 * C);
  std::vector<Partials<T>> tap_partials;
  for (const auto& weight : weights) tap_partials.emplace_back(bands, Segments(weight.size[2]).at(C / L) * L);
  // The padding rows' gradients wait here until the rows that they mirror are written.
  const Buffer<T> padding(x.batch() * 2 * radius * width * C, false);
  const auto padding_row = [&](Index b, Index y) {
    return padding + (2 * radius * b + (y < 0 ? y + radius : y - height + radius)) * width * C;
  };
  parallel(threads, bands, [&](Share share) {
    const auto gradient_groups = [&](Index branch, Segments kernel) {
      return cache_rows<Vec<T>>(kernel.count, group, [=, &dzs](Index b, Index key, Vec<T>* strips) {
        read_gradient_points(dzs[branch], b, kTriple * (key - kernel.reach) - radius - 1, pitch,
                             strips + 2 * radius);
      });
    };
    std::vector<TripleKernel<T>> kernels;
    std::vector<decltype(gradient_groups(0, Segments(1)))> gradients;
    for (Index branch = 0; branch < branches; ++branch)
      gradients.push_back(
          gradient_groups(branch, kernels.emplace_back(weights[branch].reversed(2).reversed(3))));
    struct Use {
      Index branch, segment;
      const Vec<T>* gradient;
    };
    std::vector<Use> uses;
    std::vector<Window<T>> windows;
    Lookahead& ahead = lookahead();
    const Buffer<Vec<T>> inputs(group, false), points(kPoints * pitch, false);
    for (const Band band : share) {
      const Index b = band.image;
      T* sums = partials.start(band);
      for (auto& taps : tap_partials) taps.start(band);
      for (Index triple = band.first_row; triple < band.end_row; ++triple) {
        const Index first = kTriple * triple - radius, end = std::min(first + kTriple, height + radius);
        uses.clear();
        for (Index branch = 0; branch < branches; ++branch)
          for (Index segment = 0; segment < kernels[branch].count; ++segment)
            uses.emplace_back() = {branch, segment, gradients[branch](b, triple + segment) + 2 * radius};
        read_points<kTriple>(x, b, first, radius, pitch, &inputs[0], transform_output_transposed);
        for (Index v = 0; v < C / L; ++v) {
          for (Index p = 0, strip = v * kPoints * pitch; p < kPoints; ++p, strip += pitch) {
            windows.clear();
            for (const Use& use : uses) {
              const TripleKernel<T>& kernel = kernels[use.branch];
              const Index K = kernel.size, taps = kernel.at(v, p, use.segment);
              windows.emplace_back() = {use.gradient + strip - radius - K / 2, kernel.taps + taps, K};
              add_row_gradient(inputs + strip + radius - K / 2, use.gradient + strip, width, K,
                               tap_partials[use.branch][band.index] + taps * L, ahead);
            }
            convolve_and_fold<T>(windows, width, radius, points + p * pitch, ahead);
          }
          for (Index y = first; y < end; ++y) {
            auto to = dx.run(b, reflect(y, height) * width);
            if (y < 0 || y >= height) to.upstream = padding_row(b, y);
            if (v == 0) ahead.stream(to.upstream, width * C, kTriple);
            write_gradient_row(dx, to, v * L, y - first, points + radius, pitch, sums);
          }
        }
      }
    }
  });
  parallel_range(threads, x.batch() * (branches + 1), [&](Index task, Index end) {
    for (; task < end; ++task) {
      const Index b = task / (branches + 1), branch = task % (branches + 1);
      if (branch < branches) {
        write_kernel_gradient(Segments(weights[branch].size[2]), tap_partials[branch].totals(b).data(), C,
                              dweights[branch].at(b));
        continue;
      }
      for_padding(height, radius, [&](Index from, Index to) {
        T *row = dx.run(b, to * width).upstream, *more = padding_row(b, from);
        for (Index i = 0; i < width * C; i += L) add_to(row + i, load(more + i));
      });
    }
  });
  dx.correct(partials);
}

}  // namespace unitfast
