// Sums of unsigned codes times int8 activations. They are exact on every CPU.
//
// Dot<Width> gives:
//   Value    how a staged activation is kept
//   kStep    how many codes to a lane add() takes: a word's, or every second of them
//   kOffset  what it takes off each code
//   unpack   those codes, made ready for add()
//   begin, add, end  a sum of at most one group's products, on top of `start`. add() takes a
//            group's activations, and the place of the first that it multiplies. end() gives
//            the sum's bits as a float's: see IntegerInputs::start
// On AVX2, Dot<8> has only Value and kOffset of these: see its own comment.
#pragma once

#include "matrix.h"
#include "neon_dot.h"
#include "simd.h"

namespace llm {

// Whether Dot<Width> has flip(), which each staged group must pass through.
#if defined(LLM_AVX2)
template <int Width>
constexpr bool kFlips = Width == 8;
#else
template <int Width>
constexpr bool kFlips = false;
#endif

// A word's codes, or its even or odd ones, each in a field of its own.
template <int Width, int Step>
LLM_INLINE Bits codes_of(Bits words, int part) {
  using Halves = uint16_t __attribute__((vector_size(sizeof words)));
  if (Width * Step == 32) return words;
  if (Width == 8 && part) return (Bits)((Halves)words >> 8);
  return words >> Width * part & (Width == 4 ? 0x0f0f0f0f : 0x00ff00ff);
}

// Stores whole numbers, given with kRounder added, at `first` in a group's activations. Where a word
// is taken in two steps, its even inputs go before its odd ones.
template <int Width, class Value>
LLM_INLINE void store_activations(Value* group, int first, Vec shifted) {
#if defined(LLM_AVX512) || defined(LLM_AVX2)
#if defined(LLM_AVX512)
  if constexpr (sizeof(Value) == 2) {
    const __m512i evens_first = _mm512_shuffle_epi32((__m512i)shifted, _MM_PERM_DBCA);
    return store_shorts(group + first, (Bits)evens_first);
  }
  __m128i bytes = _mm512_cvtepi32_epi8((__m512i)shifted);
#else
  const __m256i fours = _mm256_shuffle_epi8((__m256i)shifted, _mm256_set1_epi32(0x0c080400));
  __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
#endif
  const __m128i evens_first = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  if (Width == 4) bytes = _mm_shuffle_epi8(bytes, evens_first);
  std::memcpy(group + first, &bytes, kLanes);
#elif defined(LLM_NEON_DOT)
  const uint8x8_t picks = Width == 8 ? uint8x8_t{0, 4, 8, 12} : uint8x8_t{0, 8, 4, 12};
  const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)shifted, picks);
  if (Width == 8) return (void)std::memcpy(group + first, &bytes, 4);
  for (int odd = 0; odd < 2; ++odd) {
    const uint16_t two = ((uint16x4_t)bytes)[odd];
    std::memcpy(group + first / 8 * 8 + odd * 4 + first % 8 / 2, &two, sizeof two);
  }
#else
  for (int i = first; i < first + kLanes; ++i) {
    group[Width == 8 ? i : i / 8 * 8 + i % 2 * 4 + i % 8 / 2] = shifted[i - first] - kRounder;
  }
#endif
}

#if defined(LLM_BYTE_DOT)

template <int Width>
struct Dot {
  using Value = int8_t;
  using Codes = __m512i;
  using Sum = __m512i;
  static constexpr int kStep = 4, kOffset = 0;

  static LLM_INLINE Codes unpack(Bits bytes) { return (Codes)bytes; }
  static LLM_INLINE Sum begin(int32_t start) { return _mm512_set1_epi32(start); }
  static LLM_INLINE void add(Sum& sum, Codes codes, const Value* x, int first) {
    // As assembly, since compilers copy the intrinsic's accumulator at every use.
#if defined(LLM_AMX)
    // These cores have loads to spare, and with both of their threads busy, no instructions.
    const auto& four = *reinterpret_cast<const Value(*)[4]>(x + first);
    __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(four));
#else
    const __m512i four = _mm512_set1_epi32(read<int32_t>(x + first));
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(four));
#endif
  }
  static LLM_INLINE Vec end(Sum sum, int32_t) { return (Vec)sum; }
};

#elif defined(LLM_AVX512)

template <int Width>
struct Dot;

// A group's sums fit 16 bits: 16 x 15 x 127.
template <>
struct Dot<4> {
  using Value = int8_t;
  using Codes = __m512i;
  using Sum = __m512i;
  static constexpr int kStep = 4, kOffset = 0;

  static LLM_INLINE Codes unpack(Bits bytes) { return (Codes)bytes; }
  static LLM_INLINE Sum begin(int32_t) { return _mm512_setzero_si512(); }
  static LLM_INLINE void add(Sum& sum, Codes codes, const Value* x, int first) {
    const __m512i four = _mm512_set1_epi32(read<int32_t>(x + first));
    sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(codes, four));
    __asm__ volatile("" : "+v"(sum));
  }
  static LLM_INLINE Vec end(Sum sum, int32_t start) {
    return (Vec)((Ints)_mm512_madd_epi16(sum, _mm512_set1_epi16(1)) + start);
  }
};

// Two products of unsigned bytes could overflow 16 bits, so both sides are widened.
template <>
struct Dot<8> {
  using Value = int16_t;
  using Codes = __m512i;
  using Sum = __m512i;
  static constexpr int kStep = 2, kOffset = 0;

