#include "autograd/pointwise.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/hash.h>

#include "autograd/formula_parts.h"
#include "autograd/guess.h"
#include "autograd/inside_stock.h"
#include "generated/PointwiseLosses.h"

namespace flashloss::autograd {
namespace {

using at::Tensor;

struct FormulaMath : TensorMath {
  static Tensor of_float64(double x) { return at::scalar_tensor(x, at::kDouble); }
};

Tensor pointwise_formula(const PointwiseProblem& problem) {
  const int functor = ops::check_pointwise(problem).functor;
  const at::ScalarType real =
      problem.target.scalar_type() == at::kDouble ? at::kDouble : ops::real_type(problem.input);
  Tensor x = problem.input.to(real), y = problem.target.to(real);
  const Tensor pos_weight =
      problem.pos_weight.defined() ? problem.pos_weight.to(real) : FormulaMath::of(1);
  Tensor losses;
  const double options[] = {problem.first_option, problem.second_option};
  visit_pointwise_loss(functor, options, [&]<class Functor>(const Functor& loss) {
    if (Functor::kWeightMasks && problem.weight.defined()) {
      // Only where 0 times the element would be NaN, since the weight's own gradient needs the
      // rest.
      Tensor is_unusable = (x - y).square().isfinite().logical_not();
      if (problem.divisor.defined()) is_unusable = is_unusable | (problem.divisor == 0);
      const Tensor is_masked = is_unusable & (problem.weight == 0);
      x = at::where(is_masked, 0, x);
      y = at::where(is_masked, 0, y);
    }
    if constexpr (std::is_same_v<Functor, core::BinaryCrossEntropy>) {
      // Its gradient has a floor of its own, which is not the derivative of the loss's. The
      // override would answer this call with the node that is asking.
      const InsideStock inside_stock;
      losses = at::binary_cross_entropy(x, y, {}, at::Reduction::None);
    } else {
      losses = loss.template loss<FormulaMath>(x, y, pos_weight);
    }
  });
  return reduce(weighted(problem.weight, losses), problem.reduction, problem.divisor);
}

struct Pointwise : LossOf<Pointwise> {
  PointwiseProblem problem;
  ops::PointwiseFormat format;
  bool stock_saves_arguments = true;
  double share_of_mean = 1;  // that a part has
  // What the forward reads, if the problem's tensors only stand in for these.
  std::optional<PointwiseProblem> arguments;
  // If so, the forward writes a positive multiple of the difference's signs into problem.input,
  // whose target is 0. L1's gradient is the same for that problem.
  bool holds_signs = false;

  // The tensors are in stock's order.
  void visit(Members& members) override {
    members("pos_weight", problem.pos_weight);
    members("input", problem.input);
    members("target", problem.target);
    members("weight", problem.weight);
    members("divisor", problem.divisor);
    members("loss", problem.loss);
    members("first_option", problem.first_option);
    members("second_option", problem.second_option);
    members("reduction", problem.reduction);
    members("dtype", format.dtype);
    members("layout", format.loss);
    members("gradient's layout", format.gradient);
    members("holds_signs", holds_signs);
  }

  bool saves_as_stock() const override { return stock_saves_arguments; }

  Inputs inputs() override { return {&problem.input, &problem.target}; }

  Tensors forward(const Step& step) override {
    if (!step.eager) return {dispatch::_pointwise_forward(problem)};
    GradientGuess guess;
    if (can_guess(step)) {
      const auto make = takes_turns() ? GradientGuess::make_in_turn : GradientGuess::make;
      guess = make(step, problem.input, kind());
    }
    const PointwiseProblem& given = arguments ? *arguments : problem;
    if (guess.for_kernel && !holds_signs) {
      guess.gradient = ops::new_pointwise_gradient(given, format, given.input.scalar_type());
    }
    early = guess.as_early_work();
    const Tensor& written = holds_signs ? problem.input : guess.gradient;
    return {ops::pointwise_forward(given, format, {guess.for_kernel, written, holds_signs})};
  }

  Tensors backward(const Step& step, const Tensors& upstream) override {
    const std::array<bool, 2> needed = {step.needed[0], step.needed[1]};
    if (!step.eager) {
      const auto [input, target] = dispatch::_pointwise_backward(upstream[0], needed, problem);
      if (format.gradient != ops::Layout::kContiguous) return {input, target};
      return {input.contiguous(), target.contiguous()};
    }
    if (takes_turns()) note_backward_in_turn(early);
    GradientGuess guess = GradientGuess::take(step, early, kind());
    if (guess.for_kernel && holds_signs) {
      if (!step.claim_to_overwrite(problem.input)) guess = {};
      guess.gradient = problem.input.detach();
    }
    const auto [input, target] = ops::pointwise_backward(upstream[0], needed, problem, format,
                                                         {guess.for_kernel, guess.gradient});
    return {input, target};
  }

  Tensors formula() const override {
    const Tensor loss = pointwise_formula(problem);
    return {(share_of_mean == 1 ? loss : loss * share_of_mean).to(format.dtype)};
  }

  int64_t count_parts() const override {
    return parts_for(problem.input.numel(), problem.input.sizes());
  }

  void keep_part(const Part& part, Tensors& upstream) override {
    const int64_t dim = longest_dim(problem.input.sizes()), whole = problem.input.numel();
    for (const auto& member : members().tensors) part.keep(*member.tensor, dim);
    part.keep(upstream[0], dim);
    if (problem.reduction == "mean" && !problem.divisor.defined() && part.count > 1) {
      share_of_mean = double(problem.input.numel()) / double(whole);
    }
  }

