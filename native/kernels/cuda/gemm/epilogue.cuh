// Cross entropy's epilogue: what a warp does with its 16 tokens by 192 classes of finished logits.
// It summarises them about their own maximum, so that no loss depends on the hint for the shift.
#pragma once

#include "cuda/gemm/workspace.cuh"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda::hopper {

// As the tensor cores leave them, a thread holds two tokens, eight apart. Of each it has two
// neighbouring classes in every eight, and the three lanes beside it have the others.
template <bool kCapped, bool kStats>
class SoftmaxEpilogue {
 public:
  static constexpr int kValues = kTileClasses / 2;
  using Call = LogitsGemmCall;
  using Workspace = hopper::Workspace;
  using Constants = OrientedScaling;
  struct TokenFacts {
    int target_column;
    float hint;
  };

  static __device__ __forceinline__ Constants constants(const Workspace& workspace) {
    return *workspace.scaling;
  }
  static __device__ __forceinline__ TokenFacts facts(const Workspace& workspace, int token) {
    return {workspace.target_columns[token], workspace.hints[token]};
  }

  __device__ __forceinline__ SoftmaxEpilogue(const LogitsGemmCall& call, const Workspace& workspace,
                                             float (&logits)[kValues], int first_token, int tile)
      : call_(call),
        workspace_(workspace),
        x_(logits),
        first_token_(first_token),
        tile_(tile),
        first_class_(tile * kTileClasses + lane() % 4 * 2) {}

  // The facts of these 16 tokens are in the lanes from `first_lane` on.
  __device__ __forceinline__ void run(const OrientedScaling& scaling, const TokenFacts& facts,
                                      int first_lane, const CUtensorMap& matrix, uint32_t buffer) {
    if (call_.bias) add_bias();
    if (call_.output == LogitsGemmCall::Output::kLogits) store_logits();
    if (scaling.direction != 1) for_each([&](int, int, float& x) { x *= scaling.direction; });
    if ((tile_ + 1) * kTileClasses > call_.classes) {
      for_each(
          [&](int, int column, float& x) { x = exists(column) ? x : -float(core::kInfinity); });
    }

    float best[2] = {x_[0], x_[2]}, max[2], factors[2];
    int leaders[2] = {};
    for_each([&](int row, int, float x) { best[row] = core::at_least(x, best[row]); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      best[row] = in_row(best[row], [](float a, float b) { return core::at_least(a, b); });
      max[row] = scaling.max_score(best[row], kCapped);

      const int holder = first_lane + lane() / 4 + 8 * row;
      factors[row] = core::hardware_exp2(
          shifted_exponent(scaling, max[row], __shfl_sync(0xffffffff, facts.hint, holder)));
      store_target_logit(row, __shfl_sync(0xffffffff, facts.target_column, holder) - first_class_,
                         scaling.direction);
      if constexpr (kStats) leaders[row] = find_leader(row, best[row]);
    }
    if (call_.soft_targets) sum_soft_targets(scaling, max);

    core::ClassSums<float> sums[2] = {};
#pragma unroll
    for (int box = 0; box < kTileClasses / kBoxClasses; ++box) {
      uint32_t pairs[kBoxClasses / 4];
#pragma unroll
      for (int pair = 0; pair < kBoxClasses / 4; ++pair) {
        const int i = box * kBoxClasses / 2 + 2 * pair, row = row_of(i);
        const float low = exponential(i, scaling, max[row], sums[row]) * factors[row];
        const float high = exponential(i + 1, scaling, max[row], sums[row]) * factors[row];
        const __nv_bfloat162 both = __floats2bfloat162_rn(low, high);
        memcpy(&pairs[pair], &both, 4);
      }
      if (call_.output == LogitsGemmCall::Output::kExponentials) store(pairs, box, matrix, buffer);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) store_summary(row, best[row], leaders[row], sums[row]);
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpThreads; }
  static __device__ constexpr int row_of(int i) { return i / 2 % 2; }
  // Counted from this thread's first class.
  static __device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  __device__ __forceinline__ int token(int row) const {
    return first_token_ + lane() / 4 + 8 * row;
  }
  __device__ __forceinline__ bool exists(int column) const {
    return column < call_.classes - first_class_;
  }

  template <class T, class Op>
  static __device__ __forceinline__ T in_row(T value, Op op) {
    return warp_reduce(value, op, 4);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) visit(row_of(i), column_of(i), x_[i]);
  }

