// The head's first GEMM, and the small kernels around it. Before it, one finds each row's hint.
// After it, one merges the tiles' summaries and brings those that outgrew the hint to their row's
// shift.
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"
#include "cuda/gemm/gradient_epilogue.cuh"
#include "cuda/gemm/softmax_epilogue.cuh"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda {
namespace hopper {
namespace {

using Summary = core::RowSummary<float>;
using Values = Pack<core::BFloat16>;

// A block that merges its tiles' summaries: tokens side by side, and threads to each.
constexpr int kMergingTokens = 8, kMergingParts = kBlockThreads / kMergingTokens;

struct Logit {
  float value;
  float magnitude;  // of its terms

  __device__ Logit operator+(const Logit& other) const {
    return {value + other.value, magnitude + other.magnitude};
  }
};

// By a whole warp.
__device__ __forceinline__ Logit logit_of(const LogitsGemmCall& call, int64_t token,
                                          int64_t column) {
  const auto* const input =
      static_cast<const core::BFloat16*>(call.input) + token * call.input_pitch;
  const auto* const weight =
      static_cast<const core::BFloat16*>(call.weight) + column * call.weight_pitch;
  Logit sum{};
#pragma unroll 4
  for (int at = threadIdx.x % kWarpThreads * Values::kSize; at < call.hidden;
       at += kWarpThreads * Values::kSize) {
    float a[Values::kSize], b[Values::kSize];
    Values::load(input + at).unpack(a);
    Values::load(weight + at).unpack(b);
    for (int i = 0; i < Values::kSize; ++i) {
      sum = {fmaf(a[i], b[i], sum.value), fmaf(fabsf(a[i]), fabsf(b[i]), sum.magnitude)};
    }
  }
  const float bias = call.bias ? call.bias[column] : 0;
  return warp_reduce(sum, Add{}) + Logit{bias, fabsf(bias)};
}

// The mean of all of a token's logits, by a whole warp.
__device__ __forceinline__ float mean_logit_of(const LogitsGemmCall& call, int64_t token) {
  const auto* const input =
      static_cast<const core::BFloat16*>(call.input) + token * call.input_pitch;
  float sum = 0;
#pragma unroll 8
  for (int at = threadIdx.x % kWarpThreads; at < call.hidden; at += kWarpThreads)
    sum = fmaf(float(input[at]), call.weight_total[at], sum);
  return warp_reduce(sum, Add{}) / call.classes + (call.mean_bias ? float(*call.mean_bias) : 0);
}

// A warp to each token.
__global__ void __launch_bounds__(kBlockThreads)
    prepare(const __grid_constant__ LogitsGemmCall call, Workspace workspace) {
  const core::Scaling given = call.scaling_options.scaling();
  const float slope = given.slope.narrow;
  const OrientedScaling scaling{float((slope > 0) - (slope < 0)),
                                core::quick_tanh_rate(fabsf(slope)), given.rate.narrow};
  if (grid_thread() == 0) {
    *workspace.scaling = scaling;
    *workspace.claimed_tiles = 0;
  }

  const int token = int(grid_thread() / kWarpThreads);
  if (token >= workspace.padded_tokens) return;
  const core::Label label = token < call.tokens ? call.targets.at(token) : core::Label();
  const int64_t column = label.value - call.first_class;
  const bool has_target = label.kept && uint64_t(column) < uint64_t(call.classes);
  // Any hint gives right results, unless it is far above the row's maximum. So it comes from a real
  // logit, less what rounding could have added, or else is lower than all.
  float hint = -float(core::kInfinity), mean = 0;
  if (token < call.tokens) {
    if (call.weight_total) mean = mean_logit_of(call, token);
    const Logit logit = logit_of(call, token, has_target ? column : 0);
    const float lowered = logit.value * scaling.direction - logit.magnitude * 0x1p-12f;
    const double exponent =
        scaling.exponent(scaling.max_score(lowered, call.scaling_options.softcap != 0));
    if (isfinite(lowered) && isfinite(exponent)) {
      hint = __double2float_rd(floor(exponent) + kHintAboveTarget);
    }
  }
  if (threadIdx.x % kWarpThreads != 0) return;
  workspace.hints[token] = hint;
  workspace.mean_logits[token] = mean;
  workspace.target_columns[token] = has_target ? int(column) : -1;
}

// A warp to each pick.
__global__ void __launch_bounds__(kBlockThreads)
    pick_logits(const __grid_constant__ LogitsGemmCall call) {
  const int64_t pick = grid_thread() / kWarpThreads;
  if (pick >= int64_t(call.tokens) * call.picks) return;
  const int64_t column = call.index[pick];
  const float logit = uint64_t(column) < uint64_t(call.classes)
                          ? logit_of(call, pick / call.picks, column).value
                          : 0;
  if (threadIdx.x % kWarpThreads == 0) call.picked_logits[pick] = logit;
}

// kBasic promises no softcap, statistics or smoothing.
template <bool kBasic>
__device__ __forceinline__ Summary summary_of(const LogitsGemmCall& call,
                                              const Workspace& workspace,
                                              const OrientedScaling& scaling, int tile, int token) {
  const float best = workspace.field(kBestLogit, tile, token);
  Summary summary{scaling.max_score(best, !kBasic && call.scaling_options.softcap != 0),
                  {1, workspace.field(kExcess, tile, token)}};
  if (!kBasic && call.tracks_stats) summary.sums.exp_gaps = workspace.field(kExpGaps, tile, token);
  if (!kBasic && call.finds_leaders) {
    const int column = __float_as_int(workspace.field(kLeader, tile, token));
    summary.leader = {best, call.first_class + tile * kTileClasses + column};
  }
  if (!kBasic && call.soft_targets) {
    summary.sums.soft_mass = workspace.field(workspace.soft_field, tile, token);
    summary.sums.soft_gaps = workspace.field(workspace.soft_field + 1, tile, token);
  }
  return summary;
}

// By a whole block, for the rare row that outgrew its hint. Shifts are whole numbers, so nothing is
// rounded.
__device__ void align_shifts(const LogitsGemmCall& call, const Workspace& workspace,
                             const OrientedScaling& scaling, int token, double hint, double shift) {
  auto* const row = static_cast<core::BFloat16*>(call.matrix) + token * call.matrix_pitch;
  for (int at = threadIdx.x * Values::kSize; at < call.classes;
       at += kBlockThreads * Values::kSize) {
    const float best = workspace.field(kBestLogit, at / kTileClasses, token);
    const double exponent =
        scaling.exponent(scaling.max_score(best, call.scaling_options.softcap != 0));
    // In two halves, since float32 may hold the result and not the whole factor.
    const int power = int(fmax(shift_for(exponent, hint) - shift, -250.));
    const float first = exp2f(power / 2), second = exp2f(power - power / 2);
    if (at + Values::kSize > call.classes) {
      for (int i = at; i < call.classes; ++i) row[i] = float(row[i]) * first * second;
      break;
    }
    float values[Values::kSize];
    Values::load(row + at).unpack(values);
    for (float& value : values) value = value * first * second;
    Values::of(values).store(row + at);
  }
}

// A block takes a few tokens, and a thread every so many of one's tiles. The order of the merges
// depends on the number of classes alone.
template <bool kBasic>
__global__ void __launch_bounds__(kBlockThreads)
    merge_tiles(const __grid_constant__ LogitsGemmCall call, Workspace workspace) {
  constexpr int kBatch = 4;
  __shared__ Words<Summary> parts[kMergingParts][kMergingTokens];
  __shared__ double hints[kMergingTokens], shifts[kMergingTokens];
  const OrientedScaling scaling = *workspace.scaling;
  const int own = threadIdx.x % kMergingTokens, part = threadIdx.x / kMergingTokens;
  const int token = blockIdx.x * kMergingTokens + own;
  Summary total;
  for (int first = part; first < workspace.class_tiles; first += kBatch * kMergingParts) {
    // No branch parts the loads, so that all are in flight together.
    Summary batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] =
          summary_of<kBasic>(call, workspace, scaling,
                             min(first + i * kMergingParts, workspace.class_tiles - 1), token);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kMergingParts < workspace.class_tiles) total.merge(batch[i], scaling.rate);
    }
  }
  for (int half = kMergingParts / 2; half > 0; half /= 2) {
    if (part >= half && part < 2 * half) parts[part][own] = total;
    __syncthreads();
    if (part < half) total.merge(parts[part + half][own].value(), scaling.rate);
  }
  if (part == 0 && token < call.tokens) {
    if (workspace.target_columns[token] >= 0) total.target_logit = workspace.target_logits[token];
    if (call.weight_total) {
      const float mass = total.sums.soft_mass = call.soft_share * call.classes;
      const float mean = workspace.mean_logits[token] * scaling.direction;
      total.sums.soft_gaps = mass * (total.max - mean);
    }
    static_cast<Summary*>(call.summaries)[token] = total;
    if (call.shifts) {
      hints[own] = workspace.hints[token];
      call.shifts[token] = shifts[own] = shift_for(scaling.exponent(total.max), hints[own]);
    }
  }
  if (!call.shifts) return;
  __syncthreads();
  for (int i = 0, first = token - own; i < min(kMergingTokens, call.tokens - first); ++i) {
    if (shifts[i] != hints[i])
      align_shifts(call, workspace, scaling, first + i, hints[i], shifts[i]);
  }
}