  static LLM_INLINE Codes unpack(Bits shorts) { return (Codes)shorts; }
  static LLM_INLINE Sum begin(int32_t start) { return _mm512_set1_epi32(start); }
  static LLM_INLINE void add(Sum& sum, Codes codes, const Value* x, int first) {
    const __m512i two = _mm512_set1_epi32(read<int32_t>(x + first));
    sum = _mm512_add_epi32(sum, _mm512_madd_epi16(codes, two));
    __asm__ volatile("" : "+v"(sum));
  }
  static LLM_INLINE Vec end(Sum sum, int32_t) { return (Vec)sum; }
};

#elif defined(LLM_AVX2)

template <int Width>
struct Dot;

// A group's sums fit 16 bits: 16 x 15 x 127.
template <>
struct Dot<4> {
  using Value = int8_t;
  using Codes = __m256i;
  using Sum = __m256i;
  static constexpr int kStep = 4, kOffset = 0;

  static LLM_INLINE Codes unpack(Bits bytes) { return (Codes)bytes; }
  static LLM_INLINE Sum begin(int32_t) { return _mm256_setzero_si256(); }
  static LLM_INLINE void add(Sum& sum, Codes codes, const Value* x, int first) {
    const __m256i four = _mm256_set1_epi32(read<int32_t>(x + first));
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, four));
    __asm__ volatile("" : "+x"(sum));
  }
  static LLM_INLINE Vec end(Sum sum, int32_t start) {
    return (Vec)((Ints)_mm256_madd_epi16(sum, _mm256_set1_epi16(1)) + start);
  }
};

// Two products of unsigned bytes could overflow 16 bits, but not if their signs differ. So flip()
// gives each pair of activations one of each sign, and add() complements the codes of those that
// were negated: (255 - code)(-x) = code x - 255 x. It serves Avx2Int8Weights, a whole word at a time.
template <>
struct Dot<8> {
  using Value = int8_t;
  static constexpr int kOffset = 0;

  // Puts a mask of the negated ones after the group. The result's lanes add up to what sums will lack.
  static LLM_INLINE Ints flip(Value* group) {
    const __m256i given = read<__m256i>(group), plus_minus = _mm256_set1_epi16(int16_t(0xff01));
    const __m256i flipped = _mm256_sign_epi8(_mm256_abs_epi8(given), plus_minus);
    const __m256i mask = ~_mm256_cmpeq_epi8(given, flipped);
    std::memcpy(group, &flipped, kGroup), std::memcpy(group + kGroup, &mask, kGroup);
    return (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(mask, given), _mm256_set1_epi16(1));
  }

  template <int Vectors>
  static LLM_INLINE void add(Ints (&sums)[Vectors], const uint32_t* words, const Value* x, int first) {
    const __m256i four = _mm256_set1_epi32(read<int32_t>(x + first));
    const __m256i mask = _mm256_set1_epi32(read<int32_t>(x + kGroup + first));
    __m256i terms[Vectors];
    // All vectors take one stage before any takes the next, which spreads best over the units.
    const auto stage = [](auto& results, auto result) __attribute__((always_inline)) {
      LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        results[v] = result(v);
        __asm__ volatile("" : "+x"(results[v]));
      }
    };
    stage(terms, [&](int v) { return read<__m256i>(words + v * kLanes) ^ mask; });
    stage(terms, [&](int v) { return _mm256_maddubs_epi16(terms[v], four); });
    stage(terms, [&](int v) { return _mm256_madd_epi16(terms[v], _mm256_set1_epi16(1)); });
    stage(sums, [&](int v) { return sums[v] + (Ints)terms[v]; });
  }
};

#elif defined(LLM_NEON_DOT)

// Both sides are signed, so 8-bit codes are centred on zero.
template <int Width>
struct Dot {
  using Value = int8_t;
  using Codes = int8x16_t;
  using Sum = Ints;
  static constexpr int kStep = 4, kOffset = Width == 8 ? 128 : 0;

  static LLM_INLINE Codes unpack(Bits bytes) { return (Codes)(bytes ^ kOffset * 0x01010101u); }
  static LLM_INLINE Sum begin(int32_t start) { return vdupq_n_s32(start); }
  static LLM_INLINE void add(Sum& sum, Codes codes, const Value* x, int first) {
    add_byte_products(sum, codes, x, first);
  }
  static LLM_INLINE Vec end(Sum sum, int32_t) { return (Vec)sum; }
};

#else

// In floats, which hold a group's sums exactly: they stay below 2^24.
template <int Width>
struct Dot {
  using Value = float;
  struct Codes { Vec byte[4]; };
  using Sum = Vec;
  static constexpr int kStep = 4, kOffset = 0;

  static LLM_INLINE Codes unpack(Bits bytes) {
    Codes codes;
    LLM_UNROLL
    for (int i = 0; i < 4; ++i) codes.byte[i] = to_floats((Ints)(bytes >> 8 * i & 255));
    return codes;
  }
  static LLM_INLINE Sum begin(int32_t start) { return splat(read<float>(&start)); }
  static LLM_INLINE void add(Sum& sum, const Codes& codes, const Value* x, int first) {
    LLM_UNROLL
    for (int i = 0; i < 4; ++i) sum = fma(codes.byte[i], splat(x[first + i]), sum);
  }
  static LLM_INLINE Vec end(Sum sum, int32_t) { return sum; }
};

#endif

}  // namespace llm
