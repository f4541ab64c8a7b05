// 8-bit weights on AVX2, which has too few registers for both a group's sums and the running totals.
// So the totals stay in memory, and the rows take turns at a group while it is in the L1 cache.
#pragma once

#include "integer_weights.h"

namespace llm {

template <bool Zeros>
class Avx2Int8Weights : public IntegerWeights<8, Zeros> {
  using Base = IntegerWeights<8, Zeros>;
  using Codes = typename Base::Codes;
  static constexpr int kVectors = kPanel / kLanes;

 public:
  using Inputs = typename Base::Inputs;
  struct Workspace { Vec scales[kVectors], zeros[kVectors]; };  // of the section at hand

  static constexpr int kTileRows = 16;
  static constexpr int tile_vectors(int) { return kVectors; }

  using Base::Base;

  __attribute__((noinline)) void multiply(Workspace& section, float (*totals)[kPanel], int rows,
                                          const char* panel, const Inputs* inputs,
                                          Prefetcher& shared) const {
    const Avx2Int8Weights format = *this;
    Prefetcher ahead = shared;  // copies can stay in registers
    clear(totals, rows);
    for (int left = format.groups_, left_in_section = 0; left > 0; --left, --left_in_section) {
      int header_lines = 0;
      if (left_in_section == 0) {
        LLM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          format.read_header(panel, v * kLanes, section.scales[v], section.zeros[v]);
        }
        panel += format.header_bytes();
        header_lines = unsigned(format.header_bytes()) / kCacheLine;
        left_in_section = format.groups_per_scale_;
      }
      const Codes& codes = *reinterpret_cast<const Codes*>(panel);
      int row = 0;
      if (rows <= kMostRowsBoundByMemory) {
        for (int line = 0; line < header_lines; ++line) ahead.advance<1>();
        add_group<1>(totals, codes, section, inputs, [&] { ahead.advance<kWordLines>(); });
        row = 1;
      } else {
        ahead.pass(header_lines + Base::kWords * kWordLines);
      }
      for (; row + 2 <= rows; row += 2) add_group<2>(totals + row, codes, section, inputs + row, [] {});
      if (row < rows) add_group<1>(totals + row, codes, section, inputs + row, [] {});
      panel += sizeof(Codes);
      inputs += rows;
    }
    shared = ahead;
  }

 private:
  static constexpr int kMostRowsBoundByMemory = 3, kWordLines = sizeof Codes::words[0] / kCacheLine;

  static LLM_INLINE void clear(float (*totals)[kPanel], int rows) {
    Vec zero{};
    keep_in_order(zero);  // or this becomes a memset, which is slow to start
    for (int row = 0; row < rows; ++row) {
      LLM_UNROLL
      for (int column = 0; column < kPanel; column += kLanes) store(totals[row] + column, zero);
    }
  }

  template <int Rows, class Fetch>
  static LLM_INLINE void add_group(float (*totals)[kPanel], const Codes& codes, const Workspace& section,
                                   const Inputs* inputs, Fetch fetch) {
    Ints sums[Rows][kVectors];
    LLM_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LLM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Ints{} + inputs[row].start;
    }
    LLM_UNROLL
    for (int word = 0; word < Base::kWords; ++word) {
      fetch();
      LLM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        // Each row reads the codes again: keeping them would push sums out of the registers.
        __asm__ volatile("" ::: "memory");
        Dot<8>::add(sums[row], codes.words[word], inputs[row].values, 4 * word);
      }
    }
    LLM_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Vec sum[kVectors];
      LLM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec scaled = inputs[row].scaled((Vec)sums[row][v], section.zeros[v]);
        sum[v] = fma(scaled, section.scales[v], load(totals[row] + v * kLanes));
      }
      LLM_UNROLL
      for (int v = 0; v < kVectors; ++v) store(totals[row] + v * kLanes, sum[v]);
    }
  }
};

}  // namespace llm