template <bool kCapped>
auto gemm_for(const LogitsGemmCall& call) {
  if (call.output == LogitsGemmCall::Output::kGradient)
    return launch_gemm<GradientEpilogue<kCapped>>;
  return call.tracks_stats ? launch_gemm<SoftmaxEpilogue<kCapped, true>>
                           : launch_gemm<SoftmaxEpilogue<kCapped, false>>;
}

void launch_all(const Launch& launch, const LogitsGemmCall& call) {
  using Output = LogitsGemmCall::Output;
  constexpr int kBlockWarps = kBlockThreads / kWarpThreads;
  const int summarized = call.output == Output::kGradient ? 0 : call.tokens;
  Workspace workspace{int(core::divide_up(summarized, kClusterTokens)) * kClusterTokens,
                      int(core::divide_up(summarized, kMergingTokens)) * kMergingTokens,
                      int(core::divide_up(call.classes, kTileClasses)),
                      kExpGaps + 2 * call.tracks_stats};
  const size_t tokens = workspace.padded_tokens;
  const size_t field_words = size_t(workspace.soft_field + 2 * bool(call.soft_targets)) *
                             workspace.class_tiles * workspace.field_pitch;
  const Scratch scratch =
      launch.allocate(tokens * sizeof(int) + (3 * tokens + field_words) * sizeof(float) +
                      sizeof(OrientedScaling) + sizeof(unsigned));
  workspace.hints = static_cast<float*>(scratch.get());
  workspace.target_columns = reinterpret_cast<int*>(workspace.hints + tokens);
  workspace.target_logits = reinterpret_cast<float*>(workspace.target_columns + tokens);
  workspace.mean_logits = workspace.target_logits + tokens;
  workspace.fields = workspace.mean_logits + tokens;
  workspace.scaling = reinterpret_cast<OrientedScaling*>(workspace.fields + field_words);
  workspace.claimed_tiles = reinterpret_cast<unsigned*>(workspace.scaling + 1);

  prepare<<<std::max<size_t>(tokens / kBlockWarps, 1), kBlockThreads, 0, launch.stream>>>(
      call, workspace);
  launch.check();
  const bool is_capped = call.scaling_options.softcap != 0;
  const bool stores_boxes =
      call.output == Output::kExponentials || call.output == Output::kGradient;
  const auto multiply = is_capped ? gemm_for<true>(call) : gemm_for<false>(call);
  multiply(launch.stream, call, workspace, stores_boxes ? call.matrix : nullptr, call.matrix_pitch);
  if (summarized == 0) return;
  launch.check();
  const auto merge =
      is_capped || call.tracks_stats || call.soft_targets ? merge_tiles<false> : merge_tiles<true>;
  merge<<<workspace.field_pitch / kMergingTokens, kBlockThreads, 0, launch.stream>>>(call,
                                                                                     workspace);
  if (call.picks > 0) {
    pick_logits<<<core::divide_up(int64_t(call.tokens) * call.picks, kBlockWarps), kBlockThreads, 0,
                  launch.stream>>>(call);
  }
}

}  // namespace
}  // namespace hopper

bool can_run_logits_gemm() {
  const int clusters = hopper::resident_clusters<hopper::SoftmaxEpilogue<false, false>>();
  return cudaGetLastError() == cudaSuccess && clusters > 0;
}

void logits_gemm(const Runtime& runtime, const core::LogitsGemmCall& call) {
  Launcher(runtime, false)(hopper::launch_all, call);
}

}  // namespace flashloss::cuda