 private:
  // A checkpoint's recomputation could hand its gradient over only in a saved tensor that stock's
  // node lacks, so nothing is guessed under hooks.
  bool can_guess(const Step& step) const {
    return step.needed[0] && !step.needed[1] && problem.reduction != "none" &&
           !at::SavedTensorDefaultHooks::get_hooks();
  }

  // Whether an early gradient would be a buffer that stock, whose place we take, does not have.
  bool takes_turns() const { return format.gradient != ops::Layout::kDirect && !holds_signs; }

  size_t kind() const {
    return c10::get_hash(problem.loss, int(problem.input.scalar_type()),
                         problem.reduction == "mean");
  }
};

// The input in the shape that it shares with the target. Autograd sums its gradient.
Tensor broadcast_input(const PointwiseProblem& problem) {
  const c10::SymIntArrayRef own = problem.input.sym_sizes(), other = problem.target.sym_sizes();
  ops::Shape shape(own.begin(), own.end());
  bool grows = other.size() > own.size();
  if (grows) shape.insert(shape.begin(), other.begin(), other.end() - own.size());
  auto size = shape.rbegin();
  for (auto wanted = other.rbegin(); wanted != other.rend(); ++wanted, ++size) {
    if (TORCH_GUARD_OR_FALSE(size->sym_eq(1)) && TORCH_GUARD_OR_TRUE(wanted->sym_ne(1))) {
      *size = *wanted;
      grows = true;
    }
  }
  return grows ? problem.input.expand_symint(shape) : problem.input;
}

// As a weighted loss that is 1 everywhere. aten's sum would convert the weights first, and loses
// digits on an expanded view.
Tensor sum_of_weights(const Tensor& weight, const at::TensorOptions& options) {
  const c10::SymIntArrayRef shape = weight.sym_sizes();
  // The quick kernels need an input that has neighbours in memory.
  const c10::SymIntArrayRef line = shape.slice(shape.size() - (shape.size() > 1));
  return pointwise_loss({.loss = "l1_loss",
                         .input = at::ones_symint(line, options).expand_symint(shape),
                         .target = at::scalar_tensor(0, options).expand_symint(shape),
                         .weight = weight,
                         .reduction = "sum"});
}

// Something of the input's shape and dtype that takes no memory.
Tensor placeholder_for(const Tensor& input, const Tensor& target) {
  // The quick kernels need an input that has neighbours in memory.
  const bool target_serves = target.dtype() == input.dtype() && target.device() == input.device() &&
                             !target.is_inference();
  return (target_serves ? target : input.new_zeros({})).expand(input.sizes()).variable_data();
}

// Frees the backward from the arguments that stock's does not read.
void save_no_more_than(core::StockSaves saves, Pointwise& loss) {
  using Saves = core::StockSaves;
  Tensor &input = loss.problem.input, &target = loss.problem.target;
  const bool learns_target = needs_gradient(target);
  loss.stock_saves_arguments = saves == Saves::kArguments;
  if (loss.stock_saves_arguments || !(needs_gradient(input) || learns_target)) return;
  if (saves == Saves::kNeither) target = target.clone();
  const PointwiseProblem& given = loss.arguments.emplace(loss.problem);
  if (saves == Saves::kSignsOfDifference) {
    loss.holds_signs = true;
    input = stand_in(input, ops::new_pointwise_gradient(given, loss.format, input.scalar_type()));
    target = learns_target
                 ? stand_in(target, target.new_zeros({}).expand(target.sizes()).variable_data())
                 : at::scalar_tensor(0, input.scalar_type());
  } else if (!learns_target) {
    input = stand_in(input, placeholder_for(input, target));  // its gradient has no use for it
  } else if (saves == Saves::kNeither) {
    input = input.clone();
  }
}

}  // namespace

Tensor pointwise_loss(const PointwiseProblem& problem,
                      std::optional<ops::PointwiseFormat> stock_format) {
  ops::check_float("input", problem.input);
  const ops::PointwiseRules rules = ops::pointwise_rules(problem);
  Pointwise loss;
  PointwiseProblem& own = loss.problem = problem;
  if (rules.pairing == core::Pairing::kSymmetric) {
    ops::check_shape("weight", problem.weight, problem.input.sym_sizes());
    own.input = broadcast_input(problem);
  }
  if (rules.mean_divides_by_weight && problem.weight.defined() && problem.reduction == "mean") {
    ops::check_factor("weight", problem.weight, problem.input.sym_sizes(), problem.input);
    const at::TensorOptions options = problem.input.options();
    const bool is_double = ops::direct_loss_type(own) == at::kDouble;
    own.divisor = sum_of_weights(problem.weight, is_double ? options.dtype(at::kDouble) : options);
  }
  const bool is_batch_mean = rules.has_batch_mean && problem.reduction == "batchmean";
  if (is_batch_mean) own.reduction = "sum";
  loss.format = stock_format ? *stock_format : ops::PointwiseFormat{ops::direct_loss_type(own)};
  if (stock_format) save_no_more_than(rules.stock_saves, loss);

  const Tensor result = differentiate(std::move(loss))[0];
  return is_batch_mean && problem.input.dim() > 0 ? result / problem.input.sym_size(0) : result;
}

}  // namespace flashloss::autograd
