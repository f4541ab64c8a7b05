// Attention for a few queries that share one head's keys and values.
//
// A query's scores are all computed before its softmax, lanes are tied to absolute positions,
// and positions that it may not see get a weight of exactly zero. So its result is the same
// whichever queries share its tile, and however its prompt was cut into chunks.
#pragma once

#include <algorithm>
#include <cmath>

#include "kv_cache.h"

namespace llm {

constexpr int kTileQueries = 6;
constexpr int kAttentionVectors = kAccumulators / kTileQueries;
constexpr int kScoreSpan = kAttentionVectors * kLanes;

struct Query {
  const float* vector;
  float* out;
  int begin, end;  // the positions that it sees
};

// Floats that one query's scores need, for a context of this length.
constexpr int score_capacity(int context) { return round_up(context, kBlock) + kScoreSpan + kBlock; }

template <class Cache, int Queries>
class AttentionTile {
 public:
  // `queries` are in order of position. `scores` holds score_capacity() floats for each.
  AttentionTile(const Cache& cache, const Query* queries, float* scores)
      : cache_(cache), queries_(queries), scores_(scores),
        begin_(queries[0].begin / kBlock * kBlock), end_(queries[Queries - 1].end),
        stride_(score_capacity(end_)) {}

  // `cold`: no earlier tile has brought these blocks into the CPU's cache.
  void run(float scale, bool cold) {
    for (int position = begin_; position < end_; position += kScoreSpan) {
      cold ? score<true>(position, scale) : score<false>(position, scale);
    }
    for (int q = 0; q < Queries; ++q) softmax(q);
    int d = 0;
    for (; d + kScoreSpan <= cache_.width; d += kScoreSpan) mix<kAttentionVectors>(d);
    for (; d < cache_.size; d += kLanes) mix<1>(d);
  }

 private:
  // Past the end, the last vector of keys stands in; softmax() masks what comes of it.
  int clamped(int position) const { return std::min(position, (end_ - 1) / kLanes * kLanes); }

  template <bool Cold>
  void score(int position, float scale) {
    typename Cache::Keys keys[kAttentionVectors];
    const char* next_blocks[kAttentionVectors];
    for (int v = 0; v < kAttentionVectors; ++v) {
      const int at = position + v * kLanes;
      keys[v] = cache_.keys(clamped(at));
      next_blocks[v] = cache_.block(clamped(at + std::max(kScoreSpan, 2 * kBlock)));
    }
    const int size = cache_.size, prefetch_step = ceil_div(cache_.bytes, size);
    Vec sums[Queries][kAttentionVectors] = {};
    for (int d = 0; d < size; ++d) {
      Vec k[kAttentionVectors];
      LLM_UNROLL
      for (int v = 0; v < kAttentionVectors; ++v) {
        k[v] = keys[v].load(d, kBlock, 0);
        if (Cold && v * kLanes % kBlock == 0) {
          __builtin_prefetch(next_blocks[v] + d * prefetch_step, 0, 2);
        }
      }
      LLM_UNROLL
      for (int q = 0; q < Queries; ++q) {
        const Vec x = splat(queries_[q].vector[d]);
        LLM_UNROLL
        for (int v = 0; v < kAttentionVectors; ++v) add_product(sums[q][v], x, k[v]);
      }
    }
    LLM_UNROLL
    for (int v = 0; v < kAttentionVectors; ++v) {
      const int at = position + v * kLanes;
      const Vec factor = cache_.key_scales(clamped(at)) * scale;
      LLM_UNROLL
      for (int q = 0; q < Queries; ++q) store(scores_ + q * stride_ + at, sums[q][v] * factor);
    }
  }

  // Leaves the weights unnormalised; mix() divides by their total.
  void softmax(int q) {
    float* scores = scores_ + q * stride_;
    const int end = round_up(end_, kLanes);
    std::fill(scores + begin_, scores + queries_[q].begin, -INFINITY);
    std::fill(scores + queries_[q].end, scores + end, -INFINITY);
    Vec most = splat(-INFINITY), total{};
    for (int i = begin_; i < end; i += kLanes) most = max(most, load(scores + i));
    const float peak = max_lane(most);
    for (int i = begin_; i < end; i += kLanes) {
      const Vec weight = exp(load(scores + i) - peak);
      store(scores + i, weight * cache_.value_scales(i));
      total += weight;
    }
    inverse_totals_[q] = 1.0f / sum_lanes(total);
  }

  template <int Vectors>
  void mix(int d) {
    const int width = cache_.width;
    Vec sums[Queries][Vectors] = {};
    for (int block = begin_; block < end_; block += kBlock) {
      const typename Cache::Values values = cache_.values(block);
      const int stop = std::min(block + kBlock, end_);
      for (int position = block; position < stop; ++position) {
        Vec value[Vectors];
        LLM_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          value[v] = values.load(position - block, width, d + v * kLanes);
        }
        LLM_UNROLL
        for (int q = 0; q < Queries; ++q) {
          const Vec weight = splat(scores_[q * stride_ + position]);
          LLM_UNROLL
          for (int v = 0; v < Vectors; ++v) add_product(sums[q][v], weight, value[v]);
        }
      }
    }
    LLM_UNROLL
    for (int q = 0; q < Queries; ++q) {
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int at = d + v * kLanes;
        store_first(queries_[q].out + at, sums[q][v] * inverse_totals_[q], cache_.size - at);
      }
    }
  }

  const Cache cache_;
  const Query* const queries_;
  float* const scores_;
  const int begin_, end_, stride_;
  float inverse_totals_[Queries];
};

}  // namespace llm
