// Attention over one segment of the context, for a few queries that share a head's keys and values.
//
// Segments and lanes are tied to absolute positions, positions that a query may not see get a
// weight of exactly zero, and its segments are merged in order. So its result is the same whichever
// queries share its tile, whichever thread took a segment, and however its prompt was cut.
#pragma once

#include <algorithm>
#include <cmath>

#include "prefetcher.h"
#include "softmax.h"

namespace llm {

constexpr int kTileQueries = 6;
constexpr int kAttentionVectors = kAccumulators / kTileQueries;
constexpr int kScoreSpan = kAttentionVectors * kLanes;

template <class Cache, int Queries>
class AttentionTile {
  using Operand = typename Cache::Operand;

 public:
  // `queries` are `cache.width` apart, in order of position. `seen` is what each sees of the segment.
  AttentionTile(const Cache& cache, const Operand* queries, const Positions* seen, Mixes out)
      : cache_(cache), queries_(queries), seen_(seen), out_(out),
        begin_(seen[0].begin / kBlock * kBlock), end_(seen[Queries - 1].end) {}

  __attribute__((noinline)) void run(float scale, float cap, BlockPrefetcher& shared) {
    BlockPrefetcher ahead = shared;  // in registers
    scale_ = scale * kLog2E, cap_ = cap * kLog2E;
    for (int position = begin_; position < end_; position += kScoreSpan) score(position, ahead);
    for (int q = 0; cap_ != 0 && q < Queries; ++q) cap_scores(scores_[q], end_ - begin_, cap_);
    softmax();
    int d = 0;
    for (; d + kScoreSpan <= cache_.width; d += kScoreSpan) mix<kAttentionVectors>(d, ahead);
    for (; d < cache_.width; d += kLanes) mix<1>(d, ahead);
    shared = ahead;
  }

