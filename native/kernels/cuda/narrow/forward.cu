// The forward: a block keeps some tokens, and the classes pass by. It leaves each token's target
// out of its sums, so that a confident token's small terms keep their accuracy.
#include "core/losses/row_summary.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/narrow/sweep.cuh"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda {
namespace narrow {
namespace {

// The classes are cut into segments by their number alone. Each has its own summary, however many
// a block takes, so a token's log-probability does not depend on its batch.
constexpr int kMostSegments = 256, kShortestSegment = 2 * kMostColumns;
// More tokens take several launches, which bounds the scratch memory.
constexpr int kTokensAtOnce = 1 << 15;

constexpr float kLowest = std::numeric_limits<float>::lowest();

// Some classes' greatest logit, and the sum of their exponentials relative to it.
struct alignas(8) Mass {
  float top = kLowest;  // finite, so that masked classes alone give zeros
  float sum = 0;
};

__device__ __forceinline__ float exponential(float logit, float top, float rate) {
  return core::hardware_exp2((logit - top) * rate);
}

// Of all of `lanes` neighbours' classes.
__device__ __forceinline__ Mass merge_lanes(Mass own, float rate, int lanes) {
  const float top = warp_reduce(own.top, Max{}, lanes);
  return {top, warp_reduce(own.sum * exponential(own.top, top, rate), Add{}, lanes)};
}

struct ForwardArguments {
  NarrowCall call;
  int span, parts;
  int segment, segments;
  Mass* masses;          // [token][segment]
  float* target_logits;  // [token]
  float* part_sums;      // [token][part][hidden]
  float* part_tops;      // [token][part], to which those sums are relative
};

template <class T, bool kWithSums>
class TokenJob {
 public:
  using Arguments = ForwardArguments;
  static constexpr bool kSums = kWithSums;

  template <int kColumns>
  static __device__ void start_loading_notes(const Arguments& arguments, uint32_t to, int first) {
    const NarrowCall& call = arguments.call;
    const int column = first + threadIdx.x;
    if (call.bias && threadIdx.x < kColumns)
      start_copy<4>(to + 4 * threadIdx.x, call.bias + column, column < call.weight.rows);
  }

  __device__ TokenJob(const Arguments& arguments, int begin)
      : arguments_(arguments), call_(arguments.call), segment_(begin / arguments.segment) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      targets_[half] = exists(half) ? int(core::RowTarget(call_, row_of(half)).column) : -1;
  }

  template <int kLogits>
  __device__ __forceinline__ void share(float (&logits)[kLogits], const char* notes, int first,
                                        bool is_last) {
    const float rate = call_.rate.narrow;
    if (call_.bias) {
#pragma unroll
      for (int i = 0; i < kLogits; i += 2) {
        const float2 bias = *reinterpret_cast<const float2*>(notes + 4 * column_of(i));
        logits[i] += bias.x, logits[i + 1] += bias.y;
      }
    }
    leave_out_targets_and_padding(logits, first);

    float tops[2] = {own_[0].top, own_[1].top};
#pragma unroll
    for (int i = 0; i < kLogits; ++i) tops[half_of(i)] = fmaxf(tops[half_of(i)], logits[i]);
    if constexpr (kSums) raise_references(tops);

    float added[2][2] = {};
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      const int half = half_of(i);
      const float value = exponential(logits[i], tops[half], rate);
      added[half][i % 2] = i < 4 ? value : added[half][i % 2] + value;
      logits[i] =
          value * (exponential(tops[half], references_[half], rate) * (1 << kShareExponent<T>));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float shrink = exponential(own_[half].top, tops[half], rate);
      own_[half] = {tops[half], fmaf(own_[half].sum, shrink, added[half][0] + added[half][1])};
    }
    if (is_last || first + 2 * kLogits == (segment_ + 1) * arguments_.segment) finish_segment();
  }

  template <int kValues>
  __device__ __forceinline__ void rescale(float (&sums)[kValues]) const {
    if (!has_raised_) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] *= shrinks_[half_of(i)];
  }

  template <int kValues>
  __device__ __forceinline__ void finish(const float (&sums)[kValues]) const {
    if constexpr (kSums) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!exists(half)) continue;
        const int64_t place = int64_t(row_of(half)) * arguments_.parts + blockIdx.y;
        if (column_of(0) == 0) arguments_.part_tops[place] = references_[half];
        float* const row = arguments_.part_sums + place * call_.hidden;
#pragma unroll
        for (int i = 0; i < kValues; i += 2) {
          if (half_of(i) == half && column_of(i) < call_.hidden)
            *reinterpret_cast<float2*>(row + column_of(i)) = {sums[i], sums[i + 1]};
        }
      }
    }
  }

 private:
  __device__ bool exists(int half) const { return row_of(half) < call_.input.rows; }

  // Few tiles have either.
  template <int kLogits>
  __device__ __forceinline__ void leave_out_targets_and_padding(float (&logits)[kLogits],
                                                                int first) const {
    constexpr unsigned kColumns = 2 * kLogits;
    const int columns = call_.weight.rows - first;
    if (columns < kColumns) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        if (column_of(i) >= columns) logits[i] = -float(core::kInfinity);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned target = targets_[half] - first;
      if (!__any_sync(kWholeWarp, target < kColumns)) continue;
      const int own = target - column_of(0);
      float found = 0;
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        if (half_of(i) == half && column_of(i) - column_of(0) == own)
          found = logits[i], logits[i] = -float(core::kInfinity);
      }
      if (target < kColumns && target % 8 / 2 == threadIdx.x % kRowLanes)
        arguments_.target_logits[row_of(half)] = found;
    }
  }

  // The sums are relative to the greatest logit that the block has seen, which seldom changes.
  __device__ __forceinline__ void raise_references(const float (&tops)[2]) {
    has_raised_ = __any_sync(kWholeWarp, tops[0] > references_[0] || tops[1] > references_[1]);
    if (!has_raised_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(references_[half], warp_reduce(tops[half], Max{}, kRowLanes));
      shrinks_[half] = exponential(references_[half], raised, call_.rate.narrow);
      references_[half] = raised;
    }
  }

  __device__ __forceinline__ void finish_segment() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Mass mass = merge_lanes(own_[half], call_.rate.narrow, kRowLanes);
      if (column_of(0) == 0 && exists(half))
        arguments_.masses[row_of(half) * arguments_.segments + segment_] = mass;
      own_[half] = {};
    }
    ++segment_;
  }

  const Arguments& arguments_;
  const NarrowCall& call_;
  int segment_, targets_[2];
  Mass own_[2];  // of this thread's classes in the segment
  float references_[2] = {kLowest, kLowest}, shrinks_[2] = {};
  bool has_raised_ = false;
};

