#include "autograd/higher_derivatives.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "ops/checks.h"
#include "ops/thresholds.h"

namespace flashloss::autograd {
namespace {

// A loss's gradients, as a function of its inputs and of its upstream gradients.
struct Gradients : LossOf<Gradients> {
  std::unique_ptr<Loss> loss;
  int64_t needed_bits = 0;  // the outputs are the gradients of these inputs
  Tensors upstream;

  Gradients() = default;
  Gradients(const Loss& loss, int64_t needed_bits, Tensors upstream)
      : loss(loss.clone()), needed_bits(needed_bits), upstream(std::move(upstream)) {}
  Gradients(const Gradients& other) : Gradients(*other.loss, other.needed_bits, other.upstream) {}

  void visit(Members& members) override {
    int64_t factory = loss ? reinterpret_cast<int64_t>(loss->factory()) : 0;
    int64_t outputs = std::ssize(upstream);
    members("factory", factory);
    members("outputs", outputs);
    members("needed", needed_bits);
    if (!loss) loss = reinterpret_cast<Factory>(factory)();
    upstream.resize(outputs);
    loss->visit(members);
    for (at::Tensor& gradient : upstream) members("upstream gradient", gradient);
  }

  Inputs inputs() override {
    Inputs all = loss->inputs();
    for (at::Tensor& gradient : upstream) all.push_back(&gradient);
    return all;
  }

  Tensors forward(const Step&) override {
    return only_needed(loss->backward(first_step(), upstream));
  }

  Tensors formula() const override {
    return only_needed(gradients_by_formula(*loss->clone(), first_step(), upstream));
  }

  Tensors backward(const Step& step, const Tensors& seeds) override {
    if (!step.eager) return gradients_by_formula(*this, step, seeds);
    const int64_t parts = loss->count_parts();
    // Copies of this object hold the totals and the seeds in their inputs' places, so that all
    // three are cut alike.
    Gradients totals = *this, placed_seeds = *this;
    const Inputs whole = inputs();
    const Gradients first_part = part({0, parts});
    for (size_t i = 0; i < whole.size(); ++i) {
      if (!step.needed[i]) continue;
      const bool is_summed_over_parts =
          Gradients(first_part).inputs()[i]->numel() == whole[i]->numel();
      *totals.inputs()[i] = at::zeros_like(
          *whole[i], is_summed_over_parts ? ops::real_type(*whole[i]) : whole[i]->scalar_type());
    }
    const std::vector<size_t> seeded = needed_inputs();
    for (size_t k = 0; k < seeded.size(); ++k) {
      if (seeds[k].defined()) *placed_seeds.inputs()[seeded[k]] = seeds[k];
    }

    for (int64_t index = 0; index < parts; ++index) {
      Gradients own = part({index, parts}), own_totals = totals.part({index, parts}),
                own_seeds = placed_seeds.part({index, parts});
      Tensors part_seeds(seeds.size());
      for (size_t k = 0; k < seeded.size(); ++k) {
        if (seeds[k].defined()) part_seeds[k] = *own_seeds.inputs()[seeded[k]];
      }
      const Tensors found = gradients_by_formula(own, step, part_seeds);
      for (size_t i = 0; i < found.size(); ++i) {
        if (found[i].defined()) own_totals.inputs()[i]->add_(found[i]);
      }
    }
    Tensors gradients(whole.size());
    for (size_t i = 0; i < whole.size(); ++i) {
      if (step.needed[i]) gradients[i] = totals.inputs()[i]->to(whole[i]->scalar_type());
    }
    return gradients;
  }

  std::vector<size_t> needed_inputs() const {
    std::vector<size_t> places;
    for (size_t i = 0; needed_bits >> i; ++i) {
      if (needed_bits >> i & 1) places.push_back(i);
    }
    return places;
  }

 private:
  Step first_step() const { return {.needed = uint64_t(needed_bits), .eager = true}; }

  // An input that the upstream gradients do not reach gets zeros.
  Tensors only_needed(const Tensors& gradients) const {
    Tensors outputs;
    for (const size_t i : needed_inputs()) {
      outputs.push_back(gradients[i].defined() ? gradients[i] : at::zeros_like(*loss->inputs()[i]));
    }
    return outputs;
  }

  Gradients part(const Part& part) const {
    const at::AutoGradMode record(true);
    Gradients narrowed = *this;
    narrowed.loss->keep_part(part, narrowed.upstream);
    return narrowed;
  }
};

}  // namespace

Tensors run_formula(const Loss& loss) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return loss.formula();
}

Tensors gradients_by_formula(Loss& loss, const Step& step, const Tensors& upstream) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode record(true);
  const Inputs inputs = loss.inputs();
  Tensors sources, outputs, seeds, gradients(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    // A fresh alias, or one input that was computed from another would be counted twice.
    if (step.needed[i]) sources.push_back(*inputs[i] = inputs[i]->alias());
  }
  const Tensors all_outputs = run_formula(loss);
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (!upstream[i].defined() || !all_outputs[i].requires_grad()) continue;
    outputs.push_back(all_outputs[i]);
    seeds.push_back(upstream[i]);
  }
  if (outputs.empty()) return gradients;
  const Tensors found =
      torch::autograd::grad(outputs, sources, seeds, create_graph, create_graph, true);
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (step.needed[i]) gradients[i] = found[next++];
  }
  return gradients;
}

Tensors differentiable_gradients(const Loss& loss, const Step& step, const Tensors& upstream) {
  Gradients function(loss, int64_t(step.needed.to_ulong()), upstream);
  const std::vector<size_t> places = function.needed_inputs();
  Tensors gradients(function.loss->inputs().size());
  const Tensors outputs = differentiate(std::move(function));
  for (size_t k = 0; k < places.size(); ++k) gradients[places[k]] = outputs[k];
  return gradients;
}

void Part::keep(at::Tensor& tensor, int64_t dim) const {
  if (count == 1 || !tensor.defined() || tensor.dim() < -dim || tensor.size(dim) == 1) return;
  const int64_t size = tensor.size(dim);
  tensor = tensor.slice(dim, size * index / count, size * (index + 1) / count);
}

int64_t longest_dim(at::IntArrayRef sizes) { return std::ranges::max_element(sizes) - sizes.end(); }

int64_t parts_for(int64_t elements, at::IntArrayRef samples) {
  const int64_t longest = samples.empty() ? 1 : std::ranges::max(samples);
  return std::max<int64_t>(std::min({elements / kFormulaPartElements, kMaxFormulaParts, longest}),
                           1);
}

}  // namespace flashloss::autograd
