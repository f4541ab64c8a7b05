// How each weight format is stored and multiplied. A format is made from a Matrix, and gives:
//   Inputs       one row's activations for a group, and stage() to make them from floats
//   kTileRows    the most rows that it multiplies at once, and tile_vectors() the columns
//   panel_bytes  the size of one panel
//   multiply     sums[row] += inputs[row] x weights, always in the order of the inputs
//   weight       one value, to look up embeddings
// Integer formats stage a whole row at once, and keep its outliers apart. A format that names a
// Workspace multiplies any number of rows up to kTileRows, into memory.
#pragma once

#include "codebook_weights.h"
#include "float_weights.h"
#include "integer_weights.h"
#include "widened_weights.h"

#if defined(LLM_AMX)
#include "amx_float_weights.h"
#elif defined(LLM_AVX2)
#include "avx2_int8_weights.h"
#endif

namespace llm {

struct NoWorkspace {};

template <class F, class = void>
struct WorkspaceOf { using Type = NoWorkspace; };
template <class F>
struct WorkspaceOf<F, std::void_t<typename F::Workspace>> { using Type = typename F::Workspace; };

template <class F, class = void>
constexpr bool kIsInteger = false;
template <class F>
constexpr bool kIsInteger<F, std::void_t<decltype(&F::most_outliers)>> = true;

#if defined(LLM_AMX)
template <class F>
constexpr bool kIsOnAmx = std::is_same_v<F, AmxFloatWeights>;
#else
template <class F>
constexpr bool kIsOnAmx = false;
#endif

#if defined(LLM_AVX2)
template <bool Zeros>
using Int8Weights = Avx2Int8Weights<Zeros>;
#else
template <bool Zeros>
using Int8Weights = IntegerWeights<8, Zeros>;
#endif

template <class Body>
void with_weight_format(const Matrix& matrix, Body&& body) {
  switch (matrix.format) {
    case kFloat32: return body(FloatWeights<Plain<float>>(matrix));
#if defined(LLM_AMX)
    case kBfloat16: return body(AmxFloatWeights(matrix));
#else
    case kBfloat16: return body(FloatWeights<Paired>(matrix));
#endif
    case kFloat16: return body(FloatWeights<Plain<F16>>(matrix));
    case kInt8:
      return matrix.has_zeros ? body(Int8Weights<true>(matrix))
                              : body(Int8Weights<false>(matrix));
    case kInt4:
      return matrix.has_zeros ? body(IntegerWeights<4, true>(matrix))
                              : body(IntegerWeights<4, false>(matrix));
    case kE4M3:
    case kWidenedInt8: return body(WidenedWeights<ByteCodes>(matrix));
    case kWidenedCodes: return body(WidenedWeights<NibbleCodes>(matrix));
    case kRoundedCodes: return body(CodebookWeights(matrix));
    case kE8M0:
    case kBfloat16WithZero: return;
  }
}

}  // namespace llm
