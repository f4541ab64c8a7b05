// One head's keys and values for one sequence, found through its block table.
//
// In a block, keys are [dimension][token] and values are [token][dimension]. Both products of
// attention then run their vectors across results, as the linear layers do.
#pragma once

#include "abi.h"
#include "simd.h"

namespace llm {

constexpr int kHeadAlignment = 16;

template <class T>
class HeadCache {
 public:
  HeadCache(void* cache, const Heads& heads, int head, const int32_t* blocks)
      : size(heads.size), width(round_up(heads.size, kHeadAlignment)), blocks_(blocks),
        block_stride_(size_t(heads.keys) * 2 * kBlock * width),
        base_(static_cast<T*>(cache) + size_t(head) * 2 * kBlock * width) {}

  // Dimension d of this key is at [d * kBlock]; the block's next tokens follow each.
  T* key(int position) const { return block(position) + unsigned(position) % kBlock; }
  T* value(int position) const {
    return block(position) + (kBlock + unsigned(position) % kBlock) * width;
  }

  void write(int position, const float* new_key, const float* new_value) const {
    T* keys = key(position);
    for (int d = 0; d < width; d += kLanes) {
      T narrowed[kLanes];
      store(narrowed, load_first(new_key + d, size - d));
      for (int lane = 0; lane < kLanes; ++lane) keys[(d + lane) * kBlock] = narrowed[lane];
      store(value(position) + d, load_first(new_value + d, size - d));
    }
  }

  const int size, width;

 private:
  T* block(int position) const {
    return base_ + blocks_[unsigned(position) / kBlock] * block_stride_;
  }

  const int32_t* const blocks_;
  const size_t block_stride_;
  T* const base_;
};

template <class Body>
void with_cache_format(Format format, Body&& body) {
  switch (format) {
    case kFloat32: return body(float{});
    case kBfloat16: return body(Bf16{});
    case kFloat16: return body(F16{});
  }
}

}  // namespace llm
