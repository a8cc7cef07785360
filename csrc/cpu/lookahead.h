// Overlaps memory with arithmetic. A stage alternates short bursts that stream rows in or out
// with long ones that multiply in cache, so hardware prefetch stands idle most of the time.
// Each streaming burst therefore names the memory it will want next, and the multiplying loops
// fetch it at a steady rate. A burst of prefetches would stall like the loads themselves.
#pragma once

#include "simd.h"

namespace unitfast {

// Walks part of a span. An address, not a pointer: it may lie past the tensor, which a prefetch
// does not mind.
struct Fetcher {
  static constexpr Index kMostLines = kVectorBytes == 64 ? 2 : 1;
  std::uintptr_t address;
  Index step;  // at most a line

  void operator()() {
    for (int line = 0; line < kMostLines; ++line, address += step)
      __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
  }
};

class Lookahead {
 public:
  // `count` values at `data` are being streamed: queues the same span `steps` on.
  template <class T>
  T* stream(T* data, Index count, Index steps = 2) {
    const auto now = reinterpret_cast<std::uintptr_t>(data);
    const Index bytes = count * sizeof(T);
    // Whatever is still queued up to this span comes too late.
    for (unsigned i = done_; i != added_; ++i)
      if (spans_[i % kSpans].address - now < std::uintptr_t(bytes)) done_ = i + 1;
    if (added_ - done_ == kSpans) ++done_;
    spans_[added_++ % kSpans] = {now + steps * bytes, bytes};
    return data;
  }

  // For a loop of `iterations`, each of that many multiply-adds. The pace rises with the backlog,
  // so it settles at what the stage needs.
  Fetcher take(Index iterations, Index products) {
    if (done_ == added_) return {reinterpret_cast<std::uintptr_t>(this), 0};
    Span& span = spans_[done_ % kSpans];
    const Fetcher fetcher{span.address, std::min<Index>(products * (added_ - done_), kLine)};
    const Index bytes = iterations * Fetcher::kMostLines * fetcher.step;
    span = {span.address + bytes, span.bytes - bytes};
    done_ += span.bytes <= 0;
    return fetcher;
  }

 private:
  static constexpr Index kLine = 64;
  static constexpr unsigned kSpans = 32;
  struct Span {
    std::uintptr_t address;
    Index bytes;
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
