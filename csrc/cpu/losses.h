// The four pixel losses of each image, unweighted, from one sweep over its rows.
#pragma once

#include "background.h"

namespace unitfast {

enum Loss { kTransmission, kSaturation, kVariation, kColourCast };
// What a band adds up. kColour is followed by the other two channels.
enum LossSum { kGapSquares, kExcess, kVerticalSquares, kHorizontalSquares, kColour, kLossSums = kColour + 3 };

// One channel's row of everything the losses read. At a border the neighbour is the row
// itself. `enhanced2`, and `t` with `t2`, may be null.
template <class T>
struct LossRows {
  const T *above, *enhanced, *below, *enhanced2, *t, *t2;
};

// One over the number of terms in each mean. A difference with no terms counts 0.
struct LossScales {
  double values, vertical, horizontal;

  LossScales(Index height, Index width)
      : values(1.0 / (3 * height * width)),
        vertical(height > 1 ? 1.0 / (3 * (height - 1) * width) : 0),
        horizontal(width > 1 ? 1.0 / (3 * height * (width - 1)) : 0) {}
};

template <class T>
inline Vec<T> excess(Vec<T> value) {
  return at_least(value - 1, Vec<T>{}) + at_least(-value, Vec<T>{});
}

template <class T>
__attribute__((flatten)) void add_losses(const LossRows<T> rows, Index width, Index c, T alpha, T* sums) {
  Vec<T> gaps{}, outside{}, vertical{}, horizontal{}, colour{};
  sweep<T>(width, [&](auto at) {
    const Vec<T> value = at.load(rows.enhanced);
    const Vec<T> down = at.inside(value - at.load(rows.above)), across = at.load(rows.enhanced, 1) - value;
    vertical += down * down;
    horizontal += across * across;
    colour += at.inside(value);
    outside +=
        at.inside(rows.enhanced2 ? excess<T>(value) + excess<T>(at.load(rows.enhanced2)) : excess<T>(value));
    if (!rows.t) return;
    const Vec<T> gap = at.inside(alpha * at.load(rows.t) - at.load(rows.t2));
    gaps += gap * gap;
  });
  sums[kGapSquares] += sum_lanes(gaps);
  sums[kExcess] += sum_lanes(outside);
  sums[kVerticalSquares] += sum_lanes(vertical);
  sums[kHorizontalSquares] += sum_lanes(horizontal);
  sums[kColour + c] += sum_lanes(colour);
}

template <class T>
void write_losses(const Partials<T>& partials, LossScales scales, const View<T, 2>& losses,
                  const View<T, 2>& colour) {
  for (Index n = 0; n < losses.size[0]; ++n) {
    const auto sums = partials.totals(n);
    double cast = 0;
    for (Index c = 0; c < 3; ++c) {
      const double gap = 3 * scales.values * (sums[kColour + c] - sums[kColour + (c + 1) % 3]);
      cast += gap * gap / 3;
      *colour.at(n, c) = 3 * scales.values * sums[kColour + c];
    }
    *losses.at(n, kTransmission) = scales.values * sums[kGapSquares];
    *losses.at(n, kSaturation) = scales.values * sums[kExcess];
    *losses.at(n, kVariation) =
        scales.vertical * sums[kVerticalSquares] + scales.horizontal * sums[kHorizontalSquares];
    *losses.at(n, kColourCast) = cast;
  }
}

// The gradient of one image's weighted losses at the pixels of one channel.
template <class T>
struct LossGradient {
  T gap, outside, vertical, horizontal, cast, alpha;

  LossGradient(const View<T, 2>& dlosses, const View<T, 2>& colour, Index n, Index c, LossScales scales,
               T alpha)
      : gap(2 * scales.values * *dlosses.at(n, kTransmission)),
        outside(scales.values * *dlosses.at(n, kSaturation)),
        vertical(2 * scales.vertical * *dlosses.at(n, kVariation)),
        horizontal(2 * scales.horizontal * *dlosses.at(n, kVariation)),
        cast(2 * scales.values * *dlosses.at(n, kColourCast) *
             (2.0 * *colour.at(n, c) - *colour.at(n, (c + 1) % 3) - *colour.at(n, (c + 2) % 3))),
        alpha(alpha) {}

