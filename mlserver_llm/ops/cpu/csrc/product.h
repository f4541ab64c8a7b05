// One product of rows with packed weights.
//
// Vectors run across outputs, so each output is one running sum over the inputs, in their order.
// No tile shape, thread count or batch changes a bit of it.
#pragma once

#include <algorithm>
#include <type_traits>

#include "lora.h"
#include "norm.h"
#include "results.h"
#include "weight_formats.h"

namespace llm {

// Staged inputs that one pass over the weights reuses; they should stay in the L2 cache.
#if defined(LLM_AMX)
constexpr int kRowBlockBytes = 1 << 20;
#else
constexpr int kRowBlockBytes = 512 << 10;
#endif
// From here on, reading the weights twice costs less than passing every row to every core.
constexpr int kRowsToHalve = 128;
// On a Zen 3, one stream is 4% to 8% faster with the shorter lead.
constexpr int kStreamAheadBytes = kLanes == 8 ? 1280 : 4 << 10, kRowAheadBytes = 2 << 10;

// Rows of floats, normalised on the way in if `norm` is given.
struct LinearInput {
  const float* values;
  int rows;
  const float* norm = nullptr;
  float epsilon = 0;
  const int* row_numbers = nullptr;  // which rows of `values` they are, if not the first
  size_t stride = 0;                 // between rows, if they are wider than the layer's inputs
  const Lora* lora = nullptr;
};

// One layer's product with some rows: its tiles of rows are staged, and then its tasks multiply.
class Product {
 public:
  virtual ~Product() = default;
  // `desk` is room for `desk_floats` that the thread has to itself.
  virtual void stage_tile(int index, float* desk) const = 0;
  virtual void multiply(int task) const = 0;

  int tiles = 0, staging_tasks = 0, tasks = 0;
  size_t staged_bytes = 0, desk_floats = 0;
  char* staged = nullptr;  // [tile][group][row], so that a tile reads its inputs in one run
  const char* next_weights = nullptr;  // what is read after this layer's, if that is known
};

template <class F>
class FormatProduct final : public Product {
 public:
  FormatProduct(const F& format, const Matrix& matrix, const LinearInput& input,
                const LinearOutput& out)
      : format_(format), matrix_(matrix), input_(input), results_(matrix, out),
        groups_(ceil_div(matrix.inputs, kGroup)), row_bytes_(groups_ * sizeof(Inputs)) {
    if constexpr (kIsInteger<F>) {
      row_bytes_ += sizeof(uint32_t) + format.most_outliers() * sizeof(Outlier);
      row_bytes_ = round_up(row_bytes_, kCacheLine);
      desk_floats = RowRounder::room(groups_);
    }
    const int most_tiles = std::max<int>(4, kRowBlockBytes / (kTileRows * row_bytes_));
    tiles = ceil_div(input.rows, kTileRows);
    staging_tasks = tiles + (input.lora ? input.lora->shrink_tasks() : 0);
    blocks_ = ceil_div(tiles, most_tiles);
    if (!kIsOnAmx<F> && input.rows >= kRowsToHalve) blocks_ = round_up(blocks_, 2);
    tasks = blocks_ * results_.panels();
    staged_bytes = input.rows * row_bytes_;
  }

  void stage_tile(int index, [[maybe_unused]] float* desk) const override {
    if (index >= tiles) return input_.lora->shrink(index - tiles);
    const Tile own = tile(index);
    const int first = own.first, rows = own.rows;
    Inputs* const to = staged_from(first);
    if constexpr (kIsInteger<F>) {
      const Outliers list = outliers_of(own);
      Outlier* end = list.first;
      for (int i = 0; i < rows; ++i) {
        read_row(first + i, [&](int group, const auto& values) {
          std::memcpy(desk + group * kGroup, values, sizeof values);
        });
        end = format_.stage_row(desk, i, rows, to, end);
      }
      list.count = end - list.first;
    } else {
      for (int i = 0; i < rows; ++i) {
        read_row(first + i, [&](int group, const auto& values) { F::stage(values, to[group * rows + i]); });
      }
    }
  }

  void multiply(int task) const override {
    const int panels = results_.panels(), block = task / panels;
    multiply_panel(task % panels, tiles * block / blocks_, tiles * (block + 1) / blocks_);
  }

 private:
  using Inputs = typename F::Inputs;
  using Workspace = typename WorkspaceOf<F>::Type;
  static constexpr bool kSumsInRegisters = std::is_same_v<Workspace, NoWorkspace>;
  static constexpr int kTileRows = F::kTileRows;

  struct Tile { int first, rows; };

  // Tiles differ by one row at most: a short one would waste its loads of the weights.
  Tile tile(int index) const {
    const int rows = input_.rows / tiles, longer = input_.rows % tiles;
    return {index * rows + std::min(index, longer), rows + (index < longer)};
  }

