// The backward. The input's gradient follows from the forward's sums. For the weight's and the
// bias's, a block keeps some classes, and the tokens pass by.
#include "core/losses/cross_entropy.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"
#include "cuda/narrow/sweep.cuh"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda {
namespace narrow {
namespace {

// A token's gradient for a logit is factor * exp2((logit - top) * rate), but at its target. As
// they start, these describe a token without a gradient.
struct alignas(8) Curve {
  float top = float(core::kInfinity);
  float factor = 0;
};

struct alignas(8) Target {
  int column = -1;
  float gradient = 0;
};

struct BackwardArguments {
  NarrowCall call;
  int span, parts;
  Curve* curves;  // these two for whole tiles of tokens
  Target* targets;
  unsigned* largest;  // the bits of the largest gradient for a logit; only for float16
  float* part_sums;   // [part][class][hidden], if there are several parts
  float* part_biases;

  // The power of two that brings float16's shares to the top of its range.
  __device__ int lift() const {
    if (!largest) return 0;
    return min(kShareExponent<core::Half> - (int(*largest >> 23) - 127), 126);
  }
};

struct TokenGradient {
  Curve curve;
  Target target;

  __device__ TokenGradient(const NarrowCall& call, int64_t token) {
    if (token >= call.input.rows) return;
    const core::RowTarget place(call, token);
    if (!place.label.kept) return;
    const auto summary = call.known_summary<core::RowSummary<float>>(token);
    const auto terms = core::CrossEntropyRow<core::QuickMath, false>(call, token, place, summary)
                           .gradient(float(call.shared_upstream()));
    const float top = summary.leader.value;
    curve = {top, terms.per_exp * core::hardware_exp2((top - terms.max) * terms.rate)};
    target = {int(place.column), terms.at_target};
  }
};

// A thread to each token. An infinite gradient spoils its sums at any scale, so it does not count.
__global__ void __launch_bounds__(kBlockThreads)
    find_largest(const __grid_constant__ BackwardArguments arguments) {
  const TokenGradient own(arguments.call, grid_thread());
  const float size = fmaxf(fabsf(own.curve.factor), fabsf(own.target.gradient));
  const float largest = warp_reduce(isfinite(size) ? size : 0, Max{});
  if (threadIdx.x % kWarpThreads == 0) atomicMax(arguments.largest, __float_as_uint(largest));
}

// A few lanes to each token, which write its input's gradient and describe it to the sweep.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    differentiate_tokens(const __grid_constant__ BackwardArguments arguments) {
  const NarrowCall& call = arguments.call;
  const int64_t token = grid_thread() / kLinePacks;
  const int lane = threadIdx.x % kLinePacks;
  const auto [curve, target] = TokenGradient(call, token);
  if (arguments.curves && lane == 0) {
    const float lift = ldexpf(1, arguments.lift());
    arguments.curves[token] = {curve.top, curve.factor * lift};
    arguments.targets[token] = {target.column, target.gradient * lift};
  }
  if (!call.grad_input || token >= call.input.rows) return;
  for (int column = lane * Pack<T>::kSize; column < call.hidden; column += kPanelWidth) {
    const int64_t place = token * call.hidden + column;
    float values[Pack<T>::kSize] = {};
    if (target.column >= 0) {
      const T* const row =
          static_cast<const T*>(call.weight.data) + target.column * call.weight.pitch;
      Pack<T>::load(row + column).unpack(values);
      // Either term may leave float32's range where their sum does not.
      for (int i = 0; i < Pack<T>::kSize; ++i) {
        values[i] = float(fma(double(curve.factor), double(call.weighted_rows[place + i]),
                              double(target.gradient) * values[i]));
      }
    }
    Pack<T>::of(values).store(static_cast<T*>(call.grad_input) + place);
  }
}

template <class T>
class ClassJob {
 public:
  using Arguments = BackwardArguments;
  static constexpr bool kSums = true;

  // The tile's curves, and then its targets.
  template <int kColumns>
  static __device__ void start_loading_notes(const Arguments& arguments, uint32_t to, int first) {
    const int token = first + 2 * threadIdx.x % kColumns;
    const void* const from = threadIdx.x < kColumns / 2
                                 ? static_cast<void*>(arguments.curves + token)
                                 : arguments.targets + token;
    if (threadIdx.x < kColumns) start_copy<kPackBytes>(to + kPackBytes * threadIdx.x, from);
  }

  __device__ ClassJob(const Arguments& arguments, int)
      : arguments_(arguments), call_(arguments.call) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      biases_[half] = call_.bias && exists(half) ? call_.bias[row_of(half)] : 0;
  }

