// The kernel for any strides and dtypes, for float64, and for the target's gradient.
#pragma once

#include "cuda/pointwise/work.cuh"

namespace flashloss::cuda {

// `valid` of N neighbours; the others load as zero. As one access where they allow it. Inlining
// these two for every operand would take most of the time that a loss needs to compile.
template <class Real, int N>
__device__ __noinline__ Run<Real, N> load_any(const void* base, core::Dtype dtype, int64_t offset,
                                              int64_t stride, int valid) {
  return core::visit_any(dtype, [&]<class T>(core::Type<T>) {
    const T* const data = static_cast<const T*>(base) + offset;
    if (stride == 1 && valid == N && misalignment<alignof(Run<T, N>)>(data) == 0) {
      const Run<T, N> run = *reinterpret_cast<const Run<T, N>*>(data);
      return run.template to<Real>();
    }
    Run<Real, N> values;
    for (int i = 0; i < N; ++i) values[i] = i < valid ? Real(data[i * stride]) : 0;
    return values;
  });
}

template <class Real, int N>
__device__ __noinline__ void store_any(void* base, core::Dtype dtype, int64_t offset,
                                       int64_t stride, int valid, Run<Real, N> values) {
  core::visit_floating(dtype, [&]<class T>(core::Type<T>) {
    T* const data = static_cast<T*>(base) + offset;
    const Run<T, N> run = values.template to<T>();
    if (stride == 1 && valid == N && misalignment<alignof(Run<T, N>)>(data) == 0) {
      *reinterpret_cast<Run<T, N>*>(data) = run;
    } else {
      for (int i = 0; i < N; ++i) {
        if (i < valid) data[i * stride] = run[i];
      }
    }
  });
}

// Does the work on up to N neighbours of a line. Returns the sum of their losses, if that is
// wanted.
template <class Math, int N, class Loss, class Real>
__device__ __forceinline__ double do_group(const PointwiseCall& call, const Loss& loss,
                                           const Work<Real>& work, int64_t line, int64_t column) {
  const int valid = int(core::smaller<int64_t>(N, call.size[0] - column));
  const core::PointwisePlace place(call, line, column);
  const auto load = [&](const Operand& operand, int64_t offset) {
    return operand
               ? load_any<Real, N>(operand.data, operand.dtype, offset, operand.stride[0], valid)
               : Run<Real, N>::of(1);
  };
  const Elements<Math, N> group{load(call.input, place.input), load(call.target, place.target),
                                load(call.pos_weight, place.pos_weight)};
  const Run<Real, N> weight = load(call.weight, place.weight);
  Run<Real, N> out;
  const auto store = [&](const Operand& operand, int64_t offset) {
    store_any(operand.data, operand.dtype, offset, operand.stride[0], valid, out);
  };
  const auto set = [&](int i, Real value) {
    out[i] = core::unless_masked<Math>(Loss::kWeightMasks, weight[i], value);
  };

  if (work.gradient) {
    Run<Real, N> factor = Run<Real, N>::of(1);
    if (!call.shares_upstream) factor = load(call.upstream, place.upstream);
    for (int i = 0; i < N; ++i) factor[i] = weight[i] * (factor[i] * work.gradient_scale);
    if (call.grad_input) {
      for (int i = 0; i < N; ++i) set(i, factor[i] * group.slope_at(loss, i));
      store(call.grad_input, place.grad_input);
    }
    // With N = 1 this is the tail of another kernel, which is never asked for this gradient.
    if (N > 1 && call.grad_target) {
      for (int i = 0; i < N; ++i) {
        set(i, factor[i] * loss.template target_gradient<Math>(group.x[i], group.y[i],
                                                               group.pos_weight[i]));
      }
      store(call.grad_target, place.grad_target);
    }
  }
  if (!work.loss) return 0;
  group.template assert_in_domain<Loss>();
  for (int i = 0; i < N; ++i) {
    set(i, i < valid ? core::weighted<Math>(weight[i], group.loss_at(loss, i)) : 0);
  }
  if (call.losses) store(call.losses, place.losses);
  return out.sum();
}

// The last elements of a call with one line, which are too few to fill a pack.
template <class T, class Loss>
__device__ __forceinline__ double do_tail(const PointwiseCall& call, const Loss& loss,
                                          const Work<float>& work) {
  const int64_t column = (call.count & -Pack<T>::kSize) + grid_thread();
  return column < call.count ? do_group<core::MathFor<T>, 1>(call, loss, work, 0, column) : 0;
}

template <class Real>
inline constexpr int kGroupElements = kPackBytes / sizeof(Real);

template <class Real>
FLASHLOSS_INLINE int64_t groups_per_line(const PointwiseCall& call) {
  return core::divide_up(call.size[0], kGroupElements<Real>);
}

template <class Loss, class Real>
__global__ void __launch_bounds__(kBlockThreads)
    pointwise_general(const __grid_constant__ PointwiseCall call, const Loss loss,
                      const Launch launch, const Waves waves, int64_t groups) {
  const Work<Real> work(call, launch);
  if (work.is_empty()) return;
  double sum = 0;
  const Waves::Share share = waves.own_share();
  const int64_t end = core::smaller(share.end * kBlockThreads, groups);
  for (int64_t group = share.first * kBlockThreads + threadIdx.x; group < end;
       group += waves.part_blocks * kBlockThreads) {
    const int64_t line = call.dims > 1 ? group / groups_per_line<Real>(call) : 0;
    const int64_t column = (group - line * groups_per_line<Real>(call)) * kGroupElements<Real>;
    sum += do_group<core::ScalarMath<Real>, kGroupElements<Real>>(call, loss, work, line, column);
  }
  finish_loss(call, sum, launch);
}

}  // namespace flashloss::cuda
