// The head's first GEMM, and the small kernels around it. Before it, one finds each row's hint.
// After it, one merges the tiles' summaries, and one brings the tiles that outgrew the hint to
// their row's shift.
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda {
namespace hopper {
namespace {

using Summary = core::RowSummary<float>;
using Values = Pack<core::BFloat16>;

// A block that merges its tiles' summaries: tokens side by side, and threads to each.
constexpr int kMergingTokens = 8, kMergingParts = 32;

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
  const core::Label label = token < call.tokens ? call.targets.at(token) : core::Label();
  const int64_t column = label.value - call.first_class;
  const bool has_target = label.kept && uint64_t(column) < uint64_t(call.classes);
  // Any hint gives right results, unless it is far above the row's maximum. So it comes from a real
  // logit, less what rounding could have added, or else is lower than all.
  float hint = -float(core::kInfinity);
  if (call.output == LogitsGemmCall::Output::kExponentials && token < call.tokens) {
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
  const int packed = __float_as_int(workspace.field(kMaximaAndLeader, tile, token));
  Summary summary{scaling.max_score(best, !kBasic && call.scaling_options.softcap != 0),
                  {float(packed & 0xffff), workspace.field(kBelowMax, tile, token)}};
  if (!kBasic && call.tracks_stats) {
    summary.sums.exp_gaps = workspace.field(kExpGaps, tile, token);
    summary.leader = {best, call.first_class + tile * kTileClasses + (packed >> 16)};
  }
  if (!kBasic && call.soft_targets) {
    summary.sums.soft_mass = workspace.field(workspace.soft_field, tile, token);
    summary.sums.soft_gaps = workspace.field(workspace.soft_field + 1, tile, token);
  }
  return summary;
}

// A block takes a few tokens, and a thread every so many of one's tiles. The order of the merges
// depends on the number of classes alone.
template <bool kBasic>
__global__ void __launch_bounds__(kMergingParts* kMergingTokens)
    merge_tiles(const __grid_constant__ LogitsGemmCall call, Workspace workspace) {
  constexpr int kBatch = 4;
  __shared__ Words<Summary> parts[kMergingParts][kMergingTokens];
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
  if (part > 0 || token >= call.tokens) return;
  if (workspace.target_columns[token] >= 0) total.target_logit = workspace.target_logits[token];
  static_cast<Summary*>(call.summaries)[token] = total;
  if (call.shifts)
    call.shifts[token] = shift_for(scaling.exponent(total.max), workspace.hints[token]);
}

// A block to each token. Nearly all exit at once. Shifts are whole numbers, so nothing is rounded.
__global__ void __launch_bounds__(kBlockThreads)
    align_shifts(const __grid_constant__ LogitsGemmCall call, Workspace workspace) {
  const int token = blockIdx.x;
  const double hint = workspace.hints[token], shift = call.shifts[token];
  if (shift == hint) return;
  const OrientedScaling scaling = *workspace.scaling;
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

void launch_all(const Launch& launch, const LogitsGemmCall& call) {
  constexpr int kBlockWarps = kBlockThreads / kWarpThreads;
  Workspace workspace{int(core::divide_up(call.tokens, kClusterTokens)) * kClusterTokens,
                      int(core::divide_up(call.classes, kTileClasses)),
                      kExpGaps + call.tracks_stats};
  const size_t tokens = workspace.padded_tokens,
               fields = workspace.soft_field + 2 * bool(call.soft_targets);
  const Scratch scratch = allocate_scratch(
      tokens * (sizeof(int) + sizeof(float) * (2 + fields * workspace.class_tiles)) +
      sizeof(OrientedScaling) + sizeof(unsigned));
  workspace.hints = static_cast<float*>(scratch.get());
  workspace.target_columns = reinterpret_cast<int*>(workspace.hints + tokens);
  workspace.target_logits = reinterpret_cast<float*>(workspace.target_columns + tokens);
  workspace.fields = workspace.target_logits + tokens;
  workspace.scaling = reinterpret_cast<OrientedScaling*>(workspace.fields +
                                                         fields * workspace.class_tiles * tokens);
  workspace.claimed_tiles = reinterpret_cast<unsigned*>(workspace.scaling + 1);

  prepare<<<tokens / kBlockWarps, kBlockThreads, 0, launch.stream>>>(call, workspace);
  check_launch();
  const bool is_capped = call.scaling_options.softcap != 0;
  const bool stores_exponentials = call.output == LogitsGemmCall::Output::kExponentials;
  const auto multiply = is_capped
                            ? (call.tracks_stats ? launch_gemm<SoftmaxEpilogue<true, true>>
                                                 : launch_gemm<SoftmaxEpilogue<true, false>>)
                            : (call.tracks_stats ? launch_gemm<SoftmaxEpilogue<false, true>>
                                                 : launch_gemm<SoftmaxEpilogue<false, false>>);
  multiply(launch.stream, call, workspace, stores_exponentials ? call.matrix : nullptr,
           call.matrix_pitch);
  check_launch();
  const auto merge =
      is_capped || call.tracks_stats || call.soft_targets ? merge_tiles<false> : merge_tiles<true>;
  merge<<<core::divide_up(call.tokens, kMergingTokens), kMergingParts * kMergingTokens, 0,
          launch.stream>>>(call, workspace);
  if (stores_exponentials) {
    align_shifts<<<call.tokens, kBlockThreads, 0, launch.stream>>>(call, workspace);
  }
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

void logits_gemm(const core::LogitsGemmCall& call) { Launcher(false)(hopper::launch_all, call); }

}  // namespace flashloss::cuda