  // float64 shares its unit with the other group's products and would wait for them, so it is kept
  // for the rare tile that may need a shift of its own.
  static __device__ __forceinline__ float shifted_exponent(const OrientedScaling& scaling,
                                                           float max, float hint) {
    const float above_hint = fmaf(max, scaling.rate, -hint);
    if (above_hint < kHighestExponent) return above_hint;
    asm volatile("" : "+f"(max));  // which keeps what follows behind the branch
    const double exponent = scaling.exponent(max);
    return float(exponent - shift_for(exponent, hint));
  }

  // Calls visit(row, column, logit, that class's value).
  template <class Visit>
  __device__ __forceinline__ void for_each_with(const float* by_class, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float2 two =
          __ldg(reinterpret_cast<const float2*>(by_class + first_class_ + column_of(i)));
#pragma unroll
      for (int j = i; j < i + 4; ++j) visit(row_of(j), column_of(j), x_[j], j % 2 ? two.y : two.x);
    }
  }

  __device__ __forceinline__ void add_bias() const {
    for_each_with(call_.bias, [](int, int, float& x, float bias) { x += bias; });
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
  __device__ __forceinline__ int find_leader(int row, float best) const {
    int leader = kTileClasses;
#pragma unroll
    for (int i = kValues - 1; i >= 0; --i) {
      if (row_of(i) == row) leader = (x_[i] == best) | (x_[i] != x_[i]) ? column_of(i) : leader;
    }
    return in_row(leader + lane() % 4 * 2, [](int a, int b) { return min(a, b); });
  }

  __device__ __forceinline__ void sum_soft_targets(const OrientedScaling& scaling,
                                                   const float (&max)[2]) const {
    float mass = 0, gaps[2] = {};
    for_each_with(call_.soft_targets, [&](int row, int, float x, float soft) {
      if (row == 0) mass += soft;
      if (soft != 0) gaps[row] = fmaf(soft, max[row] - scaling.score<kCapped>(x).value, gaps[row]);
    });
    mass = in_row(mass, Add{});
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = in_row(gaps[row], Add{});
      if (lane() % 4 < 2) {
        workspace_.field(workspace_.soft_field + lane() % 4, tile_, token(row)) =
            lane() % 4 ? total : mass;
      }
    }
  }

  // Adds value i to the sums, and returns its exponential times the slope of its tanh.
  __device__ __forceinline__ float exponential(int i, const OrientedScaling& scaling, float max,
                                               core::ClassSums<float>& sums) const {
    const core::Tanh score = scaling.score<kCapped>(x_[i]);
    // A tanh would bring the classes beyond the last back from minus infinity.
    const float gap =
        !kCapped || exists(column_of(i)) ? score.value - max : -float(core::kInfinity);
    const float exponential = core::hardware_exp2(gap * scaling.rate);
    if (gap == 0) {
      sums.maxima += 1;
    } else {
      sums.below_max += exponential;
    }
    if (kStats && exponential != 0) sums.exp_gaps = fmaf(exponential, gap, sums.exp_gaps);
    return kCapped ? exponential * score.slope : exponential;
  }

  __device__ __forceinline__ void store(const uint32_t* pairs, int box, const CUtensorMap& matrix,
                                        uint32_t buffer) const {
    if (lane() == 0) await_stores();
    __syncwarp();
    // The copy expects each row's 16-byte packs swizzled by the row's number.
    const int row = lane() % kBoxTokens;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int pack = (2 * step + lane() / kBoxTokens) ^ (row % 8);
      store_matrices(buffer + row * kBoxClasses * 2 + pack * kPackBytes, pairs + 4 * step);
    }
    publish_to_copies();
    __syncwarp();
    if (lane() == 0)
      store_box(buffer, matrix, tile_ * kTileClasses + box * kBoxClasses, first_token_);
  }

  // Each of a row's four lanes stores one field.
  __device__ __forceinline__ void store_summary(int row, float best, int leader,
                                                const core::ClassSums<float>& sums) const {
    const float packed = __int_as_float(int(in_row(sums.maxima, Add{})) | leader << 16);
    const float below_max = in_row(sums.below_max, Add{});
    const float exp_gaps = kStats ? in_row(sums.exp_gaps, Add{}) : 0;
    const int which = lane() % 4;
    if (!kStats && which == kExpGaps) return;
    workspace_.field(which, tile_, token(row)) = which == kBestLogit         ? best
                                                 : which == kMaximaAndLeader ? packed
                                                 : which == kBelowMax        ? below_max
                                                                             : exp_gaps;
  }

  const LogitsGemmCall& call_;
  const Workspace& workspace_;
  float (&x_)[kValues];
  const int first_token_, tile_, first_class_;
};

}  // namespace flashloss::cuda::hopper
