// The CPU's engine of the pointwise losses. Only the loops over a loaded block are compiled for
// each loss; all of them share the walk, the conversions and the weighting.
#include <c10/util/FunctionRef.h>

#include <iomanip>

#include "core/pointwise_call.h"
#include "cpu/histories.h"
#include "cpu/parallel_sum.h"
#include "cpu/vector_math.h"
#include "generated/DeviceKernels.h"
#include "generated/PointwiseLosses.h"

namespace flashloss::cpu::CPU_CAPABILITY {
namespace {

using core::Operand;
using core::PointwiseCall;

enum class Quantity { kLoss, kInputGradient, kTargetGradient };

template <class Real>
struct Arguments {
  int count;
  bool has_pos_weight;
  Block<Real> x, y, pos_weight;
};

// Fills a block with one quantity of a loss.
template <class Real>
using Formulas = c10::function_ref<void(Quantity, const Arguments<Real>&, Block<Real>&)>;

template <class Real>
void check_unit_interval(const char* name, const Block<Real>& block, int count) {
  for (int i = 0; i < count; ++i) {
    TORCH_CHECK(core::in_unit_interval(block.values[i]), "all elements of ", name,
                " should be between 0 and 1, but flashloss found ", std::setprecision(9),
                block.values[i]);
  }
}

// The functor is a copy, so that the compiler knows that no store changes its options.
template <class Loss, class Real>
void evaluate(const Loss loss, Quantity quantity, const Arguments<Real>& in, Block<Real>& out) {
  using Math = VectorMath<Real>;
  const auto fill = [&, count = in.count, has_pos_weight = in.has_pos_weight](auto formula) {
    for (int i = 0; i < count; i += Math::kLanes) {
      out.set(i,
              formula(in.x.at(i), in.y.at(i), has_pos_weight ? in.pos_weight.at(i) : Math::of(1)));
    }
  };
  if (quantity == Quantity::kInputGradient) {
    fill([&](auto... values) { return loss.template input_gradient<Math>(values...); });
  } else if (quantity == Quantity::kTargetGradient) {
    fill([&](auto... values) { return loss.template target_gradient<Math>(values...); });
  } else {
    if constexpr (Loss::kNeedsUnitInterval) {
      check_unit_interval("input", in.x, in.count);
      check_unit_interval("target", in.y, in.count);
    }
    fill([&](auto... values) { return loss.template loss<Math>(values...); });
  }
}

// One block of a line, with every operand loaded.
template <class Real>
class Segment {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;

 public:
  Segment(const PointwiseCall& call, Formulas<Real> formulas, const core::PointwisePlace& place,
          int count)
      : call_(call), formulas_(formulas), place_(place), count_(count) {
    arguments_.count = count;
    arguments_.has_pos_weight = bool(call.pos_weight);
    load(arguments_.x, call.input, place.input);
    load(arguments_.y, call.target, place.target);
    load(arguments_.pos_weight, call.pos_weight, place.pos_weight);
    load(weight_, call.weight, place.weight);
  }

  // Returns the sum of the losses, unless it stores them.
  double losses() {
    formulas_(Quantity::kLoss, arguments_, out_);
    for (int i = 0; call_.weight && i < count_; i += Math::kLanes) {
      out_.set(i, core::weighted<Math>(weight_.at(i), out_.at(i)));
    }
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

  void gradients() {
    Block<Real> upstream;
    if (!call_.shares_upstream) load(upstream, call_.upstream, place_.upstream);
    const Vector scale = Math::of(call_.gradient_scale<Real>());
    const auto write = [&](Quantity quantity, const Operand& gradient, int64_t offset) {
      if (!gradient) return;
      formulas_(quantity, arguments_, out_);
      for (int i = 0; i < count_; i += Math::kLanes) {
        const Vector factor = call_.shares_upstream ? scale : upstream.at(i) * scale;
        out_.set(i, (call_.weight ? weight_.at(i) * factor : factor) * out_.at(i));
      }
      store(gradient, offset);
    };
    write(Quantity::kInputGradient, call_.grad_input, place_.grad_input);
    write(Quantity::kTargetGradient, call_.grad_target, place_.grad_target);
  }

 private:
  C10_NOINLINE void load(Block<Real>& block, const Operand& operand, int64_t offset) const {
    if (!operand) return;
    block.load(operand.data, operand.dtype, offset, operand.stride[0], count_);
    block.pad(count_, 0);
  }

  C10_NOINLINE void store(const Operand& operand, int64_t offset) const {
    out_.store(operand.data, operand.dtype, offset, operand.stride[0], count_);
  }

  const PointwiseCall& call_;
  const Formulas<Real> formulas_;
  const core::PointwisePlace& place_;
  const int count_;
  Arguments<Real> arguments_;
  Block<Real> weight_, out_;
};

template <class Real>
C10_NOINLINE void run(const PointwiseCall& call, Formulas<Real> formulas) {
  const bool wants_loss = call.wants_loss(), wants_gradient = call.wants_gradient();
  if (!wants_loss && !wants_gradient) return;
  const double total = parallel_sum(call.count, kPieceElements, [&](int64_t begin, int64_t end) {
    double sum = 0;
    while (begin < end) {
      const int64_t line = begin / call.size[0], column = begin % call.size[0];
      const int count =
          int(std::min({end - begin, call.size[0] - column, int64_t(Block<Real>::kSize)}));
      const core::PointwisePlace place(call, line, column);
      Segment<Real> segment(call, formulas, place, count);
      if (wants_loss) sum += segment.losses();
      if (wants_gradient) segment.gradients();
      begin += count;
    }
    return sum;
  });
  if (call.reduced_loss) call.store_reduced_loss(total);
}

}  // namespace

void pointwise(const PointwiseCall& call) {
  with_history(call.guess, [&](const core::Guess& guess, core::UpstreamHistory* history) {
    guess.learn(call.shared_upstream(), history);
  });
  visit_pointwise_loss(call.functor, call.options, [&](const auto& loss) {
    const auto formulas = [&](Quantity quantity, const auto& arguments, auto& out) {
      evaluate(loss, quantity, arguments, out);
    };
    call.in_double ? run<double>(call, formulas) : run<float>(call, formulas);
  });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
