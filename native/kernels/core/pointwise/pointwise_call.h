// The parameters of a pointwise loss's forward, backward or both, as TensorIterator laid them out.
#pragma once

#include "core/base/guess.h"
#include "core/base/reduction.h"

namespace flashloss::core {

inline constexpr int kMaxPointwiseDims = 16;

// Strides are in elements, innermost dimension first. An absent operand is null.
struct Operand {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat;
  int64_t stride[kMaxPointwiseDims] = {};

  FLASHLOSS_INLINE explicit operator bool() const { return data != nullptr; }
};

struct PointwiseCall {
  int functor = 0;         // its place in codegen.yaml
  double options[2] = {};  // for its constructor
  bool in_double = false;
  int64_t count = 0;
  int dims = 1;
  int64_t size[kMaxPointwiseDims] = {};
  Operand input, target, weight, pos_weight;
  Divisor divisor;

  // The forward writes one of these.
  Operand losses;
  Values reduced_loss;

  // A forward that guesses has the first two as well, and its upstream value is the guess. Without
  // an upstream gradient, each element's own derivative is written.
  Operand upstream, grad_input, grad_target;
  bool shares_upstream = false;  // every element has the same
  Guess guess;

  FLASHLOSS_INLINE bool wants_loss() const { return losses || reduced_loss; }

  FLASHLOSS_INLINE Values shared_upstream() const { return {upstream.data, upstream.dtype}; }

  FLASHLOSS_INLINE bool wants_gradient() const {
    return (grad_input || grad_target) && guess.needs_gradient_written(shared_upstream());
  }

  // The factor that all elements' gradients have in common.
  template <class Real>
  FLASHLOSS_INLINE Real gradient_scale() const {
    if (!upstream) return 1;
    const Real scale = Real(1 / divisor.value());
    return shares_upstream ? shared_upstream().load<Real>(0) * scale : scale;
  }

  FLASHLOSS_INLINE void store_reduced_loss(double sum) const {
    reduced_loss.store(0, sum / divisor.value());
  }
};

// Where the operands hold the element of a given line and column, a line being one run of the
// innermost dimension.
class PointwisePlace {
 public:
  FLASHLOSS_INLINE PointwisePlace(const PointwiseCall& call, int64_t line, int64_t column)
      : input(column * call.input.stride[0]),
        target(column * call.target.stride[0]),
        weight(column * call.weight.stride[0]),
        pos_weight(column * call.pos_weight.stride[0]),
        losses(column * call.losses.stride[0]),
        upstream(column * call.upstream.stride[0]),
        grad_input(column * call.grad_input.stride[0]),
        grad_target(column * call.grad_target.stride[0]) {
    FLASHLOSS_NO_UNROLL
    for (int dim = 1; dim < call.dims; ++dim) {
      const int64_t outer = dim + 1 < call.dims ? line / call.size[dim] : 0;
      const int64_t index = line - outer * call.size[dim];
      line = outer;
      input += index * call.input.stride[dim];
      target += index * call.target.stride[dim];
      weight += index * call.weight.stride[dim];
      pos_weight += index * call.pos_weight.stride[dim];
      losses += index * call.losses.stride[dim];
      upstream += index * call.upstream.stride[dim];
      grad_input += index * call.grad_input.stride[dim];
      grad_target += index * call.grad_target.stride[dim];
    }
  }

  int64_t input, target, weight, pos_weight, losses, upstream, grad_input, grad_target;
};

template <class Real>
FLASHLOSS_INLINE bool in_unit_interval(Real value) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>)
    return __saturatef(value) == value;  // one compare less
#endif
  return value >= 0 && value <= 1;
}

}  // namespace flashloss::core
