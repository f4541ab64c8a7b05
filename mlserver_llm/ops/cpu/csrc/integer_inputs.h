// Rounds activations to int8, for integer weights.
//
// Each row and group has a scale, so an outlier harms only its own group, and no other row. Beside
// 8-bit weights that harm would still be most of the error, so there a row's few largest
// activations stay floats.
#pragma once

#include <algorithm>
#include <cmath>
#include <utility>

#include "integer_dot.h"
#include "matrix.h"

namespace llm {

// A group loses its peak if its rounding error has this many times the variance of the row's
// average group. Models have about one such peak in 20 groups.
constexpr int kOutlierVariance = 6, kGroupsPerOutlier = 6;

// One row's activations for a group.
template <int Width, bool Zeros>
struct IntegerInputs {
  typename Dot<Width>::Value values[kFlips<Width> ? 2 * kGroup : kGroup];
  // What a sum starts from. It corrects for offsets that all columns share, and it has kRounder's
  // bits, so that the finished sum is a float already: kRounder more than its value.
  int32_t start;
  float scale, negated_rounder, negated_sum;  // the last two are scaled

  // `scale` has 22 bits, so `negated_rounder` is exact, and this rounds once.
  LLM_INLINE Vec scaled(Vec sum, Vec zeros) const {
    const Vec x = kFuses ? fma(sum, splat(scale), splat(negated_rounder)) : (sum - kRounder) * scale;
    return Zeros ? fma(zeros, splat(negated_sum), x) : x;
  }
};

// Rounds a row of whole groups. It works in the memory after the row, up to room() floats in all.
class RowRounder {
 public:
  static constexpr size_t room(int groups) {
    return size_t(groups) * kGroup + 2 * round_up(groups, kLanes);
  }

  RowRounder(float* row, int groups)
      : row_(row), peaks_(row + size_t(groups) * kGroup), groups_(groups) {
    for (int first = 0; first < groups; first += kLanes) {
      const auto sizes = [&](int i) { return first + i < groups ? sizes_of(first + i) : Ints{}; };
      store(peaks_ + first, (Vec)fold_each(sizes, larger));
    }
  }

  // Zeroes the peaks of the coarsest groups, and gives each to `keep(input, value)`.
  template <class Keep>
  void take_outliers(Keep keep) const {
    int32_t* const coarse = reinterpret_cast<int32_t*>(peaks_ + round_up(groups_, kLanes));
    // Those that go lower the average, which may lay others bare.
    for (int left = groups_ / kGroupsPerOutlier; left > 0;) {
      Vec squares{}, highest{};
      for (int first = 0; first < groups_; first += kLanes) {
        const Vec peaks = load(peaks_ + first);
        squares = fma(peaks, peaks, squares), highest = max(highest, peaks);
      }
      const float bound = std::sqrt(sum_lanes(squares) * kOutlierVariance / groups_);
      if (!(max_lane(highest) > bound)) return;
      // Listed first, and with no branch, so that the CPU can work on several at once.
      int count = 0;
      for (int group = 0; group < groups_; ++group) {
        coarse[count] = group;
        count += peaks_[group] > bound;
      }
      for (int i = 0; i < count && left > 0; ++i, --left) {
        const int input = take_peak(coarse[i]);
        keep(input, std::exchange(row_[input], 0));
      }
    }
  }

  // A group's Inputs go `stride` after those of the group before.
  template <int Width, bool Zeros>
  void round(IntegerInputs<Width, Zeros>* to, size_t stride) const {
    constexpr int kShared = Dot<Width>::kOffset - (Zeros ? 0 : 1 << (Width - 1));
    const uint32_t rounder = read<uint32_t>(&kRounder);
    for (int first = 0; first < groups_; first += kLanes, to += kLanes * stride) {
      const int count = std::min(kLanes, groups_ - first);
      const Vec peaks = load(peaks_ + first);
      float inverses[kLanes];
      store(inverses, select(peaks > 0x1p-100f, 127 / peaks, Vec{}));
      const auto round_group = [&](int i) __attribute__((always_inline)) {
        Bits sums{};
        if (i >= count) return Ints{};
        LLM_UNROLL
        for (int at = 0; at < kGroup; at += kLanes) {
          const Vec shifted = load(row_ + (first + i) * kGroup + at) * inverses[i] + kRounder;
          store_activations<Width>(to[i * stride].values, at, shifted);
          sums += (Bits)shifted;
        }
        return (Ints)sums;
      };
      const auto add = [](Ints a, Ints b) { return (Ints)((Bits)a + (Bits)b); };
      const Bits sums = (Bits)fold_each(round_group, add) - kGroup * rounder;
      Bits starts = sums * uint32_t(kShared) + rounder;
      if constexpr (kFlips<Width>) {
        const auto flip = [&](int i) { return i < count ? Dot<Width>::flip(to[i * stride].values) : Ints{}; };
        starts += (Bits)fold_each(flip, add);
      }
      const Vec scales = (Vec)((Bits)(peaks / 127) & ~3u);
      const Vec negated_rounders = scales * -kRounder, negated_sums = -scales * to_floats((Ints)sums);
      for (int i = 0; i < count; ++i) {
        auto& one = to[i * stride];
        one.start = starts[i], one.scale = scales[i], one.negated_rounder = negated_rounders[i];
        if (Zeros) one.negated_sum = negated_sums[i];
      }
    }
  }

 private:
  // Sizes are compared by their bits, among which a NaN is the largest. So it reaches the result.
  static LLM_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
  LLM_INLINE Ints sizes_at(int input) const { return read<Ints>(row_ + input) & 0x7fffffff; }

  LLM_INLINE Ints sizes_of(int group) const {
    Ints sizes = sizes_at(group * kGroup);
    LLM_UNROLL
    for (int at = kLanes; at < kGroup; at += kLanes) sizes = larger(sizes, sizes_at(group * kGroup + at));
    return sizes;
  }

  // Returns the input that has a group's peak, and makes the next largest its peak.
  int take_peak(int group) const {
    Vec lanes, places{}, rest{};
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    const auto sizes = [&](int at) { return (Vec)sizes_at(group * kGroup + at); };
    LLM_UNROLL
    for (int at = 0; at < kGroup; at += kLanes) {
      places = select(sizes(at) == peaks_[group], lanes + float(at), places);
    }
    const float place = max_lane(places);
    LLM_UNROLL
    for (int at = 0; at < kGroup; at += kLanes) {
      rest = max(rest, select(lanes + float(at) == place, Vec{}, sizes(at)));
    }
    peaks_[group] = max_lane(rest);
    return group * kGroup + int(place);
  }

  float *const row_, *const peaks_;
  const int groups_;
};

}  // namespace llm
