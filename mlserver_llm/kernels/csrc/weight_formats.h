// How each weight format is stored and multiplied.
//
// A format works on one group of inputs at a time, which is where a quantized one keeps its
// scales. It gives:
//   Weights     a group of inputs by a panel of outputs
//   Inputs      one row's activations for a group, and stage() to make them from floats
//   accumulate  sums[row][vector] += inputs[row] x weights, always in the order of the inputs
//   weight      one value, to look up embeddings
#pragma once

#include "abi.h"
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

template <class T>
struct StagedAs {
  struct Inputs { T values[kGroup]; };

  static LLM_INLINE void stage(const Vec (&group)[kGroup / kLanes], Inputs& to) {
    LLM_UNROLL
    for (int v = 0; v < kGroup / kLanes; ++v) store(to.values + v * kLanes, group[v]);
  }
};

template <int Rows, int Vectors, class Inputs>
LLM_INLINE void add_products(Vec (&sums)[Rows][Vectors], const Vec (&weights)[Vectors],
                             const Inputs* inputs, int input) {
  LLM_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vec x = splat(inputs[row].values[input]);
    LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) add_product(sums[row][v], x, weights[v]);
  }
}

// float32 and float16.
template <class T>
struct Plain : StagedAs<float> {
  struct Weights { T values[kGroup][kPanel]; };

  template <int Rows, int Vectors>
  static LLM_INLINE void accumulate(Vec (&sums)[Rows][Vectors], const Weights& weights, int column,
                                    const Inputs* inputs, Prefetcher& ahead) {
    _Pragma("GCC unroll 2")
    for (int input = 0; input < kGroup; ++input) {
      ahead.advance<sizeof weights.values[0] / kCacheLine>();
      Vec w[Vectors];
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) w[v] = load(&weights.values[input][column + v * kLanes]);
      add_products(sums, w, inputs, input);
    }
  }

  static float weight(const Weights& weights, int input, int column) {
    return load(&weights.values[input][column - column % kLanes])[column % kLanes];
  }
};

// bfloat16, with two neighbouring inputs in each 32-bit lane.
struct PairedWeights {
  struct Weights { uint32_t pairs[kGroup / 2][kPanel]; };

  static float weight(const Weights& weights, int input, int column) {
    const uint32_t pair = weights.pairs[input / 2][column];
    const uint32_t bits = input % 2 ? pair & 0xffff0000 : pair << 16;
    return read<float>(&bits);
  }
};

#if defined(LLM_AVX512)

struct Paired : PairedWeights, StagedAs<Bf16> {
  template <int Rows, int Vectors>
  static LLM_INLINE void accumulate(Vec (&sums)[Rows][Vectors], const Weights& weights, int column,
                                    const Inputs* inputs, Prefetcher& ahead) {
    _Pragma("GCC unroll 2")
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      ahead.advance<sizeof weights.pairs[0] / kCacheLine>();
      __m512i w[Vectors];
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        w[v] = read<__m512i>(&weights.pairs[pair][column + v * kLanes]);
      }
      LLM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const __m512i x = _mm512_set1_epi32(read<int32_t>(&inputs[row].values[2 * pair]));
        LLM_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          sums[row][v] = _mm512_dpbf16_ps(sums[row][v], (__m512bh)w[v], (__m512bh)x);
        }
      }
    }
  }
};

#else

struct Paired : PairedWeights, StagedAs<float> {
  template <int Rows, int Vectors>
  static LLM_INLINE void accumulate(Vec (&sums)[Rows][Vectors], const Weights& weights, int column,
                                    const Inputs* inputs, Prefetcher& ahead) {
    _Pragma("GCC unroll 1")
    for (int pair = 0; pair < kGroup / 2; ++pair) {
      ahead.advance<sizeof weights.pairs[0] / kCacheLine>();
      const uint32_t* pairs = &weights.pairs[pair][column];
      Vec w[Vectors];
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) w[v] = (Vec)(read<Bits>(pairs + v * kLanes) << 16);
      add_products(sums, w, inputs, 2 * pair);
      // Read the pairs again: keeping them would push sums out of the registers.
      __asm__("" : "+r"(pairs));
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) w[v] = (Vec)(read<Bits>(pairs + v * kLanes) & 0xffff0000);
      add_products(sums, w, inputs, 2 * pair + 1);
    }
  }
};

#endif

template <class Body>
void with_weight_format(Format format, Body&& body) {
  switch (format) {
    case kFloat32: return body(Plain<float>{});
    case kBfloat16: return body(Paired{});
    case kFloat16: return body(Plain<F16>{});
  }
}

}  // namespace llm