  Vec<T> of_excess(Vec<T> value) const {
    return (value <= 1 ? Vec<T>{} : splat(outside)) - (value >= 0 ? Vec<T>{} : splat(outside));
  }
  template <class At>
  Vec<T> of_enhanced(const LossRows<T>& rows, At at) const {
    const Vec<T> value = at.load(rows.enhanced);
    const Vec<T> down = (value - at.load(rows.above)) + (value - at.load(rows.below));
    const Vec<T> across = (value - at.load(rows.enhanced, -1)) + (value - at.load(rows.enhanced, 1));
    return vertical * down + (horizontal * across + (of_excess(value) + cast));
  }
  // The gradients of t and of t2.
  template <class At>
  std::array<Vec<T>, 2> of_transmissions(const LossRows<T>& rows, At at) const {
    const Vec<T> dgap = gap * (alpha * at.load(rows.t) - at.load(rows.t2));
    return {alpha * dgap, -dgap};
  }
};

// Reads LossRows from tensors.
template <class T>
class LossReader {
 public:
  using Maybe = std::optional<Planes<T>>;
  LossReader(const Planes<T>& enhanced, const Maybe& enhanced2, const Maybe& t, const Maybe& t2)
      : enhanced_(enhanced), others_{enhanced2, t, t2}, scratch_(6 * enhanced.width(), false) {}

  LossRows<T> operator()(Index n, Index c, Index y) const {
    const Index width = enhanced_.width();
    const auto near = [&](Index dy) {
      return enhanced_.row(n, c, std::clamp<Index>(y + dy, 0, enhanced_.height() - 1),
                           scratch_ + (dy + 1) * width);
    };
    const auto other = [&](Index i) {
      return others_[i] ? others_[i]->row(n, c, y, scratch_ + (3 + i) * width) : nullptr;
    };
    return {near(-1), near(0), near(1), other(0), other(1), other(2)};
  }

 private:
  Planes<T> enhanced_;
  Maybe others_[3];
  Buffer<T> scratch_;
};

template <class T>
void losses(int threads, Planes<T> enhanced, std::optional<Planes<T>> enhanced2, std::optional<Planes<T>> t,
            std::optional<Planes<T>> t2, T alpha, View<T, 2> out, View<T, 2> colour) {
  const Bands bands(enhanced.batch(), enhanced.height(), enhanced.width(), kImageBandPixels);
  Partials<T> partials(bands, kLossSums);
  parallel(threads, bands, [&](Share share) {
    const LossReader<T> rows(enhanced, enhanced2, t, t2);
    for (const Band band : share) {
      T* sums = partials.start(band);
      for (Index c = 0; c < 3; ++c)
        for (Index y = band.first_row; y < band.end_row; ++y)
          add_losses(rows(band.image, c, y), enhanced.width(), c, alpha, sums);
    }
  });
  write_losses(partials, {enhanced.height(), enhanced.width()}, out, colour);
}

template <class T>
__attribute__((flatten)) void write_loss_gradients(const LossGradient<T> gradient, const LossRows<T> rows,
                                                   Index width, T* denhanced, T* denhanced2, T* dt, T* dt2,
                                                   bool streaming) {
  sweep<T>(width, [&](auto at) {
    at.store_final(denhanced, gradient.of_enhanced(rows, at), streaming);
    if (rows.enhanced2) at.store_final(denhanced2, gradient.of_excess(at.load(rows.enhanced2)), streaming);
    if (!rows.t) return;
    const auto both = gradient.of_transmissions(rows, at);
    at.store_final(dt, both[0], streaming);
    at.store_final(dt2, both[1], streaming);
  });
}

template <class T>
void losses_backward(int threads, View<T, 2> dlosses, Planes<T> enhanced, std::optional<Planes<T>> enhanced2,
                     std::optional<Planes<T>> t, std::optional<Planes<T>> t2, T alpha, View<T, 2> colour,
                     View<T, 4> denhanced, Optional<T, 4> denhanced2, Optional<T, 4> dt, Optional<T, 4> dt2) {
  const LossScales scales(enhanced.height(), enhanced.width());
  bool streaming = worth_streaming(denhanced);
  for (const auto& other : {denhanced2, dt, dt2}) streaming &= !other || worth_streaming(*other);
  parallel(threads, Bands(enhanced.batch(), enhanced.height(), enhanced.width(), kImageBandPixels),
           [&](Share share) {
             const LossReader<T> rows(enhanced, enhanced2, t, t2);
             for (const Band band : share) {
               const Index n = band.image;
               for (Index c = 0; c < 3; ++c) {
                 const LossGradient<T> gradient(dlosses, colour, n, c, scales, alpha);
                 for (Index y = band.first_row; y < band.end_row; ++y) {
                   const auto out = [&](const Optional<T, 4>& planes) {
                     return planes ? planes->at(n, c, y) : nullptr;
                   };
                   write_loss_gradients(gradient, rows(n, c, y), enhanced.width(), denhanced.at(n, c, y),
                                        out(denhanced2), out(dt), out(dt2), streaming);
                 }
               }
             }
             finish_streaming();
           });
}

}  // namespace unitfast
