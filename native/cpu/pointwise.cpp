#include <iomanip>

#include "core/pointwise_call.h"
#include "cpu/parallel_sum.h"
#include "cpu/vector_math.h"
#include "generated/DeviceKernels.h"
#include "generated/PointwiseLosses.h"

namespace flashloss::cpu::CPU_CAPABILITY {
namespace {

using core::Operand;
using core::PointwiseCall;

// One block of a line, with every operand loaded.
template <class Loss, class Real>
class Segment {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;

 public:
  Segment(const PointwiseCall& call, const core::PointwisePlace& place, int count)
      : call_(call), place_(place), count_(count) {
    load(x_, call.input, place.input);
    load(y_, call.target, place.target);
    load(weight_, call.weight, place.weight);
    load(pos_weight_, call.pos_weight, place.pos_weight);
  }

  // Returns the sum of the losses, unless it stores them.
  double forward() {
    if constexpr (Loss::kNeedsUnitInterval) {
      check_unit_interval("input", x_);
      check_unit_interval("target", y_);
    }
    compute([](Vector x, Vector y, Vector pos_weight, Vector weight, int) {
      return core::weighted<Math>(weight, Loss::template loss<Math>(x, y, pos_weight));
    });
    if (call_.losses) {
      store(call_.losses, place_.losses);
      return 0;
    }
    out_.pad(count_, 0);
    double sum = 0;
    // Four vectors at a time bounds the rounding of the narrow sum.
    for (int i = 0; i < count_;) {
      Vector part = Math::of(0);
      for (int n = 0; n < 4 && i < count_; ++n, i += Math::kLanes) part = part + out_.at(i);
      sum += Math::sum(part);
    }
    return sum;
  }

  void backward() {
    Block<Real> upstream;
    load(upstream, call_.upstream, place_.upstream);
    const Vector scale = Math::of(1 / call_.divisor);
    const auto write = [&](const Operand& gradient, int64_t offset, auto derivative) {
      if (!gradient) return;
      compute([&](Vector x, Vector y, Vector pos_weight, Vector weight, int i) {
        return weight * (upstream.at(i) * scale) * derivative(x, y, pos_weight);
      });
      store(gradient, offset);
    };
    write(call_.grad_input, place_.grad_input,
          [](auto... values) { return Loss::template input_gradient<Math>(values...); });
    write(call_.grad_target, place_.grad_target,
          [](auto... values) { return Loss::template target_gradient<Math>(values...); });
  }

 private:
  void load(Block<Real>& block, const Operand& operand, int64_t offset) const {
    if (!operand) return;
    block.load(operand.data, operand.dtype, offset, operand.stride[0], count_);
    block.pad(count_, 0);
  }

  void store(const Operand& operand, int64_t offset) const {
    out_.store(operand.data, operand.dtype, offset, operand.stride[0], count_);
  }

  template <class Formula>
  void compute(Formula formula) {
    const Vector one = Math::of(1);
    for (int i = 0; i < count_; i += Math::kLanes) {
      out_.set(i, formula(x_.at(i), y_.at(i), call_.pos_weight ? pos_weight_.at(i) : one,
                          call_.weight ? weight_.at(i) : one, i));
    }
  }

  void check_unit_interval(const char* name, const Block<Real>& block) const {
    for (int i = 0; i < count_; ++i) {
      TORCH_CHECK(core::in_unit_interval(block.values[i]), "all elements of ", name,
                  " should be between 0 and 1, but flashloss found ", std::setprecision(9),
                  block.values[i]);
    }
  }

  const PointwiseCall& call_;
  const core::PointwisePlace& place_;
  const int count_;
  Block<Real> x_, y_, weight_, pos_weight_, out_;
};

template <class Loss, class Real>
void run(const PointwiseCall& call) {
  const double total = parallel_sum(call.count, kPieceElements, [&](int64_t begin, int64_t end) {
    double sum = 0;
    while (begin < end) {
      const int64_t line = begin / call.size[0], column = begin % call.size[0];
      const int count =
          int(std::min({end - begin, call.size[0] - column, int64_t(Block<Real>::kSize)}));
      const core::PointwisePlace place(call, line, column);
      Segment<Loss, Real> segment(call, place, count);
      if (call.is_backward()) {
        segment.backward();
      } else {
        sum += segment.forward();
      }
      begin += count;
    }
    return sum;
  });
  if (call.reduced_loss) call.reduced_loss.store(0, total / call.divisor);
}

}  // namespace

void pointwise(const PointwiseCall& call) {
  visit_pointwise_loss(call.functor, [&]<class Loss>(Loss) {
    call.in_double ? run<Loss, double>(call) : run<Loss, float>(call);
  });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
