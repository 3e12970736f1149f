// The epilogue that summarises rows, and may store their exponentials or logits. A logit costs it a
// maximum, a multiply-add, an exponential and a sum. The rare rows that need more branch for it.
#pragma once

#include "cuda/gemm/fragment.cuh"

namespace flashloss::cuda::hopper {

template <bool kCapped, bool kStats>
class SoftmaxEpilogue : public Fragment {
 public:
  using Fragment::Fragment;

  struct TokenFacts {
    int target_column;
    float hint;
  };

  static __device__ __forceinline__ TokenFacts facts(const Call&, const Workspace& workspace,
                                                     int token) {
    return {workspace.target_columns[token], workspace.hints[token]};
  }

  __device__ __forceinline__ void run(const OrientedScaling& scaling, const TokenFacts& facts,
                                      int first_lane, const CUtensorMap& matrix, uint32_t buffer) {
    add_bias();
    if (call_.output == LogitsGemmCall::Output::kLogits) store_logits();
    orient(scaling);
    if ((tile_ + 1) * kTileClasses > call_.classes) {
      for_each(
          [&](int, int column, float& x) { x = exists(column) ? x : -float(core::kInfinity); });
    }

    float best[4] = {x_[0], x_[1], x_[2], x_[3]};
#pragma unroll
    for (int i = 4; i < kValues; ++i) best[i % 4] = core::at_least(x_[i], best[i % 4]);
    Row rows[2];
    int leaders[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float own = core::at_least(best[2 * row], best[2 * row + 1]);
      rows[row] = Row(scaling, in_row(own, [](float a, float b) { return core::at_least(a, b); }),
                      fact_of(row, facts.hint, first_lane));
      store_target_logit(row, fact_of(row, facts.target_column, first_lane) - first_class_,
                         scaling.direction);
      if (kStats && call_.finds_leaders) leaders[row] = find_leader(row, rows[row]);
    }
    const float own_best = own({rows[0].best, rows[1].best});
    const float own_leader = own({__int_as_float(leaders[0]), __int_as_float(leaders[1])});
    if (call_.soft_targets) sum_soft_targets(scaling, rows);
    if (rows[0].is_far || rows[1].is_far) {
      for_each([&](int row, int, float& x) { x -= rows[row].is_far ? rows[row].max : 0; });
      for (Row& row : rows) row.max -= row.is_far ? row.max : 0;
    }

    float sums[4] = {}, exp_gaps[2] = {};
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      float stored[kBoxValues];
#pragma unroll
      for (int i = box * kBoxValues; i < (box + 1) * kBoxValues; ++i) {
        const Row& row = rows[row_of(i)];
        const core::Tanh score = scaling.score<kCapped>(x_[i]);
        // A tanh would bring the classes beyond the last back from minus infinity.
        const float value =
            !kCapped || exists(column_of(i)) ? score.value : -float(core::kInfinity);
        const float e = x_[i] = row.exponential(scaling, value);
        sums[i % 4] += e;
        if (kStats && e != 0) exp_gaps[row_of(i)] = fmaf(e, value - row.max, exp_gaps[row_of(i)]);
        stored[i % kBoxValues] = kCapped ? e * score.slope : e;
      }
      if (call_.output != LogitsGemmCall::Output::kExponentials) continue;
      store(box, matrix, buffer, [&](int i) {
        return __hmul2(__floats2bfloat162_rn(stored[i % kBoxValues], stored[i % kBoxValues + 1]),
                       rows[row_of(i)].to_shift);
      });
    }
    float excesses[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float top = rows[row].exponential(scaling, rows[row].max);
      const float total = in_row(sums[2 * row] + sums[2 * row + 1], Add{});
      const float per_top = core::hardware_reciprocal(top);
      excesses[row] = excess_of(row, rows[row], total, top) * per_top;
      if constexpr (kStats) exp_gaps[row] = in_row(exp_gaps[row], Add{}) * per_top;
    }
    // Last, since the fence before a box's copy would wait for these stores.
    store_fields(kBestLogit, own_best, own(excesses));
    if constexpr (kStats) store_fields(kExpGaps, own(exp_gaps), own_leader);
  }

 private:
  // A row of the tile. Its exponentials are taken about a power of two just under its maximum, so
  // their sum has full range whatever the hint is.
  struct Row {
    float best, max;
    float origin;             // what the exponents lose
    __nv_bfloat162 to_shift;  // the power of two that brings the exponentials to their shift
    bool may_lead;            // false if the target, and so the whole row's maximum, lies above
    bool is_far;              // from 0, so that `origin` applies once the scores have lost `max`

    Row() = default;