// A warp to each token. The summary's leader has the greatest logit but for the target's, to which
// the weighted rows are relative.
__global__ void __launch_bounds__(kBlockThreads)
    merge_segments(const __grid_constant__ ForwardArguments arguments, float share_unit) {
  const NarrowCall& call = arguments.call;
  const int token = int(grid_thread() / kWarpThreads), lane = threadIdx.x % kWarpThreads;
  if (token >= call.input.rows) return;
  const float rate = call.rate.narrow;
  Mass others;
  for (int segment = lane; segment < arguments.segments; segment += kWarpThreads) {
    const Mass next = arguments.masses[token * arguments.segments + segment];
    const float top = fmaxf(others.top, next.top);
    others = {top, others.sum * exponential(others.top, top, rate) +
                       next.sum * exponential(next.top, top, rate)};
  }
  others = merge_lanes(others, rate, kWarpThreads);

  if (lane == 0) {
    const bool has_target = core::RowTarget(call, token).column >= 0;
    const float target = has_target ? arguments.target_logits[token] : kLowest;
    const bool leads = target >= others.top;
    const float below_max = leads ? others.sum * exponential(others.top, target, rate)
                                  : others.sum - 1 + exponential(target, others.top, rate);
    static_cast<core::RowSummary<float>*>(call.summaries)[token] = {
        leads ? target : others.top, {1, below_max}, target, {others.top}};
  }
  if (!call.weighted_rows) return;
  for (int column = 2 * lane; column < call.hidden; column += 2 * kWarpThreads) {
    float2 total{};
#pragma unroll 8
    for (int part = 0; part < arguments.parts; ++part) {
      const int64_t place = int64_t(token) * arguments.parts + part;
      const float factor = exponential(arguments.part_tops[place], others.top, rate) * share_unit;
      const float2 sum =
          *reinterpret_cast<const float2*>(arguments.part_sums + place * call.hidden + column);
      total = {fmaf(sum.x, factor, total.x), fmaf(sum.y, factor, total.y)};
    }
    *reinterpret_cast<float2*>(call.weighted_rows + int64_t(token) * call.hidden + column) = total;
  }
}

NarrowCall some_tokens(NarrowCall call, int64_t first) {
  call.input.data = static_cast<const uint16_t*>(call.input.data) + first * call.input.pitch;
  call.input.rows = int(std::min<int64_t>(call.input.rows - first, kTokensAtOnce));
  call.targets.data =
      static_cast<const char*>(call.targets.data) + first * core::size_of(call.targets.dtype);
  call.summaries = static_cast<core::RowSummary<float>*>(call.summaries) + first;
  if (call.weighted_rows) call.weighted_rows += first * call.hidden;
  return call;
}

template <class T, int kWidth, bool kSums>
void sweep_classes(const Launch& launch, const NarrowCall& call) {
  const Sweep<T, kWidth, TokenJob<T, kSums>> sweep(launch, call.input, call.weight, call.hidden);
  const int classes = call.weight.rows;
  ForwardArguments arguments{call};
  arguments.segment =
      int(core::divide_up(classes, kMostSegments * kShortestSegment)) * kShortestSegment;
  arguments.segments = int(core::divide_up(classes, arguments.segment));
  arguments.span = sweep.span_for(arguments.segment);
  arguments.parts = int(core::divide_up(classes, arguments.span));

  const size_t tokens = call.input.rows, places = kSums ? tokens * arguments.parts : 0;
  const Scratch scratch = launch.allocate(tokens * arguments.segments * sizeof(Mass) +
                                          (places * (call.hidden + 1) + tokens) * sizeof(float));
  arguments.masses = static_cast<Mass*>(scratch.get());
  arguments.part_sums = reinterpret_cast<float*>(arguments.masses + tokens * arguments.segments);
  arguments.part_tops = arguments.part_sums + places * call.hidden;
  arguments.target_logits = arguments.part_tops + places;
  sweep(arguments);
  merge_segments<<<core::divide_up(tokens * kWarpThreads, kBlockThreads), kBlockThreads, 0,
                   launch.stream>>>(arguments, 1.f / (1 << kShareExponent<T>));
}

void launch_forward(const Launch& launch, const NarrowCall& call) {
  visit_kind(call, [&]<class T, int kWidth>() {
    const auto run =
        call.weighted_rows ? sweep_classes<T, kWidth, true> : sweep_classes<T, kWidth, false>;
    for (int64_t first = 0; first < call.input.rows; first += kTokensAtOnce)
      run(launch, some_tokens(call, first));
  });
}

}  // namespace
}  // namespace narrow

void narrow_forward(const Runtime& runtime, const core::NarrowCall& call) {
  Launcher(runtime, false)(narrow::launch_forward, call);
}

}  // namespace flashloss::cuda
