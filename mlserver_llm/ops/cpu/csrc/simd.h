// A vector of floats, and the few operations on it that differ between instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(LLM_AVX512) || defined(LLM_AVX2)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LLM_INLINE inline __attribute__((always_inline))
#define LLM_UNROLL _Pragma("GCC unroll 32")

namespace llm {

#if defined(LLM_AVX512)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(LLM_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif
constexpr int kCacheLine = 64;
// Whether fma() rounds once.
#if defined(LLM_AVX512) || defined(LLM_AVX2) || defined(__aarch64__)
constexpr bool kFuses = true;
#else
constexpr bool kFuses = false;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));

struct Bf16 { uint16_t bits; };
struct F16 { uint16_t bits; };

template <class T>
LLM_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

LLM_INLINE Vec splat(float x) { return x - Vec{}; }
LLM_INLINE Vec load(const float* from) { return read<Vec>(from); }
LLM_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

template <class Mask>
LLM_INLINE Vec select(Mask mask, Vec yes, Vec no) {
  return (Vec)(((Bits)mask & (Bits)yes) | (~(Bits)mask & (Bits)no));
}

template <class Half>
LLM_INLINE void store_shorts(Half* to, Bits x) {
  const Shorts narrow = __builtin_convertvector(x, Shorts);
  std::memcpy(to, &narrow, sizeof narrow);
}

#if defined(LLM_AVX512)

LLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LLM_INLINE Bits load_shorts(const void* from) {
  return (Bits)_mm512_cvtepu16_epi32(read<__m256i>(from));
}
LLM_INLINE Vec load(const F16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
LLM_INLINE void store(F16* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(LLM_AVX2)

LLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LLM_INLINE Bits load_shorts(const void* from) {
  return (Bits)_mm256_cvtepu16_epi32(read<__m128i>(from));
}
LLM_INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
LLM_INLINE void store(F16* to, Vec x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__aarch64__)

LLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
LLM_INLINE Bits load_shorts(const void* from) { return vmovl_u16(read<uint16x4_t>(from)); }
LLM_INLINE Vec load(const F16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
LLM_INLINE void store(F16* to, Vec x) {
  const float16x4_t narrow = vcvt_f16_f32(x);
  std::memcpy(to, &narrow, sizeof narrow);
}

#else

LLM_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
LLM_INLINE Bits load_shorts(const void* from) {
  return __builtin_convertvector(read<Shorts>(from), Bits);
}
LLM_INLINE Vec load(const F16* from) {
  const Bits half = load_shorts(from), magnitude = half & 0x7fff;
  const Vec rebased = (Vec)(magnitude << 13) * 0x1p112f;
  const Bits not_finite = (Bits)(magnitude >= 0x7c00) & 0x7f800000;
  return (Vec)((Bits)rebased | not_finite | (half & 0x8000) << 16);
}
LLM_INLINE void store(F16* to, Vec x) {
  const Bits magnitude = (Bits)x & 0x7fffffff;
  // Beside one half, a float's last place is a float16 subnormal's, so the addition rounds.
  const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits not_finite = 0x7c00 | ((Bits)(magnitude > 0x7f800000) & 0x200);
  Vec half = select((Vec)magnitude < 0x1p-14f, (Vec)subnormal, (Vec)normal);
  half = select(magnitude >= 0x47800000, (Vec)not_finite, half);
  store_shorts(to, (Bits)half | ((Bits)x >> 16 & 0x8000));
}

#endif

// Stops the compiler from moving the work on `x` past that on other such vectors.
LLM_INLINE void keep_in_order([[maybe_unused]] Vec& x) {
#if defined(LLM_AVX512) || defined(LLM_AVX2)
  __asm__ volatile("" : "+v"(x));
#endif
}

LLM_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(LLM_AVX2)
  // As assembly: a full tile leaves no register for the compiler's shuffling of its sums.
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

LLM_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

LLM_INLINE Ints load_bytes(const int8_t* from) {
#if defined(LLM_AVX512)
  return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif defined(LLM_AVX2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

// Adding this leaves the nearest whole number in a float's low bits.
constexpr float kRounder = 0x1.8p23f;

// For |x| < 2^22. Unlike a cast, it is defined for a NaN too.
LLM_INLINE int32_t nearest(float x) {
  const float shifted = x + kRounder;
  return int32_t(read<uint32_t>(&shifted) - read<uint32_t>(&kRounder));
}

LLM_INLINE Vec load(const Bf16* from) { return (Vec)(load_shorts(from) << 16); }
LLM_INLINE void store(Bf16* to, Vec x) {
#if defined(LLM_BF16_DOT)
  _mm256_storeu_si256((__m256i*)to, (__m256i)_mm512_cvtneps_pbh(x));
#else
  const Bits nearest_even = (Bits)x + 0x7fff + ((Bits)x >> 16 & 1);
  store_shorts(to, (Bits)select(x == x, (Vec)nearest_even, x) >> 16);
#endif
}

// Each lane of `pairs` holds two bfloat16 values, the first in its low half.
LLM_INLINE Vec half_of(Bits pairs, bool second) {
#if defined(LLM_AVX2)
  // The mask stays in memory, since a full tile has no register for it.
  static constexpr Bits kHigh = Bits{} + 0xffff0000;
  if (second) {
    __asm__("vpand %1, %0, %0" : "+x"(pairs) : "m"(kHigh));
    return (Vec)pairs;
  }
#endif
  return (Vec)(second ? pairs & 0xffff0000 : pairs << 16);
}

#if defined(LLM_BF16_DOT)
LLM_INLINE void add_pair_products(Vec& sum, const Bf16* two, Bits pairs) {
  sum = _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)_mm512_set1_epi32(read<int32_t>(two)));
}
#endif

// The first `count` lanes from memory; the rest are zero.
LLM_INLINE Vec load_first(const float* from, int count) {
  if (count >= kLanes) return load(from);
  Vec x{};
  if (count > 0) std::memcpy(&x, from, count * sizeof(float));
  return x;
}

LLM_INLINE void store_first(float* to, Vec x, int count) {
  if (count >= kLanes) return store(to, x);
  if (count > 0) std::memcpy(to, &x, count * sizeof(float));
}

LLM_INLINE Vec max(Vec a, Vec b) {
#if defined(LLM_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(LLM_AVX2)
  return _mm256_max_ps(a, b);
#else
  return select(a > b, a, b);
#endif
}

template <class Combine>
LLM_INLINE float fold_lanes(Vec x, Combine combine) {
#if defined(LLM_AVX512)
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0x4e));
  x = combine(x, _mm512_shuffle_f32x4(x, x, 0xb1));
  x = combine(x, _mm512_permute_ps(x, 0x4e));
  return combine(x, _mm512_permute_ps(x, 0xb1))[0];
#elif defined(LLM_AVX2)
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, _mm256_permute_ps(x, 0xb1))[0];
#else
  x = combine(x, Vec{x[2], x[3], x[0], x[1]});
  return combine(x, Vec{x[1], x[0], x[3], x[2]})[0];
#endif
}

LLM_INLINE float sum_lanes(Vec x) { return fold_lanes(x, [](Vec a, Vec b) { return a + b; }); }
LLM_INLINE float max_lane(Vec x) { return fold_lanes(x, [](Vec a, Vec b) { return max(a, b); }); }

// The even lanes of `a` and then of `b`, or the odd ones.
template <int Odd, int... Lane>
LLM_INLINE Ints every_second(Ints a, Ints b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * Lane + Odd)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * Lane + Odd)...});
#endif
}

// Lane i of the result combines all lanes of `vector(i)`. It is far cheaper than folding each alone.
template <int Count = kLanes, class Vector, class Combine>
LLM_INLINE Ints fold_each(Vector vector, Combine combine, int first = 0) {
  if constexpr (Count == 1) {
    return vector(first);
  } else {
    constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
    const Ints a = fold_each<Count / 2>(vector, combine, first);
    const Ints b = fold_each<Count / 2>(vector, combine, first + Count / 2);
    return combine(every_second<0>(a, b, kEach), every_second<1>(a, b, kEach));
  }
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls `body` with `count` (1 to Most) as a constant, so that tiles can live in registers.
template <int Most, class Body>
LLM_INLINE void with_constant(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

}  // namespace llm
