// 4-bit and 8-bit weights: weight = (code - zero) x scale. Without Zeros, zero is the middle code.
//
// A panel is a run of sections. Each has its columns' scales, then any zeros in the same format,
// then the codes of `groups_per_scale` groups as [word][column]. A word holds consecutive inputs,
// lowest bits first. With kBfloat16WithZero, each zero is in its scale's top four bits instead.
#pragma once

#include "abi.h"
#include "integer_inputs.h"
#include "prefetcher.h"

namespace llm {

// An activation that stayed a float, with the place of its weights in any panel.
struct Outlier {
  float value;
  uint32_t section, word;  // in bytes
  uint16_t shift, row;
};

template <int Width, bool Zeros>
class IntegerWeights {
 public:
  using Inputs = IntegerInputs<Width, Zeros>;

  // With AVX-512, both a group's integer sums and the running totals fit the registers.
  static constexpr int kTileRows = kLanes == 16 ? 6 : 4;
  static constexpr int tile_vectors(int rows) {
#if defined(LLM_NEON_DOT)
    return rows == 1 ? 8 : rows == 2 ? 4 : 2;
#else
    return rows == 1 && kLanes == 8 ? 4 : 2;
#endif
  }

  explicit IntegerWeights(const Matrix& matrix)
      : groups_(ceil_div(matrix.inputs, kGroup)), groups_per_scale_(matrix.groups_per_scale),
        scale_format_(matrix.scale_format),
        scales_bytes_(kPanel * (scale_format_ == kFloat32 ? 4 : 2)) {}

  size_t panel_bytes() const { return ceil_div(groups_, groups_per_scale_) * section_bytes(); }

  int most_outliers() const { return Width == 8 ? groups_ / kGroupsPerOutlier : 0; }

  // Stages row `row` of a tile of `rows` from `values`, which it spoils. Returns its outliers' end.
  Outlier* stage_row(float* values, int row, int rows, Inputs* tile, Outlier* outliers) const {
    const RowRounder rounder(values, groups_);
    if constexpr (Width == 8) {
      rounder.take_outliers([&](int input, float value) { *outliers++ = locate(input, value, row); });
    }
    rounder.round(tile + row, rows);
    return outliers;
  }

  template <int Rows, int Vectors>
  LLM_INLINE void multiply(Vec (&totals)[Rows][Vectors], const char* panel, int column,
                           const Inputs* inputs, Prefetcher& ahead) const {
    if constexpr (Rows >= kTileRows - 1) {
      if (ahead.is_slow()) return add_groups<kInLeaps>(totals, panel, column, inputs, ahead);
    }
    add_groups<(2 * Rows > kTileRows ? kByGroup : kByWord)>(totals, panel, column, inputs, ahead);
  }

  // One list serves the whole tile: the end of each row's own would be a branch too hard to foresee.
  void add_outliers(float (*sums)[kPanel], const char* panel, const Outlier* next,
                    const Outlier* end) const {
    for (const IntegerWeights format = *this; next < end; ++next) {
      const Outlier one = *next;
      LLM_UNROLL
      for (int column = 0; column < kPanel; column += kLanes) {
        float* const sum = sums[one.row] + column;
        store(sum, fma(format.weights(panel, one, column), splat(one.value), load(sum)));
      }
    }
  }

  float weight(const char* panel, int input, int column) const {
    return weights(panel, locate(input, 1, 0), column - column % kLanes)[column % kLanes];
  }

 protected:
  using D = Dot<Width>;
  static constexpr int kCodesPerWord = 32 / Width, kWords = kGroup / kCodesPerWord;
  static constexpr int kMiddle = 1 << (Width - 1);
  struct Codes { uint32_t words[kWords][kPanel]; };
  // How often the prefetcher is asked. The more rows, the less memory matters, and the more arithmetic.
  enum Fetches { kByWord, kByGroup, kInLeaps };

  bool zeros_in_scales() const { return Zeros && Width == 4 && scale_format_ == kBfloat16WithZero; }
  int header_bytes() const { return scales_bytes_ * (Zeros && !zeros_in_scales() ? 2 : 1); }
  size_t section_bytes() const { return header_bytes() + groups_per_scale_ * sizeof(Codes); }

  LLM_INLINE void read_header(const char* section, int column, Vec& scales, Vec& zeros) const {
    if (zeros_in_scales()) {
      const Bits both = load_shorts(reinterpret_cast<const uint16_t*>(section) + column);
      // Every bfloat16 from 2^-31 up to 2 starts with the bits 0011.
      scales = (Vec)((both << 16 & 0x0fff0000) | 0x30000000);
      zeros = to_floats((Ints)(both >> 12));
    } else {
      scales = header(section, column);
      zeros = Zeros ? header(section + scales_bytes_, column) : splat(kMiddle);
    }
  }