    __device__ __forceinline__ Row(const OrientedScaling& scaling, float best, float hint)
        : best(best), max(scaling.max_score(best, kCapped)), origin(floorf(max * scaling.rate)) {
      is_far = !kCapped && !(fabsf(origin) < 0x1p22f);
      float power = origin - hint;
      // float64 shares its unit with the other group's products, and would wait for them.
      if (is_far || !(fmaf(max, scaling.rate, -hint) < kHighestExponent)) {
        asm volatile("" : "+f"(max));  // which keeps what follows behind the branch
        const double exponent = scaling.exponent(max), whole = is_far ? floor(exponent) : origin;
        power = float(whole - shift_for(exponent, hint));
        if (is_far) origin = float(whole - exponent);
      }
      to_shift = __float2bfloat162_rn(core::hardware_exp2(power));
      may_lead = !(power < -kHintAboveTarget - 1) || best != best;
    }

    __device__ __forceinline__ float exponential(const OrientedScaling& scaling,
                                                 float score) const {
      return core::hardware_exp2(fmaf(score, scaling.rate, -origin));
    }
  };

  __device__ __forceinline__ bool exists(int column) const {
    return column < call_.classes - first_class_;
  }

  template <class T, class Op>
  static __device__ __forceinline__ T in_row(T value, Op op) {
    return warp_reduce(value, op, 4);
  }

  // Of two rows' values, the one that this lane stores.
  static __device__ __forceinline__ float own(const float (&by_row)[2]) {
    return lane() % 2 ? by_row[1] : by_row[0];
  }

  // The four lanes that share two rows store a field and the next one of each.
  __device__ __forceinline__ void store_fields(int field, float first, float second) const {
    const int token = this->token(lane() % 2), is_second = lane() / 2 % 2;
    if (token < workspace_.field_pitch)
      workspace_.field(field + is_second, tile_, token) = is_second ? second : first;
  }

  // The pitch is even, so a pair that starts within the row may be stored whole.
  __device__ __forceinline__ void store_logits() const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (token(row) >= call_.tokens) continue;
      float* const logits =
          static_cast<float*>(call_.matrix) + token(row) * call_.matrix_pitch + first_class_;
#pragma unroll
      for (int i = 2 * row; i < kValues; i += 4) {
        if (exists(column_of(i)))
          __stcs(reinterpret_cast<float2*>(logits + column_of(i)), {x_[i], x_[i + 1]});
      }
    }
  }

  __device__ __forceinline__ void store_target_logit(int row, int target, float direction) const {
    if (unsigned(target) >= kTileClasses || target % 8 > 1) return;
    float logit = 0;
    for_each([&](int its_row, int column, float x) {
      if (its_row == row) logit = column == target ? x : logit;
    });
    workspace_.target_logits[token(row)] = logit * direction;
  }

  // The tile's first class with the best logit. That is NaN if any logit is.
  __device__ __forceinline__ int find_leader(int row, const Row& facts) const {
    int leader = kTileClasses;
    if (facts.may_lead) {
#pragma unroll
      for (int i = kValues - 1; i >= 0; --i) {
        if (row_of(i) == row && ((x_[i] == facts.best) | (x_[i] != x_[i]))) leader = column_of(i);
      }
    }
    return in_row(leader + lane() % 4 * 2, [](int a, int b) { return min(a, b); });
  }

  __device__ __forceinline__ void sum_soft_targets(const OrientedScaling& scaling,
                                                   const Row (&rows)[2]) const {
    float mass = 0, gaps[2] = {};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int row = row_of(i);
      const float soft = of_class(call_.soft_targets, i);
      if (row == 0) mass += soft;
      if (soft != 0)
        gaps[row] = fmaf(soft, rows[row].max - scaling.score<kCapped>(x_[i]).value, gaps[row]);
    }
    store_fields(workspace_.soft_field, in_row(mass, Add{}),
                 own({in_row(gaps[0], Add{}), in_row(gaps[1], Add{})}));
  }

  // The exponentials' total less the greatest. In a confident row that difference would lose the
  // small terms, so they are summed again apart. Other rows of the warp do not change this one's
  // bits.
  __device__ __forceinline__ float excess_of(int row, const Row& facts, float total,
                                             float top) const {
    const bool cancels = facts.may_lead && total < 2 * top;
    if (!__any_sync(0xffffffff, cancels)) return total - top;
    float tops = 0, others = 0;
    for_each([&](int its_row, int, float e) {
      if (its_row == row && e == top) tops += e;
      if (its_row == row && e != top) others += e;
    });
    const float apart = (in_row(tops, Add{}) - top) + in_row(others, Add{});
    return cancels ? apart : total - top;
  }
};

}  // namespace flashloss::cuda::hopper
