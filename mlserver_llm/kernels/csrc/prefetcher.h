#pragma once

#include "simd.h"

namespace llm {

// Walks ahead of the weights in use, so that memory and arithmetic overlap.
struct Prefetcher {
  uintptr_t address;
  uintptr_t stride;

  template <int Lines>
  LLM_INLINE void advance() {
    LLM_UNROLL
    for (int line = 0; line < Lines; ++line, address += stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }
};

}  // namespace llm