  LLM_INLINE Vec header(const char* values, int column) const {
    if (scale_format_ == kBfloat16) return load(reinterpret_cast<const Bf16*>(values) + column);
    if (scale_format_ == kFloat16) return load(reinterpret_cast<const F16*>(values) + column);
    return load(reinterpret_cast<const float*>(values) + column);
  }

  Outlier locate(unsigned input, float value, int row) const {
    const unsigned each = groups_per_scale_, number = input / kGroup / each;
    const uint32_t section = number * section_bytes();
    const uint32_t word = input / kCodesPerWord - number * each * kWords;
    return {value, section, section + header_bytes() + word * uint32_t(sizeof Codes::words[0]),
            uint16_t(input % kCodesPerWord * Width), uint16_t(row)};
  }

  // One input's weights, for a vector of columns.
  LLM_INLINE Vec weights(const char* panel, const Outlier& place, int column) const {
    const Bits words = read<Bits>(panel + place.word + column * sizeof(uint32_t));
    Vec scales, zeros;
    read_header(panel + place.section, column, scales, zeros);
    return (to_floats((Ints)(words >> place.shift & (2 * kMiddle - 1))) - zeros) * scales;
  }

  template <Fetches Pace, int Rows, int Vectors>
  LLM_INLINE void add_groups(Vec (&totals)[Rows][Vectors], const char* panel, int column,
                             const Inputs* inputs, Prefetcher& ahead) const {
    const char* section = panel;
    for (int left = groups_, left_in_section = 0; left > 0; --left, --left_in_section) {
      int lines = sizeof(Codes) / kCacheLine;
      if (left_in_section == 0) {
        section = panel;
        panel += header_bytes();
        if (Pace == kByGroup) lines += unsigned(header_bytes()) / kCacheLine;
        if (Pace == kInLeaps) ahead.skip(unsigned(header_bytes()) / kCacheLine);
        if (Pace == kByWord) {
          ahead.advance<1>();
          if (header_bytes() > kCacheLine) ahead.advance<1>();
          if (Zeros && scale_format_ == kFloat32) ahead.advance<2>();
        }
        left_in_section = groups_per_scale_;
      }
      if (Pace == kByGroup) ahead.pass(lines);
      typename D::Sum sums[Rows][Vectors];
      dot<Pace>(sums, *reinterpret_cast<const Codes*>(panel), column, inputs, ahead);
      // Stops the compiler from loading the scales early, which would spill sums.
      __asm__ volatile("" ::: "memory");
      scale_and_add(totals, sums, section, column, inputs);
      panel += sizeof(Codes);
      inputs += Rows;
    }
  }

  template <Fetches Pace, class Sum, int Rows, int Vectors>
  static LLM_INLINE void dot(Sum (&sums)[Rows][Vectors], const Codes& codes, int column,
                             const Inputs* inputs, Prefetcher& ahead) {
    LLM_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] = D::begin(inputs[row].start);
    }
    // Unrolled whole: GCC spills sums that are carried round a loop.
    LLM_UNROLL
    for (int word = 0; word < kWords; ++word) {
      constexpr int kLines = sizeof codes.words[0] / kCacheLine;
      if (Pace == kByWord) ahead.advance<kLines>();
      if (Pace == kInLeaps && word * kLines % Prefetcher::kLeap == 0) ahead.leap();
      LLM_UNROLL
      for (int part = 0; part < kCodesPerWord / D::kStep; ++part) {
        typename D::Codes w[Vectors];
        LLM_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Bits words = read<Bits>(&codes.words[word][column + v * kLanes]);
          w[v] = D::unpack(codes_of<Width, D::kStep>(words, part));
        }
        LLM_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const int first = word * kCodesPerWord + part * D::kStep;
          LLM_UNROLL
          for (int v = 0; v < Vectors; ++v) D::add(sums[row][v], w[v], inputs[row].values, first);
        }
      }
    }
  }

  template <class Sum, int Rows, int Vectors>
  LLM_INLINE void scale_and_add(Vec (&totals)[Rows][Vectors], Sum (&sums)[Rows][Vectors],
                                const char* section, int column, const Inputs* inputs) const {
    Vec scales[Vectors], zeros[Vectors];
    LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) read_header(section, column + v * kLanes, scales[v], zeros[v]);
    LLM_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec sum = inputs[row].scaled(D::end(sums[row][v], inputs[row].start), zeros[v]);
        totals[row][v] = fma(sum, scales[v], totals[row][v]);
      }
    }
  }

  const int groups_, groups_per_scale_;
  const Format scale_format_;
  const int scales_bytes_;
};

}  // namespace llm
