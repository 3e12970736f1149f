// The CPU's engine of the pointwise losses. Only the loops over a loaded block are compiled for
// each loss; all of them share the walk, the conversions and the weighting.
#include <c10/util/FunctionRef.h>

#include <iomanip>

#include "core/pointwise/functor.h"
#include "core/pointwise/pointwise_call.h"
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

// Each can be read as whole vectors.
template <class Real>
struct Arguments {
  int count;
  const Real *x, *y;
  const Real* pos_weight;  // may be null
};

// Fills a block with one quantity of a loss.
template <class Real>
using Formulas = c10::function_ref<void(Quantity, Arguments<Real>, Block<Real>&)>;

template <class Real>
void check_unit_interval(const char* name, const Real* values, int count) {
  for (int i = 0; i < count; ++i) {
    TORCH_CHECK(core::in_unit_interval(values[i]), "all elements of ", name,
                " should be between 0 and 1, but flashloss found ", std::setprecision(9),
                values[i]);
  }
}

// The functor is a copy, so that the compiler knows that no store changes its options.
template <class Loss, class Real>
void evaluate(const Loss loss, Quantity quantity, const Arguments<Real> in, Block<Real>& out) {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;
  const auto fill = [&](auto formula) {
    for (int i = 0; i < in.count; i += Math::kLanes) {
      out.set(i, formula(Vector::loadu(in.x + i), Vector::loadu(in.y + i),
                         in.pos_weight ? Vector::loadu(in.pos_weight + i) : Math::of(1)));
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

// What fills one block: a part of a line, or several short lines end to end.
struct Extent {
  int columns, lines;

  int count() const { return columns * lines; }

  // Calls copy(offset, stride, count, place in the block, spacing there) for runs that cover it.
  template <class Copy>
  void for_each_run(const Operand& operand, int64_t offset, Copy copy) const {
    const int64_t along = operand.stride[0], across = operand.stride[1];
    if (lines == 1 || across == along * columns) return copy(offset, along, count(), 0, 1);
    if (columns >= lines) {
      for (int i = 0; i < lines; ++i) copy(offset + i * across, along, columns, i * columns, 1);
    } else {
      for (int i = 0; i < columns; ++i) copy(offset + i * along, across, lines, i, columns);
    }
  }
};

// One block, with every operand loaded.
template <class Real>
class Segment {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;

 public:
  Segment(const PointwiseCall& call, Formulas<Real> formulas, bool weight_masks,
          const core::PointwisePlace& place, Extent extent)
      : call_(call),
        formulas_(formulas),
        weight_masks_(weight_masks),
        place_(place),
        extent_(extent),
        count_(extent.count()) {
    arguments_ = {count_, read(call.input, place.input, x_), read(call.target, place.target, y_),
                  read(call.pos_weight, place.pos_weight, pos_weight_)};
    weights_ = read(call.weight, place.weight, weight_);
  }

  // Returns the sum of the losses, unless it stores them.
  double losses() {
    formulas_(Quantity::kLoss, arguments_, out_);
    for (int i = 0; weights_ && i < count_; i += Math::kLanes) {
      const Vector weight = Vector::loadu(weights_ + i);
      out_.set(i, core::unless_masked<Math>(weight_masks_, weight,
                                            core::weighted<Math>(weight, out_.at(i))));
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
    Block<Real> block;
    const Real* const upstream =
        call_.shares_upstream ? nullptr : read(call_.upstream, place_.upstream, block);
    const Vector scale = Math::of(call_.gradient_scale<Real>());
    const auto write = [&](Quantity quantity, const Operand& gradient, int64_t offset) {
      if (!gradient) return;
      formulas_(quantity, arguments_, out_);
      Real* const direct = in_place(gradient, offset);
      Real* const results = direct ? direct : out_.values;
      const Real* const weights = weights_;
      for (int i = 0, count = count_; i < count; i += Math::kLanes) {
        const Vector factor = upstream ? Vector::loadu(upstream + i) * scale : scale;
        if (weights) {
          const Vector weight = Vector::loadu(weights + i);
          core::unless_masked<Math>(weight_masks_, weight, weight * factor * out_.at(i))
              .store(results + i);
        } else {
          (factor * out_.at(i)).store(results + i);
        }
      }
      if (!direct) store(gradient, offset);
    };
    write(Quantity::kInputGradient, call_.grad_input, place_.grad_input);
    write(Quantity::kTargetGradient, call_.grad_target, place_.grad_target);
  }

 private:
  // The operand's own memory, if that holds whole vectors of Real; or null.
  Real* in_place(const Operand& operand, int64_t offset) const {
    constexpr auto kReal = std::is_same_v<Real, float> ? core::Dtype::kFloat : core::Dtype::kDouble;
    const bool fits = operand.dtype == kReal && operand.stride[0] == 1 &&
                      count_ % Math::kLanes == 0 &&
                      (extent_.lines == 1 || operand.stride[1] == extent_.columns);
    return fits ? static_cast<Real*>(operand.data) + offset : nullptr;
  }

  // Null for an absent operand. `copy` holds the values if they have to be converted.
  C10_NOINLINE const Real* read(const Operand& operand, int64_t offset, Block<Real>& copy) const {
    if (!operand) return nullptr;
    if (const Real* const values = in_place(operand, offset)) return values;
    extent_.for_each_run(operand, offset,
                         [&](auto... run) { copy.load(operand.data, operand.dtype, run...); });
    copy.pad(count_, 0);
    return copy.values;
  }

  C10_NOINLINE void store(const Operand& operand, int64_t offset) const {
    extent_.for_each_run(operand, offset,
                         [&](auto... run) { out_.store(operand.data, operand.dtype, run...); });
  }

  const PointwiseCall& call_;
  const Formulas<Real> formulas_;
  const bool weight_masks_;
  const core::PointwisePlace& place_;
  const Extent extent_;
  const int count_;
  Arguments<Real> arguments_;
  const Real* weights_;
  Block<Real> x_, y_, pos_weight_, weight_, out_;
};

template <class Real>
C10_NOINLINE void run(const PointwiseCall& call, Formulas<Real> formulas, bool weight_masks) {
  const bool wants_loss = call.wants_loss(), wants_gradient = call.wants_gradient();
  if (!wants_loss && !wants_gradient) return;
  const double total = parallel_sum(call.count, kPieceElements, [&](int64_t begin, int64_t end) {
    double sum = 0;
    while (begin < end) {
      const int64_t line = begin / call.size[0], column = begin % call.size[0];
      const int64_t room = std::min<int64_t>(end - begin, Block<Real>::kSize);
      Extent extent{int(std::min(room, call.size[0] - column)), 1};
      if (call.dims > 1 && extent.columns == call.size[0]) {
        extent.lines = int(std::min(room / extent.columns, call.size[1] - line % call.size[1]));
      }
      const core::PointwisePlace place(call, line, column);
      Segment<Real> segment(call, formulas, weight_masks, place, extent);
      if (wants_loss) sum += segment.losses();
      if (wants_gradient) segment.gradients();
      begin += extent.count();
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
    call.in_double ? run<double>(call, formulas, loss.kWeightMasks)
                   : run<float>(call, formulas, loss.kWeightMasks);
  });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