 private:
  // Adds the first row or two of each vector's plane, times the operands, and moves both on by two.
  template <int Rows, int Vectors, class Plane>
  static LLM_INLINE void add_rows(Vec (&sums)[Queries][Vectors], Plane (&planes)[Vectors],
                                  size_t pitch, const Operand*& operands, size_t stride) {
    if constexpr (std::is_same_v<Operand, float>) {
      LLM_UNROLL
      for (int i = 0; i < Rows; ++i) {
        // Two hidden pointers reach all six queries. The compiler would keep an offset for each.
        static_assert(Queries <= 6);
        const Operand* own[] = {operands + i, operands + i + 3 * stride};
        if (!__builtin_constant_p(stride)) __asm__("" : "+r"(own[0]), "+r"(own[1]));
        Vec x[Vectors];
        LLM_UNROLL
        for (int v = 0; v < Vectors; ++v) x[v] = planes[v].load(i, pitch);
        LLM_UNROLL
        for (int q = 0; q < Queries; ++q) {
          const Vec operand = splat(own[q / 3][q % 3 * stride]);
          LLM_UNROLL
          for (int v = 0; v < Vectors; ++v) add_product(sums[q][v], operand, x[v]);
        }
        // Read shared words again: keeping them would push sums out of the registers.
        __asm__ volatile("" ::: "memory");
      }
    } else {
      Bits x[Vectors];
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) x[v] = planes[v].pairs(0, pitch);
      LLM_UNROLL
      for (int q = 0; q < Queries; ++q) {
        LLM_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          add_pair_products(sums[q][v], operands + q * stride, x[v]);
        }
      }
    }
    LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) planes[v].at += 2 * pitch * Plane::kBits / 8 / sizeof *planes[v].at;
    operands += 2;
  }

  // Past the end, the last vector of keys stands in; softmax() masks what comes of it.
  int clamped(int position) const { return std::min(position, (end_ - 1) / kLanes * kLanes); }

  LLM_INLINE void score(int position, BlockPrefetcher& ahead) {
    typename Cache::Keys keys[kAttentionVectors];
    LLM_UNROLL
    for (int v = 0; v < kAttentionVectors; ++v) keys[v] = cache_.keys(clamped(position + v * kLanes));
    const size_t width = cache_.width;
    Vec sums[Queries][kAttentionVectors] = {};
    const Operand *queries = queries_, *const end = queries + width;
    _Pragma("GCC unroll 1")
    while (queries < end) {
      ahead.advance(2 * kScoreSpan * Cache::Keys::kBits / 8);
      add_rows<2>(sums, keys, kBlock, queries, width);
    }
    LLM_UNROLL
    for (int v = 0; v < kAttentionVectors; ++v) {
      const int at = position + v * kLanes;
      const Vec factor = cache_.key_scales(clamped(at)) * scale_;
      LLM_UNROLL
      for (int q = 0; q < Queries; ++q) store(scores_[q] + at - begin_, sums[q][v] * factor);
    }
  }

  LLM_INLINE void softmax() {
    const int count = round_up(end_ - begin_, kScoreSpan);
    Vec most[Queries];
    for (int q = 0; q < Queries; ++q) {
      mask_scores(scores_[q], count, {seen_[q].begin - begin_, seen_[q].end - begin_});
      most[q] = splat(kLeastPeak);
    }
    for (int i = 0; i < count; i += kLanes) {
      LLM_UNROLL
      for (int q = 0; q < Queries; ++q) most[q] = max(most[q], load(scores_[q] + i));
    }
    LLM_UNROLL
    for (int q = 0; q < Queries; ++q) out_.peak(q) = max_lane(most[q]);
    for (int q = 0; q < Queries; ++q) out_.total(q) = sum_lanes(weigh(q, count, out_.peak(q)));
  }

  LLM_INLINE Vec weigh(int q, int count, float peak) {
    Vec total{};
    for (int i = 0; i < count; i += kScoreSpan) {
      Vec weights[kAttentionVectors];
      LLM_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) weights[v] = load(scores_[q] + i + v * kLanes) - peak;
      exp2(weights);
      LLM_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) {
        const int at = i + v * kLanes;
        store(weights_[q] + at, weights[v] * cache_.value_scales(clamped(begin_ + at)));
        total += weights[v];
      }
    }
    return total;
  }

  template <int Vectors>
  LLM_INLINE void mix(int d, BlockPrefetcher& ahead) {
    const size_t width = cache_.width;
    Vec sums[Queries][Vectors] = {};
    for (int block = begin_; block < end_; block += kBlock) {
      typename Cache::Values values[Vectors];
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) values[v] = {cache_.values(block).at + d + v * kLanes};
      const Operand* weights = weights_[0] + block - begin_;
      const int rows = std::min(kBlock, end_ - block);
      const Operand* const last = weights + rows - 1;
      _Pragma("GCC unroll 1")
      while (weights < last) {
        ahead.advance(2 * Vectors * kLanes * Cache::Values::kBits / 8);
        add_rows<2>(sums, values, width, weights, kScoreStride);
      }
      if (weights == last) add_rows<1>(sums, values, width, weights, kScoreStride);
    }
    LLM_UNROLL
    for (int q = 0; q < Queries; ++q) {
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) store(out_.values(q) + d + v * kLanes, sums[q][v]);
    }
  }

  const Cache cache_;
  const Operand* const queries_;
  const Positions* const seen_;
  const Mixes out_;
  const int begin_, end_;
  float scale_, cap_;  // as arguments, they would each take a register from the sums
  alignas(kCacheLine) float scores_[Queries][kScoreStride];
  alignas(kCacheLine) Operand weights_[Queries][kScoreStride];
};

// Runs tiles of any number of queries, up to kQueries.
template <class Cache>
struct AttentionTiles {
  static constexpr int kQueries = kTileQueries;

  LLM_INLINE void run(const Cache& cache, const typename Cache::Operand* queries, int count,
                      const Positions* seen, Mixes out, float scale, float cap, BlockPrefetcher& ahead) {
    with_constant<kQueries>(count, [&](auto constant) {
      AttentionTile<Cache, decltype(constant)::value>(cache, queries, seen, out).run(scale, cap, ahead);
    });
  }
};

}  // namespace llm
