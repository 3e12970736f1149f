// The kernels for the picks, and for the exponentials that stand for the rest of their rows.
#include "core/losses/picks.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"
#include "cuda/reduce/warp.cuh"
#include "cuda/rows/learned_scaling.cuh"

namespace flashloss::cuda {
namespace {

using Values = Pack<core::BFloat16>;
constexpr int kBlockWarps = kBlockThreads / kWarpThreads;

// A thread to each turn.
template <class Math>
__global__ void __launch_bounds__(kBlockThreads)
    each_pick(const __grid_constant__ core::PicksCall given) {
  const core::PicksCall& call = with_scaling_loaded<true>(given);
  for (int64_t place = grid_thread(); place < call.turns(); place += grid_threads()) {
    core::Pick<Math>(call, place).run();
  }
}

// By a whole block. The gap of the row's leader is exactly 0, which its logarithm would not give.
__device__ void change_row(core::BFloat16* row, int64_t classes, core::RowChange change,
                           int64_t leader) {
  constexpr int kInFlight = 4, kStep = kBlockThreads * Values::kSize;
  // In two halves, since float32 may hold the result and not the whole factor.
  const float first = exp2f(change.power / 2), second = exp2f(change.power - change.power / 2);
  const auto changed = [&](float e, bool leads) {
    const bool has_gap = !leads && e >= std::numeric_limits<float>::min();
    const float gap = has_gap ? core::hardware_log2(e) - change.top : 0;
    return e * first * second * fmaf(gap, change.per_log, change.plain);
  };
  const int64_t whole = classes / Values::kSize * Values::kSize;
  for (int64_t start = threadIdx.x * Values::kSize; start < whole; start += kInFlight * kStep) {
    Values packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i * kStep < whole) packs[i] = Values::load(row + start + i * kStep);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t at = start + i * kStep;
      if (at >= whole) break;
      const int leading = uint64_t(leader - at) < Values::kSize ? int(leader - at) : -1;
      float values[Values::kSize];
      packs[i].unpack(values);
      for (int j = 0; j < Values::kSize; ++j) values[j] = changed(values[j], j == leading);
      Values::of(values).store(row + at);
    }
  }
  if (const int64_t at = whole + threadIdx.x; at < classes)
    row[at] = changed(row[at], at == leader);
}

// A warp to each token. Nearly every row stays as it is. The others have an upstream gradient for
// the entropy, an extreme upstream value or weight, or a target some 20 nats below their best
// class.
__global__ void __launch_bounds__(kBlockThreads)
    weigh_exponentials(const __grid_constant__ core::PicksCall given) {
  using Pick = core::Pick<core::QuickMath>;
  const core::PicksCall& call = with_scaling_loaded<true>(given);
  __shared__ Words<core::RowChange> changes[kBlockWarps];
  const int lane = threadIdx.x % kWarpThreads, warp = threadIdx.x / kWarpThreads;
  const int64_t first = int64_t(blockIdx.x) * kBlockWarps, token = first + warp;
  const int count = int(core::smaller<int64_t>(kBlockWarps, call.samples.count - first));
  const auto row_of = [&](const core::Rows& rows, int64_t row) {
    return static_cast<core::BFloat16*>(rows.data) + row * rows.stride[0];
  };
  if (lane == 0 && warp < count) changes[warp] = Pick(call, token * call.picks).choose_factor();
  __syncthreads();
  for (int i = 0; i < count; ++i) {
    const core::RowChange change = changes[i].value();
    if (change.changes_nothing()) continue;
    const int64_t leader = call.known_summary<core::RowSummary<float>>(first + i).leader.index;
    change_row(row_of(call.written, first + i), call.classes, change, leader - call.first_class);
  }
  __syncthreads();
  if (warp >= count) return;
  for (int64_t pick = lane; pick < call.picks; pick += kWarpThreads)
    Pick(call, token * call.picks + pick).run();

  // The factor may lie beyond float32's range, though the products do not.
  int power;
  const float fraction = float(frexp(call.row_factors[token], &power));
  power = max(-250, min(power, 250));
  const float low = fraction * exp2f(power / 2), high = exp2f(power - power / 2);
  for (int at = lane * Values::kSize; at < call.hidden_size; at += kWarpThreads * Values::kSize) {
    float values[Values::kSize];
    Values::load(row_of(call.hidden, token) + at).unpack(values);
    for (float& value : values) value = value * low * high;
    Values::of(values).store(row_of(call.scaled_hidden, token) + at);
  }
}

void launch_picks(const Launch& launch, const core::PicksCall& call) {
  if (call.shifts) {
    const int grid = full_grid(core::divide_up(call.samples.count, kBlockWarps));
    weigh_exponentials<<<grid, kBlockThreads, 0, launch.stream>>>(call);
    return;
  }
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    const int grid = full_grid(core::divide_up(call.turns(), kBlockThreads));
    each_pick<core::MathFor<T>><<<grid, kBlockThreads, 0, launch.stream>>>(call);
  });
}

}  // namespace

void picks(const Runtime& runtime, const core::PicksCall& call) {
  Launcher(runtime, false)(launch_picks, call);
}

}  // namespace flashloss::cuda
