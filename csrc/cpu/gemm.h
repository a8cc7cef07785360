// The matrix product behind every dense convolution and its gradients. The left operand is
// broadcast an element at a time, so it can have any strides: a convolution's windows and
// a transpose are both read in place.
#pragma once

#include "tensor.h"

namespace unitfast {

// The tile of accumulators that stays in registers.
constexpr int kTileVectors = kVectorRegisters == 32 && kVectorBytes == 16 ? 4 : 2;
constexpr int kTileRows = kVectorBytes == 64 ? 9 : 6;
template <class T>
constexpr Index kPanel = kTileVectors * kLanes<T>;

template <class T>
struct Left {
  const T* data;
  Index row_step, depth_step;
};

template <class T>
struct Right {
  const T* data;
  Index depth_step, panel_step = kPanel<T>;
};

template <class T>
struct Target {
  T* data;
  Index row_step;
  T accumulate = 0;      // 0 assigns the product, 1 adds it, -1 subtracts it
  T* moments = nullptr;  // [2, columns]: gains each column's sum and sum of squares
};

// A sum of products of one shape, accumulated in registers. `columns` is whole vectors.
template <class T>
struct Product {
  static constexpr int kMostTerms = 6;
  Index rows, columns, depth;
  int terms = 0;
  Left<T> left[kMostTerms];
  Right<T> right[kMostTerms];
  int addends = 0;
  Left<T> addend[2];

  Product(Index rows, Index columns, Index depth) : rows(rows), columns(columns), depth(depth) {}
  Product& add(Left<T> a, Right<T> b) {
    left[terms] = a;
    right[terms++] = b;
    return *this;
  }
  // Adds a matrix of the result's shape, unless `data` is null.
  Product& plus(const T* data, Index row_step) {
    if (data) addend[addends++] = {data, row_step, 1};
    return *this;
  }
  void into(const Target<T>& target) const;
};

template <class T, int Rows, int Vectors>
__attribute__((noinline, flatten)) void product_tiles(const Product<T>& product, const Target<T>& target,
                                                      Index first_row, Index end_row, Index column,
                                                      Lookahead& ahead) {
  constexpr int L = kLanes<T>;
  const Index row_step = product.left[0].row_step, left_step = product.left[0].depth_step;
  const Index right_step = product.right[0].depth_step;
  const Index panel = column / kPanel<T> * product.right[0].panel_step;
  Fetcher fetch = ahead.take((end_row - first_row) / Rows * product.terms * product.depth, Rows * Vectors);
  for (Index row = first_row; row < end_row; row += Rows) {
    Vec<T> tile[Rows][Vectors];
    const auto each = [&](auto&& body) {
      unroll<Rows>([&](auto i) { unroll<Vectors>([&](auto j) { body(i, j); }); });
    };
    // body(accumulator, its place in a matrix). Left alone, the compiler keeps each offset on the stack.
    const auto walk = [&](auto* matrix, Index step, auto&& body) {
      hide(step);
      matrix += row * step + column;
      unroll<Rows>([&](auto i) {
        hide(matrix);
        unroll<Vectors>([&](auto j) { body(tile[i][j], matrix + j * L); });
        matrix += step;
      });
    };
    each([&](auto i, auto j) { tile[i][j] = Vec<T>{}; });
    int term = 0;
    do {
      const T* a = product.left[term].data + row * row_step;
      const T* b = product.right[term].data + panel;
      Index k = product.depth;
      do {
        fetch();
        Vec<T> across[Vectors];
        unroll<Vectors>([&](auto j) { across[j] = load(b + j * L); });
        each([&](auto i, auto j) { tile[i][j] += a[i * row_step] * across[j]; });
        a += left_step, b += right_step;
      } while (--k);
    } while (++term < product.terms);
    for (int i = 0; i < product.addends; ++i)
      walk(product.addend[i].data, product.addend[i].row_step,
           [](Vec<T>& sum, const T* from) { sum += load(from); });
    if (const T sign = target.accumulate) {
      walk(target.data, target.row_step, [=](Vec<T> sum, T* to) { add_to(to, sign * sum); });
    } else {
      walk(target.data, target.row_step, [](Vec<T> sum, T* to) { store(to, sum); });
    }
    if (T* moments = target.moments) {
      unroll<Vectors>([&](auto j) {
        Vec<T> sum = tile[0][j], squares = sum * sum;
        unroll<Rows - 1>([&](auto i) {
          sum += tile[i + 1][j];
          squares += tile[i + 1][j] * tile[i + 1][j];
        });
        add_to(moments + column + j * L, sum);
        add_to(moments + product.columns + column + j * L, squares);
      });
    }
  }
}

template <class T>
void Product<T>::into(const Target<T>& target) const {
  constexpr Index block = 8 * kTileRows;  // left rows that stay in L1 across the panels
  Lookahead& ahead = lookahead();
  for (Index first = 0, end; first < rows; first = end) {
    end = rows - first < block + block / 2 ? rows : first + block;
    // A short tile cannot hide the multiply-add's latency, so the tiles differ by one row at most.
    const unsigned count = end - first, tiles = ceil_div(count, kTileRows), low = count / tiles;
    const Index middle = first + count % tiles * (low + 1);
    for (Index column = 0; column < columns; column += kPanel<T>) {
      const auto run = [&](Index from, Index to, Index height) {
        with_constant<kTileVectors>(std::min(columns - column, kPanel<T>) / kLanes<T>, [&](auto vectors) {
          with_constant<kTileRows>(height, [&](auto height) {
            product_tiles<T, decltype(height)::value, decltype(vectors)::value>(*this, target, from, to,
                                                                                column, ahead);
          });
        });
      };
      if (middle > first) run(first, middle, low + 1);
      run(middle, end, low);
    }
  }
}

// The axis of a convolution's weight that becomes the columns.
enum Axis { kOutputs, kInputs };

// Weights as a right operand, each panel of columns contiguous. Every thread packs its own: that
// is quicker than fetching one copy from another core's cache.
template <class T>
class Packed {
 public:
  // row(channel of the other axis, ky, kx) places a row of the weight.
  template <class F>
  Packed(Index depth, const View<T, 4>& weight, Axis columns, F row, T scale = 1)
      : depth_(depth),
        panels_(ceil_div(weight.size[columns], kPanel<T>)),
        data_(depth * panels_ * kPanel<T>, false) {
    const Index count = weight.size[columns], step = weight.stride[columns];
    for (Index column = 0; column < panels_ * kPanel<T>; column += kLanes<T>) {
      T* panel = data_ + column / kPanel<T> * depth * kPanel<T> + column % kPanel<T>;
      for (Index j = 0; j < weight.size[1 - columns]; ++j) {
        for (Index ky = 0; ky < weight.size[2]; ++ky) {
          for (Index kx = 0; kx < weight.size[3]; ++kx) {
            const T* from = weight.at(0, 0, ky, kx) + j * weight.stride[1 - columns] + column * step;
            store(panel + row(j, ky, kx) * kPanel<T>, scale * gather(from, step, count - column));
          }
        }
      }
    }
  }

