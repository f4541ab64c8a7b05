// bfloat16 weights on AMX. It adds in an order of its own, so it takes even a single row.
#pragma once

#include <algorithm>

#include "amx.h"
#include "float_weights.h"

namespace llm {

class AmxFloatWeights : public FloatWeights<Paired> {
 public:
  using FloatWeights::FloatWeights;
  using Workspace = Amx;
  static constexpr int kTileRows = 2 * Amx::kRows;
  static constexpr int tile_vectors(int) { return kPanel / kLanes; }

  // Registers 0 to 3 have the sums, 4 and 5 the upper and lower rows, 6 and 7 the panel's halves.
  void multiply(Amx& amx, float (*sums)[kPanel], int rows, const char* panel, const Inputs* inputs,
                Prefetcher& shared) const {
    const int upper = std::min(rows, Amx::kRows), lower = rows - upper;
    amx.shape(rows, [&](Amx::Shapes& shapes) {
      shapes.set(0, 2, upper, Amx::kRowBytes), shapes.set(4, 5, upper, Amx::kRowBytes);
      shapes.set(2, 4, lower, Amx::kRowBytes), shapes.set(5, 6, lower, Amx::kRowBytes);
      shapes.set(6, 8, kGroup / 2, Amx::kRowBytes);
    });
    Prefetcher ahead = shared;
    Amx::zero<0>(), Amx::zero<1>();
    if (lower) Amx::zero<2>(), Amx::zero<3>();
    const auto* weights = reinterpret_cast<const Paired::Weights*>(panel);
    for (int left = groups_; left > 0; --left, ++weights, inputs += rows) {
      ahead.pass(sizeof *weights / kCacheLine);
      Amx::load<4>(inputs, sizeof *inputs);
      Amx::load<6>(weights->pairs[0], sizeof weights->pairs[0]);
      Amx::add_pair_products<0, 4, 6>();
      Amx::load<7>(weights->pairs[0] + kLanes, sizeof weights->pairs[0]);
      Amx::add_pair_products<1, 4, 7>();
      if (!lower) continue;
      Amx::load<5>(inputs + upper, sizeof *inputs);
      Amx::add_pair_products<2, 5, 6>();
      Amx::add_pair_products<3, 5, 7>();
    }
    shared = ahead;
    Amx::store<0>(sums[0], sizeof *sums), Amx::store<1>(sums[0] + kLanes, sizeof *sums);
    if (!lower) return;
    Amx::store<2>(sums[upper], sizeof *sums), Amx::store<3>(sums[upper] + kLanes, sizeof *sums);
  }
};

}  // namespace llm
