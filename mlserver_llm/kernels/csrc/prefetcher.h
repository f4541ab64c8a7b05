#pragma once

#include "simd.h"

namespace llm {

LLM_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<void*>(address)); }

// Walks ahead of the weights in use, so that memory and arithmetic overlap.
struct Prefetcher {
  uintptr_t address;
  uintptr_t stride;

  template <int Lines>
  LLM_INLINE void advance() {
    LLM_UNROLL
    for (int line = 0; line < Lines; ++line) prefetch(address + line * stride);
    address += Lines * stride;
  }

  // At a short stride, one prefetch does for kLeap lines read, and leaves more room for arithmetic.
  static constexpr int kLeap = 8;
  bool is_slow() const { return kLeap * stride <= kCacheLine; }
  LLM_INLINE void leap() {
    prefetch(address);
    address += kLeap * stride;
  }
};

// Fetches scattered blocks of one size, in step with the reading of others.
class BlockPrefetcher {
 public:
  // `blocks` ends with null. The others are read `passes` times.
  BlockPrefetcher(const char* const* blocks, int bytes, int passes)
      : next_(blocks), bytes_(bytes), cost_(passes * kBurst * kCacheLine) {
    turn();
  }

  LLM_INLINE void advance(int bytes_read) {
    for (credit_ += bytes_read; credit_ > 0; credit_ -= cost_) {
      LLM_UNROLL
      for (int line = 0; line < kBurst; ++line, at_ += kCacheLine) prefetch(at_);
      if (at_ >= end_) turn();
    }
  }

  void finish() {
    while (at_) advance(cost_);
  }

 private:
  static constexpr int kBurst = 4;

  LLM_INLINE void turn() {
    at_ = reinterpret_cast<uintptr_t>(*next_++);
    end_ = at_ + bytes_;
    if (!at_) credit_ = -(int64_t{1} << 62);
  }

  const char* const* next_;
  uintptr_t at_, end_;
  int64_t credit_ = 0;
  int bytes_, cost_;
};

}  // namespace llm