  Right<T> from(Index k) const { return {data_ + k * kPanel<T>, kPanel<T>, depth_ * kPanel<T>}; }
  // Makes `count` rows from `to` the sums of those from `one` and from `other`.
  void set_sum(Index to, Index one, Index other, Index count) {
    for (Index panel = 0; panel < panels_; ++panel) {
      T* rows = data_ + panel * depth_ * kPanel<T>;
      for (Index i = 0; i < count * kPanel<T>; i += kLanes<T>)
        store(rows + to * kPanel<T> + i,
              load(rows + one * kPanel<T> + i) + load(rows + other * kPanel<T> + i));
    }
  }

 private:
  Index depth_, panels_;
  Buffer<T> data_;
};

// Pixels that one product or sweep takes at a time, so that its operands stay in L1.
constexpr Index kRunPixels = 96;

template <class F>
inline void for_runs(Index first, Index end, F&& body) {
  for (; first < end; first += kRunPixels) body(first, std::min(kRunPixels, end - first));
}

// sums[rows, columns] += sign * (sum over pixels of the outer product of x and dz).
template <class T>
void add_weight_gradient(T* sums, Index rows, Index columns, Index pixels, Left<T> x, const T* dz,
                         T sign = 1) {
  for_runs(0, pixels, [&](Index first, Index count) {
    Product<T>(rows, columns, count)
        .add({x.data + first * x.depth_step, x.row_step, x.depth_step}, {dz + first * columns, columns})
        .into({sums, columns, sign});
  });
}

}  // namespace unitfast