  template <int kLogits>
  __device__ __forceinline__ void share(float (&logits)[kLogits], const char* notes, int, bool) {
    if (call_.bias) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i) logits[i] += biases_[half_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kLogits; i += 2) {
      const float4 two = *reinterpret_cast<const float4*>(notes + sizeof(Curve) * column_of(i));
      logits[i] = two.y * core::hardware_exp2((logits[i] - two.x) * call_.rate.narrow);
      logits[i + 1] = two.w * core::hardware_exp2((logits[i + 1] - two.z) * call_.rate.narrow);
    }
    put_targets(logits, reinterpret_cast<const Target*>(notes + sizeof(Curve) * 2 * kLogits));
    if (call_.grad_bias) {
      float added[4] = {logits[0], logits[1], logits[2], logits[3]};
#pragma unroll
      for (int i = 4; i < kLogits; ++i) added[i % 4] += logits[i];
      totals_[0] += added[0] + added[1], totals_[1] += added[2] + added[3];
    }
  }

  __device__ void rescale(float*) const {}

  template <int kValues>
  __device__ __forceinline__ void finish(const float (&sums)[kValues]) const {
    const bool is_whole = arguments_.parts == 1;
    const core::Values weight = is_whole ? call_.grad_weight : core::Values{arguments_.part_sums};
    const core::Values bias = is_whole ? call_.grad_bias : core::Values{arguments_.part_biases};
    const float unit = ldexpf(1, -arguments_.lift());
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce(totals_[half], Add{}, kRowLanes);
      if (!exists(half)) continue;
      const int64_t row = int64_t(blockIdx.y) * call_.weight.rows + row_of(half);
      if (call_.grad_bias && column_of(0) == 0) bias.store(row, total * unit);
      if (!call_.grad_weight) continue;
      const auto store = [&]<class Pair>(Pair* pairs, auto round) {
        pairs += (row * call_.hidden + column_of(0)) / 2;
#pragma unroll
        for (int i = 0; i < kValues; i += 2) {
          if (half_of(i) == half && i / 4 * 8 < call_.hidden)
            pairs[i / 4 * 4] = round(sums[i] * unit, sums[i + 1] * unit);
        }
      };
      if (weight.dtype == core::Dtype::kFloat) {
        store(static_cast<float2*>(weight.data), [](float a, float b) { return float2{a, b}; });
      } else {
        store(static_cast<uint32_t*>(weight.data),
              [](float a, float b) { return round_pair<T>(a, b); });
      }
    }
  }

 private:
  __device__ bool exists(int half) const { return row_of(half) < call_.weight.rows; }

  // Few tiles have a token whose target is among the warp's classes.
  template <int kLogits>
  static __device__ __forceinline__ void put_targets(float (&shares)[kLogits],
                                                     const Target* targets) {
    bool is_here = false;
#pragma unroll
    for (int first = 0; first < 2 * kLogits; first += kWarpThreads) {
      const int column = targets[first + threadIdx.x % kWarpThreads].column;
      is_here |= unsigned(column ^ row_of(0)) < kWarpRows;
    }
    if (!__any_sync(kWholeWarp, is_here)) return;
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      const Target target = targets[column_of(i)];
      if (target.column == row_of(half_of(i))) shares[i] = target.gradient;
    }
  }

  const Arguments& arguments_;
  const NarrowCall& call_;
  float biases_[2], totals_[2] = {};
};

// A thread to each element of a gradient.
__global__ void __launch_bounds__(kBlockThreads)
    add_parts(core::Values gradient, const float* sums, int64_t count, int parts) {
  if (grid_thread() >= count) return;
  float total = 0;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) total += sums[part * count + grid_thread()];
  gradient.store(grid_thread(), total);
}

template <class T, int kWidth>
void sweep_tokens(const Launch& launch, const NarrowCall& call) {
  const auto each = [&](auto kernel, int64_t threads, const auto&... arguments) {
    kernel<<<core::divide_up(threads, kBlockThreads), kBlockThreads, 0, launch.stream>>>(
        arguments...);
    launch.check();
  };
  const int64_t tokens = core::divide_up(call.input.rows, kMostColumns) * kMostColumns;
  BackwardArguments arguments{call};
  if (!call.grad_weight && !call.grad_bias)
    return each(differentiate_tokens<T>, tokens * kLinePacks, arguments);

  const Sweep<T, kWidth, ClassJob<T>> sweep(launch, call.weight, call.input, call.hidden);
  const int64_t classes = call.weight.rows;
  arguments.span = sweep.span_for(kMostColumns);
  arguments.parts = int(core::divide_up(tokens, arguments.span));
  const size_t places = arguments.parts > 1 ? arguments.parts * classes : 0;
  const Scratch scratch =
      launch.allocate(tokens * kNoteBytes + (places * (call.hidden + 1) + 1) * sizeof(float));
  arguments.curves = static_cast<Curve*>(scratch.get());
  arguments.targets = reinterpret_cast<Target*>(arguments.curves + tokens);
  arguments.part_sums = reinterpret_cast<float*>(arguments.targets + tokens);
  arguments.part_biases = arguments.part_sums + places * call.hidden;
  if (kShareExponent<T> != 0) {
    arguments.largest = reinterpret_cast<unsigned*>(arguments.part_biases + places);
    cudaMemsetAsync(arguments.largest, 0, sizeof(unsigned), launch.stream);
    each(find_largest, tokens, arguments);
  }
  each(differentiate_tokens<T>, tokens * kLinePacks, arguments);
  sweep(arguments);
  const auto add = [&](core::Values gradient, const float* sums, int64_t count) {
    if (gradient && places > 0) each(add_parts, count, gradient, sums, count, arguments.parts);
  };
  add(call.grad_weight, arguments.part_sums, classes * call.hidden);
  add(call.grad_bias, arguments.part_biases, classes);
}

void launch_backward(const Launch& launch, const NarrowCall& call) {
  visit_kind(call, [&]<class T, int kWidth>() { sweep_tokens<T, kWidth>(launch, call); });
}

}  // namespace
}  // namespace narrow

void narrow_backward(const Runtime& runtime, const core::NarrowCall& call) {
  Launcher(runtime, false)(narrow::launch_backward, call);
}

}  // namespace flashloss::cuda
