// Linear layers over packed weights.
//
// Vectors run across outputs, so each output is one running sum over the inputs, in their order.
// No tile shape, thread count or batch changes a bit of it.
#pragma once

#include <algorithm>

#include "context.h"
#include "norm.h"
#include "results.h"
#include "weight_formats.h"

namespace llm {

// Staged inputs that one pass over the weights reuses; they should stay in the L2 cache.
constexpr int kRowBlockBytes = 512 << 10;
constexpr int kStreamAheadBytes = 4 << 10;
constexpr int kRowsPerStagingTask = 8;

// Rows of floats, normalised on the way in if `norm` is given.
struct LinearInput {
  const float* values;
  int rows;
  const float* norm = nullptr;
  float epsilon = 0;
};

template <class F>
class Linear {
 public:
  Linear(const F& format, const Matrix& matrix, Epilogue epilogue, float* out)
      : format_(format), matrix_(matrix), results_(matrix, epilogue, out),
        groups_(ceil_div(matrix.inputs, kGroup)) {}

  void run(Context& context, const LinearInput& input) {
    const int rows = input.rows;
    stride_ = rows | 1;  // a power of two would map every group to the same cache sets
    staged_ = context.staged.hold<Inputs>(size_t(stride_) * groups_);
    context.pool.run(ceil_div(rows, kRowsPerStagingTask), [&](int task, int) {
      const int end = std::min(rows, (task + 1) * kRowsPerStagingTask);
      for (int row = task * kRowsPerStagingTask; row < end; ++row) stage(input, row);
    });

    const int most_rows = std::max<int>(4 * kTileRows, kRowBlockBytes / (groups_ * sizeof(Inputs)));
    const int block_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), kTileRows);
    const int panels = results_.panels();
    context.pool.run(ceil_div(rows, block_rows) * panels, [&](int task, int) {
      const int first = task / panels * block_rows;
      multiply_panel(task % panels, first, std::min(block_rows, rows - first));
    });
  }

 private:
  using Inputs = typename F::Inputs;
  static constexpr int kTileRows = F::kTileRows;

  LLM_INLINE Vec in_stored_order(const float* x, int at) const {
    const int left = matrix_.inputs - at;
    if (!matrix_.order) return load_first(x + at, left);
    float gathered[kLanes] = {};
    for (int i = 0; i < std::min(left, kLanes); ++i) gathered[i] = x[matrix_.order[at + i]];
    return load(gathered);
  }

  void stage(const LinearInput& input, int row) const {
    const int size = matrix_.inputs;
    const float* x = input.values + size_t(row) * size;
    const float scale = input.norm ? inverse_rms(x, size, input.epsilon) : 1;
    const auto stage_groups = [&](int first, int end, auto fetch) {
      const float* const norm = input.norm;
      const size_t stride = stride_;
      Inputs* const to = staged_ + row;
      for (int group = first; group < end; ++group) {
        Vec values[kGroup / kLanes];
        LLM_UNROLL
        for (int v = 0; v < kGroup / kLanes; ++v) {
          const int at = group * kGroup + v * kLanes;
          values[v] = norm ? fetch(x, at) * scale * fetch(norm, at) : fetch(x, at);
        }
        F::stage(values, to[group * stride]);
      }
    };
    const int plain = matrix_.order ? 0 : size / kGroup;
    stage_groups(0, plain, [](const float* from, int at) { return load(from + at); });
    stage_groups(plain, groups_, [&](const float* from, int at) { return in_stored_order(from, at); });
  }

  void multiply_panel(int panel, int first_row, int rows) const {
    const char* weights = static_cast<const char*>(matrix_.weights) + panel * format_.panel_bytes();
    const int tiles = ceil_div(rows, kTileRows);
    const int passes = tiles * (kPanel / kLanes / F::tile_vectors(ceil_div(rows, tiles)));
    // A single pass streams. Several passes fetch the next panel between them, a share each.
    Prefetcher ahead{reinterpret_cast<uintptr_t>(weights), uintptr_t(ceil_div(kCacheLine, passes))};
    ahead.address += passes == 1 ? kStreamAheadBytes : format_.panel_bytes();

    for (int tile = 0, done = 0; tile < tiles; ++tile) {
      const int count = ceil_div(rows - done, tiles - tile);
      with_constant<kTileRows>(count, [&](auto constant) {
        multiply_tile<decltype(constant)::value>(weights, panel, first_row + done, ahead);
      });
      done += count;
    }
  }

  template <int Rows>
  __attribute__((noinline)) void multiply_tile(const char* weights, int panel, int first_row,
                                               Prefetcher& shared) const {
    constexpr int kVectors = F::tile_vectors(Rows);
    const F format = format_;
    Prefetcher ahead = shared;
    alignas(kCacheLine) float tile[Rows][kPanel];
    results_.prefetch(panel, first_row, Rows);
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Vec sums[Rows][kVectors] = {};
      format.multiply(sums, weights, column, staged_ + first_row, stride_, ahead);
      LLM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        LLM_UNROLL
        for (int v = 0; v < kVectors; ++v) store(tile[row] + column + v * kLanes, sums[row][v]);
      }
    }
    shared = ahead;
    results_.finish(tile, panel, first_row);
  }

  const F format_;
  const Matrix& matrix_;
  const Results results_;
  const int groups_;
  Inputs* staged_ = nullptr;  // [group][row]
  int stride_ = 0;
};

inline void linear(Context& context, const Matrix& matrix, const LinearInput& input,
                   Epilogue epilogue, float* out) {
  if (input.rows == 0) return;
  with_weight_format(matrix, [&](auto format) {
    Linear<decltype(format)>(format, matrix, epilogue, out).run(context, input);
  });
}

// Reads embeddings out of a packed matrix, so that a tied output head is stored once.
inline void embed(Context& context, const Matrix& matrix, const int32_t* tokens, int rows,
                  float* out) {
  with_weight_format(matrix, [&](auto format) {
    context.pool.run(rows, [&](int row, int) {
      const char* panel =
          static_cast<const char*>(matrix.weights) + tokens[row] / kPanel * format.panel_bytes();
      for (int i = 0; i < matrix.inputs; ++i) {
        out[size_t(row) * matrix.inputs + i] = format.weight(panel, i, tokens[row] % kPanel);
      }
    });
  });
}

}  // namespace llm
