// A kernel is a sequence of phases with a barrier after each. Everything that differs between a
// GPU and the host is in this file: the host runs a phase for one thread after another.
#pragma once

#include "problem.h"

#define UNITFAST_INLINE __host__ __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define UNITFAST_UNROLL _Pragma("unroll")
#define UNITFAST_UNROLL_TWICE _Pragma("unroll 2")
#define UNITFAST_ROLLED _Pragma("unroll 1")
#else
#define UNITFAST_UNROLL
#define UNITFAST_UNROLL_TWICE
#define UNITFAST_ROLLED
#endif

namespace unitfast::cuda {

UNITFAST_INLINE constexpr int smaller(int a, int b) { return a < b ? a : b; }
UNITFAST_INLINE constexpr int larger(int a, int b) { return a < b ? b : a; }
UNITFAST_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
UNITFAST_INLINE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// float64 has a quarter of the tile, to fit shared memory.
template <class T>
struct Shape {
  static constexpr bool kWide = sizeof(T) == 8;
  static constexpr int kThreads = kWide ? 128 : 256, kRows = kWide ? 8 : 16, kColumns = kWide ? 16 : 32;
  static constexpr int kResultPlane = kRows * kColumns + 4;
};

// One slice of channels of one sample, and every `plan.blocks`-th tile of it from `rank` on.
template <class T>
struct Block {
  const Problem& problem;
  const Plan& plan;
  T* shared;
  bool reversed;
  int sample, slice, rank;

  // Slices vary fastest: they share cache lines, so they should run together.
  UNITFAST_INLINE Block(const Problem& problem, const Plan& plan, T* shared, int index, bool reversed)
      : problem(problem),
        plan(plan),
        shared(shared),
        reversed(reversed),
        sample(index / plan.slices / plan.blocks),
        slice(index % plan.slices),
        rank(index / plan.slices % plan.blocks) {}

  UNITFAST_INLINE int first_channel() const { return slice * kSlice; }

  // body(thread). Every thread of the block must get here.
  template <class F>
  UNITFAST_INLINE void phase(F body) const {
#ifdef __CUDA_ARCH__
    // Opaque, or every phase's addresses are computed ahead of the loop over tiles, and spill.
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    __builtin_assume(thread < Shape<T>::kThreads);
    body(int(thread));
    __syncthreads();
#else
    for (int i = 0; i < Shape<T>::kThreads; ++i) body(reversed ? Shape<T>::kThreads - 1 - i : i);
#endif
  }

  UNITFAST_INLINE T* partials(int of_rank) const {
    return static_cast<T*>(problem.partials) + (ticket() * plan.blocks + of_rank) * plan.partial_size;
  }

  // True in the one block that may read the partial sums of all. As in a cooperative grid's
  // barrier, one thread's fences cover the others' accesses across the barriers on either side.
  UNITFAST_INLINE bool arrives_last() const {
    phase([&](int thread) {
      if (thread != 0) return;
      fence();
      shared[plan.is_last] = take(problem.tickets + ticket()) == plan.blocks - 1;
      fence();
    });
    return shared[plan.is_last] != 0;
  }

  // One partial sum, added over the blocks in the order of their ranks.
  template <class Sum>
  UNITFAST_INLINE Sum total(int index) const {
    constexpr int kInFlight = 16;
    Sum sum = 0;
    UNITFAST_ROLLED
    for (int first = 0; first < plan.blocks; first += kInFlight) {
      const T* from = partials(first) + index;
      T values[kInFlight];
      UNITFAST_UNROLL
      for (int i = 0; i < kInFlight; ++i)
        values[i] = first + i < plan.blocks ? read_past_l1(from + i * plan.partial_size) : T(0);
      UNITFAST_UNROLL
      for (int i = 0; i < kInFlight; ++i) sum += values[i];
    }
    return sum;
  }

 private:
  UNITFAST_INLINE Index ticket() const { return Index(sample) * plan.slices + slice; }

#ifdef __CUDA_ARCH__
  UNITFAST_INLINE static void fence() { __threadfence(); }
  UNITFAST_INLINE static int take(int* counter) { return atomicAdd(counter, 1); }
  UNITFAST_INLINE static T read_past_l1(const T* from) { return *static_cast<const volatile T*>(from); }
#else
  UNITFAST_INLINE static void fence() {}
  UNITFAST_INLINE static int take(int* counter) { return (*counter)++; }
  UNITFAST_INLINE static T read_past_l1(const T* from) { return *from; }
#endif
};

}  // namespace unitfast::cuda
