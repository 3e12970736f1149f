// What the losses' formulas share. A formula is a loss in aten operators, for torch.func, forward
// mode, higher derivatives and the gradients of weights. It checks its arguments, and computes in
// the input's real_type.
#pragma once

#include <ATen/ATen.h>

#include "core/base/math.h"
#include "ops/checks.h"

namespace flashloss::autograd {

using at::Tensor;

struct TensorMath {
  using Value = Tensor;
  // float32, which a float64 operand promotes, and not the other way round.
  static Tensor of(double x) { return at::scalar_tensor(x, at::kFloat); }
  static Tensor select(const Tensor& condition, const Tensor& a, const Tensor& b) {
    // `where` would copy a constant to the device, and wait for the stream.
    const auto near = [&](const Tensor& x) {
      const c10::Device device = condition.device();
      return x.device() == device ? x : x + at::zeros({}, x.options().device(device));
    };
    return at::where(condition, near(a), near(b));
  }
  static Tensor abs(const Tensor& x) { return x.abs(); }
  static Tensor fma(const Tensor& a, const Tensor& b, const Tensor& c) { return a * b + c; }
  static Tensor divide(const Tensor& a, const Tensor& b) { return a / b; }
  static Tensor reciprocal(const Tensor& x) { return x.reciprocal(); }
  static Tensor exp(const Tensor& x) { return x.exp(); }
  static Tensor log(const Tensor& x) { return x.log(); }
  static Tensor log1p(const Tensor& x) { return x.log1p(); }
  static Tensor tanh(const Tensor& x) { return x.tanh(); }
};

// An absent weight is 1.
inline Tensor weighted(const Tensor& weight, const Tensor& loss) {
  return weight.defined() ? core::weighted<TensorMath>(weight.to(loss.scalar_type()), loss) : loss;
}

struct Targets {
  Tensor kept;
  Tensor index;   // 0 where ignored
  Tensor weight;  // likewise

  Targets(const Tensor& target, const ops::Shape& samples, int64_t ignore_index,
          const Tensor& class_weight, at::ScalarType real) {
    const Tensor wide = target.to(at::kLong).reshape_symint(samples);
    kept = wide != ignore_index;
    index = masked(wide);
    weight = class_weight.defined()
                 ? masked(class_weight.to(real).gather(0, index.flatten()).view_as(index))
                 : kept.to(real);
  }

  Tensor masked(const Tensor& values) const { return at::where(kept, values, 0); }

  // From rows whose classes come last.
  Tensor picked(const Tensor& rows) const {
    return rows.gather(-1, index.unsqueeze(-1)).squeeze(-1);
  }
};

// An absent divisor is the number of losses.
inline Tensor reduce(const Tensor& losses, const std::string& reduction,
                     const Tensor& divisor = {}) {
  if (reduction == "none") return losses;
  if (reduction == "sum") return losses.sum();
  return divisor.defined() ? losses.sum() / divisor.to(losses.scalar_type()) : losses.mean();
}

}  // namespace flashloss::autograd
