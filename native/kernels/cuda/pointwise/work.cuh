// What the three pointwise kernels share: the start and the end of a call, and the arithmetic on a
// few elements in registers.
#pragma once

#include "core/pointwise/functor.h"
#include "core/pointwise/pointwise_call.h"
#include "cuda/base/pack.cuh"
#include "cuda/base/waves.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {

using core::Operand;
using core::PointwiseCall;

// Neighbouring elements, aligned so that they move in as few accesses as possible.
template <class T, int N>
struct alignas(core::smaller<int>(N * sizeof(T), kPackBytes)) Run {
  T element[N];

  __device__ __forceinline__ T& operator[](int index) { return element[index]; }
  __device__ __forceinline__ const T& operator[](int index) const { return element[index]; }

  static __device__ __forceinline__ Run of(T value) {
    Run run;
    for (T& element : run.element) element = value;
    return run;
  }

  template <class To>
  __device__ __forceinline__ Run<To, N> to() const {
    Run<To, N> run;
    for (int i = 0; i < N; ++i) run[i] = To(core::RealOf<To>(element[i]));
    return run;
  }

  __device__ __forceinline__ T sum() const {
    T total = element[0];
    for (int i = 1; i < N; ++i) total += element[i];
    return total;
  }
};

// What a launch has to compute, which is the same in all its threads. After a right guess, a
// backward has nothing to do.
template <class Real>
struct Work {
  bool loss, gradient;
  Real gradient_scale = 0;

  __device__ __forceinline__ Work(const PointwiseCall& call, const Launch& launch)
      : loss(call.wants_loss()), gradient(call.wants_gradient()) {
    if (grid_thread() == 0) call.guess.learn(call.shared_upstream(), launch.histories);
    if (gradient) gradient_scale = call.gradient_scale<Real>();
  }

  __device__ __forceinline__ bool is_empty() const { return !loss && !gradient; }
};

// Every thread calls it once, with the sum of its own losses.
__device__ __forceinline__ void finish_loss(const PointwiseCall& call, double sum,
                                            const Launch& launch) {
  if (!call.reduced_loss) return;
  grid_sum(sum, launch.scratch, [&](double total) { call.store_reduced_loss(total); });
}

inline __device__ __noinline__ void fail_on_value(double input, double target) {
  const bool input_is_bad = !core::in_unit_interval(input);
  printf("flashloss: binary_cross_entropy's %s should be between 0 and 1, but holds %.9g\n",
         input_is_bad ? "input" : "target", input_is_bad ? input : target);
  __assert_fail("flashloss: value is not between 0 and 1", __FILE__, __LINE__, __func__);
}

// A few elements' arguments, and their results before any weight or upstream gradient.
template <class Math, int N>
struct Elements {
  using Real = typename Math::Real;
  using Values = Run<Real, N>;

  Values x, y, pos_weight = Values::of(1);
  Values losses = {}, slopes = {};  // if left undefined, they would hold registers all the time

  // The first branch is there so that the two formulas share their exponentials.
  template <class Loss>
  __device__ __forceinline__ void evaluate(const Loss& loss, const Work<Real>& work) {
    if (work.loss) assert_in_domain<Loss>();
    if (work.loss && work.gradient) {
      for (int i = 0; i < N; ++i) losses[i] = loss_at(loss, i), slopes[i] = slope_at(loss, i);
    } else if (work.loss) {
      for (int i = 0; i < N; ++i) losses[i] = loss_at(loss, i);
    } else {
      for (int i = 0; i < N; ++i) slopes[i] = slope_at(loss, i);
    }
  }

  template <class Loss>
  __device__ __forceinline__ Real loss_at(const Loss& loss, int i) const {
    return loss.template loss<Math>(x[i], y[i], pos_weight[i]);
  }

  template <class Loss>
  __device__ __forceinline__ Real slope_at(const Loss& loss, int i) const {
    return loss.template input_gradient<Math>(x[i], y[i], pos_weight[i]);
  }

  template <class Loss>
  __device__ __forceinline__ void assert_in_domain() const {
    if constexpr (Loss::kNeedsUnitInterval) {
      bool valid = true;
      for (int i = 0; i < N; ++i)
        valid &= core::in_unit_interval(x[i]) & core::in_unit_interval(y[i]);
      if (valid) return;
      Real bad_x = 0, bad_y = 0;
      for (int i = 0; i < N; ++i) {
        if (!core::in_unit_interval(x[i])) bad_x = x[i];
        if (!core::in_unit_interval(y[i])) bad_y = y[i];
      }
      fail_on_value(bad_x, bad_y);
    }
  }
};

}  // namespace flashloss::cuda
