// Overlaps memory with arithmetic. A stage alternates short bursts that stream rows in or out
// with long ones that multiply in cache, so hardware prefetch stands idle most of the time.
// Each streaming burst therefore names the memory it will want next, and the multiplying loops
// fetch it a few lines at a time.
#pragma once

#include "simd.h"

namespace unitfast {

// Vector multiply-adds in the time that one core takes to bring in a cache line.
constexpr std::uint64_t kProductsPerLine = 24;

class Lookahead {
 public:
  // `count` values at `data` are being streamed: queues the same span two steps on.
  template <class T>
  T* stream(T* data, Index count) {
    const Index bytes = count * sizeof(T);
    if (added_ - done_ == kSpans) ++done_;
    // An address, not a pointer: it may lie past the tensor, which a prefetch does not mind.
    spans_[added_++ % kSpans] = {reinterpret_cast<std::uintptr_t>(data) + 2 * bytes, ceil_div(bytes, kLine)};
    return data;
  }

  void fetch(Index lines) {
    if (done_ == added_) return;
    Span& span = spans_[done_ % kSpans];
    lines = std::min(lines, span.lines);
    std::uintptr_t address = span.address;
    for (Index i = 0; i < lines; ++i, address += kLine)
      __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
    span = {address, span.lines - lines};
    done_ += span.lines == 0;
  }

 private:
  static constexpr Index kLine = 64;
  static constexpr unsigned kSpans = 8;
  struct Span {
    std::uintptr_t address;
    Index lines;
  };
  Span spans_[kSpans];
  unsigned added_, done_;
};

// This thread's. Not inlined, or the compiler repeats the costly look-up inside loops.
__attribute__((noinline)) inline Lookahead& lookahead() {
  thread_local Lookahead instance{};
  return instance;
}

}  // namespace unitfast
