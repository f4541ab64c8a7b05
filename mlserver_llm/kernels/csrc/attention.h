// Paged attention over a batch: rotate, write the cache, attend.
#pragma once

#include <vector>

#include "attention_tile.h"
#include "context.h"
#include "hadamard.h"
#include "norm.h"

namespace llm {

// Made once for a step, and run for each layer.
class Attention {
 public:
  Attention(Context& context, const Heads& heads, const Rope& rope, const Batch& batch)
      : pool_(context.pool), heads_(heads) {
    int longest = 0;
    for (int c = 0, row = 0; c < batch.chunk_count; ++c) {
      const Chunk& chunk = batch.chunks[c];
      const int end = chunk.position + chunk.rows;
      for (int position = chunk.position; position < end;) {
        const int rows = std::min(end, round_up(position + 1, kBlock)) - position;
        spans_.push_back({batch.blocks + chunk.first_block, row, position, rows});
        row += rows;
        position += rows;
      }
      longest = std::max(longest, end);
    }
    scores_per_thread_ = size_t(kTileQueries) * score_capacity(longest);
    scores_ = context.scores.hold<float>(scores_per_thread_ * pool_.size());
    rotations_ = context.rotations.hold<float>(size_t(batch.rows) * heads.rotary_size);
    pool_.run(span_count(), [&](int span, int) { tabulate_rotations(spans_[span], rope); });
  }

  // `qkv` is [row][query heads, key heads, value heads][size], and is rotated in place.
  void run(const AttentionLayer& layer, float* qkv, float* out) {
    with_cache_format(heads_, [&](auto key, auto value) {
      using Cache = HeadCache<decltype(key), decltype(value)>;
      // Head by head, so that a prefix shared by many sequences stays in the CPU's cache.
      const auto for_each_head_and_span = [&](auto&& body) {
        pool_.run(heads_.keys * span_count(), [&](int task, int thread) {
          const int head = task / span_count();
          const Span& span = spans_[task % span_count()];
          body(Cache(layer.cache, heads_, head, span.blocks), head, span, thread);
        });
      };
      // Every key is written before any is read: a chunk may use another's blocks of this step.
      for_each_head_and_span([&](const Cache& cache, int head, const Span& span, int) {
        write(layer, cache, head, span, qkv);
      });
      for_each_head_and_span([&](const Cache& cache, int head, const Span& span, int thread) {
        attend(layer.window, cache, head, span, qkv, out, scores_ + thread * scores_per_thread_);
      });
    });
  }

 private:
  // Rows of one sequence that fall in one KV block.
  struct Span {
    const int32_t* blocks;
    int row, position, rows;
  };

  int span_count() const { return static_cast<int>(spans_.size()); }
  int group() const { return heads_.queries / heads_.keys; }
  size_t qkv_offset(int row, int head) const {
    return (size_t(row) * (heads_.queries + 2 * heads_.keys) + head) * heads_.size;
  }

  void tabulate_rotations(const Span& span, const Rope& rope) const {
    const int half = heads_.rotary_size / 2;
    for (int i = 0; i < span.rows; ++i) {
      float* rotation = rotations_ + size_t(span.row + i) * heads_.rotary_size;
      for (int d = 0; d < half; ++d) {
        const float angle = float(span.position + i) * rope.frequencies[d];
        rotation[d] = std::cos(angle) * rope.scale;
        rotation[half + d] = std::sin(angle) * rope.scale;
      }
    }
  }

  void rotate(float* __restrict x, int row) const {
    const int half = heads_.rotary_size / 2;
    const float* cos = rotations_ + size_t(row) * heads_.rotary_size;
    const float* sin = cos + half;
    for (int d = 0; d < half; ++d) {
      const float a = x[d], b = x[half + d];
      x[d] = a * cos[d] - b * sin[d];
      x[half + d] = b * cos[d] + a * sin[d];
    }
  }

  template <class Cache>
  void write(const AttentionLayer& layer, const Cache& cache, int head, const Span& span,
             float* qkv) const {
    for (int i = 0; i < span.rows; ++i) {
      const int row = span.row + i;
      const auto prepare = [&](int index, const float* norm) {
        float* x = qkv + qkv_offset(row, index);
        if (norm) normalise(x, heads_.size, norm, heads_.epsilon);
        if (layer.rotates) rotate(x, row);
        if (Cache::kQuantized) spread(x, heads_.size);
        return x;
      };
      for (int g = 0; g < group(); ++g) prepare(head * group() + g, layer.query_norm);
      float* key = prepare(heads_.queries + head, layer.key_norm);
      float* value = key + heads_.keys * heads_.size;
      if (Cache::kQuantized) spread(value, heads_.size);
      cache.write(span.position + i, key, value);
    }
  }

  template <class Cache>
  void attend(int window, const Cache& cache, int head, const Span& span, const float* qkv,
              float* out, float* scores) const {
    const int total = span.rows * group(), tiles = ceil_div(total, kTileQueries);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = total * tile / tiles, count = total * (tile + 1) / tiles - first;
      Query queries[kTileQueries];
      for (int q = 0; q < count; ++q) {
        const int i = (first + q) / group(), index = head * group() + (first + q) % group();
        const int row = span.row + i, end = span.position + i + 1;
        queries[q] = {qkv + qkv_offset(row, index),
                      out + (size_t(row) * heads_.queries + index) * heads_.size,
                      window ? std::max(0, end - window) : 0, end};
      }
      with_constant<kTileQueries>(count, [&](auto constant) {
        AttentionTile<Cache, decltype(constant)::value>(cache, queries, scores)
            .run(heads_.scale, tile == 0);
      });
      for (int q = 0; Cache::kQuantized && q < count; ++q) spread(queries[q].out, heads_.size);
    }
  }

  ThreadPool& pool_;
  const Heads& heads_;
  std::vector<Span> spans_;
  float* rotations_;  // [row][cosines, sines]
  float* scores_;
  size_t scores_per_thread_;
};

}  // namespace llm