  Inputs* staged_from(int first_row) const {
    return reinterpret_cast<Inputs*>(staged + first_row * row_bytes_);
  }

  // They follow their tile's inputs.
  struct Outliers { uint32_t& count; Outlier* first; };
  Outliers outliers_of(Tile tile) const {
    auto* const count = reinterpret_cast<uint32_t*>(staged_from(tile.first) + tile.rows * groups_);
    return {*count, reinterpret_cast<Outlier*>(count + 1)};
  }

  LLM_INLINE Vec in_stored_order(const float* x, int at) const {
    const int left = matrix_.inputs - at;
    if (!matrix_.order) return load_first(x + at, left);
    float gathered[kLanes] = {};
    for (int i = 0; i < std::min(left, kLanes); ++i) gathered[i] = x[matrix_.order[at + i]];
    return load(gathered);
  }

  // Gives `take` each of a row's groups: normalised, in the stored order, and padded with zeros.
  template <class Take>
  void read_row(int row, Take take) const {
    const LinearInput& input = input_;
    const int size = matrix_.inputs;
    const size_t number = input.row_numbers ? input.row_numbers[row] : row;
    const float* x = input.values + number * (input.stride ? input.stride : size);
    const float scale = input.norm ? inverse_rms(x, size, input.epsilon) : 1;
    const auto read_groups = [&](int first, int end, auto fetch) {
      const float* const norm = input.norm;
      for (int group = first; group < end; ++group) {
        Vec values[kGroup / kLanes];
        LLM_UNROLL
        for (int v = 0; v < kGroup / kLanes; ++v) {
          const int at = group * kGroup + v * kLanes;
          values[v] = norm ? fetch(x, at) * scale * fetch(norm, at) : fetch(x, at);
        }
        // Other cores wrote much of it.
        const uintptr_t later = reinterpret_cast<uintptr_t>(x + group * kGroup) + kRowAheadBytes;
        prefetch(later), prefetch(later + kCacheLine);
        take(group, values);
      }
    };
    const int plain = matrix_.order ? 0 : size / kGroup;
    read_groups(0, plain, [](const float* from, int at) { return load(from + at); });
    read_groups(plain, groups_, [&](const float* from, int at) { return in_stored_order(from, at); });
  }

  void multiply_panel(int panel, int first_tile, int end_tile) const {
    const char* weights = static_cast<const char*>(matrix_.weights) + panel * format_.panel_bytes();
    const int passes_each = kPanel / kLanes / F::tile_vectors(ceil_div(input_.rows, tiles));
    const int passes = (end_tile - first_tile) * passes_each;
    // A single pass streams. Several passes fetch the next panel between them, a share each.
    const char* from = weights + (passes == 1 ? kStreamAheadBytes : format_.panel_bytes());
    Prefetcher ahead(from, passes);
    if (next_weights) {
      const char* end = weights + (results_.panels() - panel) * format_.panel_bytes();
      ahead.turn_at(end, format_.panel_bytes(), next_weights);
    }

    [[maybe_unused]] Workspace workspace;
    alignas(kCacheLine) float sums[kTileRows][kPanel];
    for (int index = first_tile; index < end_tile; ++index) {
      const Tile next = tile(index);
      const Inputs* const inputs = staged_from(next.first);
      results_.prefetch(panel, next.first, next.rows);
      if constexpr (kSumsInRegisters) {
        with_constant<kTileRows>(next.rows, [&](auto rows) {
          multiply_tile<decltype(rows)::value>(sums, weights, inputs, ahead);
        });
      } else {
        format_.multiply(workspace, sums, next.rows, weights, inputs, ahead);
      }
      if constexpr (kIsInteger<F>) {
        const Outliers list = outliers_of(next);
        if (list.count) format_.add_outliers(sums, weights, list.first, list.first + list.count);
      }
      if (input_.lora) input_.lora->expand(sums, panel, next.first, next.rows);
      results_.finish(sums, panel, next.first, next.rows);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void multiply_tile(float (*tile)[kPanel], const char* weights,
                                               const Inputs* inputs, Prefetcher& shared) const {
    constexpr int kVectors = F::tile_vectors(Rows);
    const F format = format_;
    Prefetcher ahead = shared;
    for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Vec sums[Rows][kVectors] = {};
      format.multiply(sums, weights, column, inputs, ahead);
      LLM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        LLM_UNROLL
        for (int v = 0; v < kVectors; ++v) store(tile[row] + column + v * kLanes, sums[row][v]);
      }
    }
    shared = ahead;
  }

  const F format_;
  const Matrix& matrix_;
  const LinearInput input_;
  const Results results_;
  const int groups_;
  size_t row_bytes_;
  int blocks_;
};

}  // namespace llm
