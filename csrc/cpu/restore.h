// The full-size sweeps of a module that estimates t on a smaller image: upsample t, then invert.
#pragma once

#include "inversion.h"
#include "present.h"

namespace unitfast {

// Where a full-size row lies between two rows of t. See resample.h for cells.
template <class T>
struct Between {
  Index above, below;
  T share;  // of `below`

  Between(Index y, Index factor, Index small_height) {
    const Index cell = (y + factor / 2) / factor;
    above = std::max<Index>(cell - 1, 0), below = std::min(cell, small_height - 1);
    share = cell == 0 ? 1 : cell == small_height ? 0 : T(cell_share(y + factor / 2, factor));
  }
};

// rows(image, y) gives t(c, place) along a full-size row. If `Unzipped`, each two vectors hold their even
// pixels and then their odd ones, and two neighbouring rows may be in use together.
template <bool Unzipped = false, class T>
auto upsampled_rows(const View<T, 4>& t, Index factor) {
  const Index count = t.size[3], pitch = round_up(resampled_pitch(count * factor), 2 * kLanes<T>);
  auto widened = cache_rows<T>(2 + Unzipped, 3 * pitch,
                               [=, scratch = Buffer<T>(resampled_pitch(count))](Index n, Index y, T* row) {
                                 for (Index c = 0; c < 3; ++c)
                                   widen<T>(t.at(n, c, y), count, factor, scratch, row + c * pitch);
                                 for (Index x = 0; Unzipped && x < 3 * pitch; x += 2 * kLanes<T>) {
                                   const Vec<T> low = load(row + x), high = load(row + x + kLanes<T>);
                                   store(row + x, shuffle<T, Unzip<0>>(low, high));
                                   store(row + x + kLanes<T>, shuffle<T, Unzip<1>>(low, high));
                                 }
                               });
  return [=, widened = std::move(widened)](Index n, Index y) mutable {
    const Between<T> between(y, factor, t.size[2]);
    const T *above = widened(n, between.above), *below = widened(n, between.below);
    return [=, share = between.share](Index c, auto at) {
      const Vec<T> upper = load(above + c * pitch + at.x);
      return upper + share * (load(below + c * pitch + at.x) - upper);
    };
  };
}

template <class T>
void restore(int threads, Scene<T> scene, View<T, 4> t, Index factor, Planes<T> enhanced,
             std::optional<Planes<T>> transmission) {
  const Bands bands(scene.image.batch(), scene.image.height(), scene.image.width(), kImageBandPixels);
  parallel(threads_for(scene.image, threads), bands, [&](Share share) {
    const ColourRows<T> image_rows(scene.image);
    const auto writer = [](const Planes<T>& to) {
      return RowWriter<T>(to, !to.bytes && worth_streaming(to.values));
    };
    const RowWriter<T> write = writer(enhanced), write_t = writer(transmission.value_or(enhanced));
    auto t_rows = upsampled_rows(t, factor);
    for (const Band band : share) {
      const Index n = band.image;
      const std::array<T, 3> light{*scene.light.at(n, 0), *scene.light.at(n, 1), *scene.light.at(n, 2)};
      for (Index y = band.first_row; y < band.end_row; ++y) {
        const auto image = image_rows(n, y);
        const auto t_at = t_rows(n, y);
        present(scene, n, y, image, write,
                [=](Index c, auto at) { return invert(at.load(image[c]), t_at(c, at), light[c]); });
        if (transmission)
          write_t(n, y, [=](auto at) { return std::array{t_at(0, at), t_at(1, at), t_at(2, at)}; });
      }
    }
    finish_streaming();
  });
}

// Adds one channel of a row's gradient of t to the rows above and below it, and returns A's.
template <class T, class Transmission>
__attribute__((flatten)) T restore_row_backward(const T* denhanced, const T* dtransmission, const T* image,
                                                const Word* bars, const Transmission t_at, Index c, T light,
                                                T share, Index width, T* above, T* below, T* dimage) {
  Vec<T> dlight{};
  sweep<T>(width, [&](auto at) {
    const Vec<T> given = at.load(image), t = t_at(c, at), g = denhanced ? at.load(denhanced) : Vec<T>{};
    const auto shown = present_backward<T>(g, invert(given, t, light), bars, at.x);
    const auto d = invert_backward<T>(shown.enhanced, given, t, light);
    const Vec<T> dt = at.inside(dtransmission ? d.t + at.load(dtransmission) : d.t);
    add_to(above + at.x, (1 - share) * dt);
    add_to(below + at.x, share * dt);
    dlight += at.inside(d.light);
    if (dimage) at.store(dimage, d.image + shown.image);
  });
  return sum_lanes(dlight);
}

template <class T>
void restore_backward(int threads, Cotangents<T> cotangents, Scene<T> scene, View<T, 4> t, Index factor,
                      View<T, 4> dt, Optional<T, 4> dimage, View<T, 2> dlight) {
  const Index images = scene.image.batch(), height = scene.image.height(), width = scene.image.width();
  const Index small_height = t.size[2], pitch = resampled_pitch(width + kMostDownscale);
  const Bands bands(images, small_height, width * factor, kImageBandPixels);
  const Buffer<T> cell_sums(images * (small_height + 1) * 3, false);
  parallel(threads_for(scene.image, threads), bands, [&](Share share) {
    const ColourRows<T> image_rows(scene.image);
    const Narrower<T> narrow(width, factor);
    const Buffer<T> incoming(2 * width, false), sums(6 * pitch + 16);
    T *above = sums + 16, *below = above + 3 * pitch;
    auto t_rows = upsampled_rows(t, factor);
    // Two threads compute the cell between their rows. Only the upper one writes what else comes of it.
    const auto add_cell = [&](Index n, Index cell, bool own) {
      std::swap(above, below);
      std::fill_n(below, 3 * pitch, T{});
      T light_sums[3] = {};
      const Index first = cell * factor - factor / 2;
      for (Index y = std::max<Index>(first, 0); y < std::min(first + factor, height); ++y) {
        const auto t_at = t_rows(n, y);
        for (Index c = 0; c < 3; ++c) {
          const auto row = [&](const std::optional<Planes<T>>& planes, Index slot) {
            return planes ? planes->row(n, c, y, incoming + slot * width) : nullptr;
          };
          light_sums[c] += restore_row_backward<T>(
              row(cotangents.enhanced, 0), row(cotangents.transmission, 1), image_rows(n, c, y),
              bar_row(scene.bars, n, y), t_at, c, *scene.light.at(n, c),
              Between<T>(y, factor, small_height).share, width, above + c * pitch, below + c * pitch,
              own && dimage ? dimage->at(n, c, y) : nullptr);
        }
      }
      if (own) std::copy_n(light_sums, 3, cell_sums + (n * (small_height + 1) + cell) * 3);
    };
    bool begun = false;
    for (const Band band : share) {
      const Index n = band.image;
      if (!std::exchange(begun, true) || band.first_row == 0)
        add_cell(n, band.first_row, band.first_row == 0);
      for (Index i = band.first_row; i < band.end_row; ++i) {
        add_cell(n, i + 1, true);
        for (Index c = 0; c < 3; ++c) narrow(above + c * pitch, dt.at(n, c, i));
      }
    }
  });
  for (Index n = 0; n < images; ++n) {
    for (Index c = 0; c < 3; ++c) {
      double total = 0;
      for (Index cell = 0; cell <= small_height; ++cell)
        total += cell_sums[(n * (small_height + 1) + cell) * 3 + c];
      *dlight.at(n, c) += total;
    }
  }
}

}  // namespace unitfast
