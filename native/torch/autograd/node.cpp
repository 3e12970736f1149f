// The autograd node of every loss.
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "autograd/forward_record.h"
#include "autograd/guess.h"
#include "autograd/higher_derivatives.h"

namespace flashloss::autograd {
namespace {

using torch::autograd::AutogradContext;

bool under_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

bool inside_a_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool is_eager(const Members& members) {
  return thread_is_unwatched() && std::ranges::all_of(members.tensors, [](const auto& member) {
           return is_ordinary(*member.tensor);
         });
}

bool is_transformed(const at::Tensor& gradient) {
  return has_tangent(gradient) || gradient.key_set().has(c10::DispatchKey::Batched);
}

// The start of the saved tuple, which goes on with the loss's members that are not tensors.
enum SavedValue { kFactory, kSavesRecord, kEarlyKind, kDefinedMembers, kFirstMember };

// Tensors go through autograd's own saving, so hooks see them. The rest is a tuple, since compiled
// autograd must be able to hash it.
void save(AutogradContext& context, Loss& loss, const Step& step) {
  // A tracer has to see the early work too. An eager forward's stays in the record, where a
  // backward can take it away.
  const EarlyWork traced_early = step.eager ? EarlyWork() : std::exchange(loss.early, {});
  const bool saves_carrier = step.eager && under_hooks() && !loss.saves_as_stock();
  const bool saves_lease = !saves_carrier && !loss.early.tensors.empty();
  std::vector<c10::IValue> values;
  values.reserve(32);
  values.insert(values.end(), {reinterpret_cast<int64_t>(loss.factory()),
                               saves_carrier || saves_lease, traced_early.kind, 0});
  Members members{.save_to = &values};
  loss.visit(members);
  const c10::Device device = step.eager ? loss.inputs()[0]->device() : at::kCPU;
  const at::Tensor carrier = ForwardRecord::make(members, device, std::move(loss.early));

  Tensors tensors;
  tensors.reserve(members.tensors.size());
  // First, so that checkpointing notices if the switch flips before it recomputes: it matches saved
  // tensors by their order and shape alone.
  if (saves_carrier) tensors.push_back(carrier);
  if (saves_lease) tensors.push_back(ForwardRecord::lease(carrier));
  // Most are undefined, and even those are slow to save.
  std::bitset<63> defined;
  for (size_t place = 0; place < members.tensors.size(); ++place) {
    const at::Tensor& tensor = *members.tensors[place].tensor;
    defined.set(place, tensor.defined());
    if (tensor.defined()) tensors.push_back(tensor);
  }
  values[kDefinedMembers] = int64_t(defined.to_ullong());
  tensors.insert(tensors.end(), traced_early.tensors.begin(), traced_early.tensors.end());
  context.save_for_backward(std::move(tensors));
  context.saved_data["values"] = c10::ivalue::Tuple::create(std::move(values));
  context.saved_data["record"] = carrier;
}

struct Restored {
  std::unique_ptr<Loss> loss;
  Members members;
  at::Tensor carrier;
  bool has_traced_early_work;
};

Restored restore(AutogradContext& context) {
  Restored restored{.carrier = context.saved_data["record"].toTensor()};
  if (const ForwardRecord* record = ForwardRecord::in(restored.carrier)) {
    record->check_before_unpacking();
  }
  Tensors tensors = context.get_saved_variables();
  const c10::IValue* values = context.saved_data["values"].toTupleRef().elements().begin();
  restored.loss = reinterpret_cast<Loss::Factory>(values[kFactory].toInt())();
  restored.members.restore_from = values + kFirstMember;
  restored.loss->visit(restored.members);

  auto next = tensors.begin();
  if (values[kSavesRecord].toBool() && ForwardRecord::in(*next++)) restored.carrier = tensors[0];
  const std::bitset<63> defined(values[kDefinedMembers].toInt());
  for (size_t place = 0; place < restored.members.tensors.size(); ++place) {
    if (defined[place]) *restored.members.tensors[place].tensor = std::move(*next++);
  }
  restored.loss->early = {.tensors = {next, tensors.end()}, .kind = values[kEarlyKind].toInt()};
  restored.has_traced_early_work = next != tensors.end();
  return restored;
}

Tensors run_backward(const Restored& restored, Step step, Tensors upstream) {
  Loss& loss = *restored.loss;
  for (at::Tensor& gradient : upstream) {
    if (gradient.defined() && gradient.layout() != at::kStrided) gradient = gradient.to_dense();
  }
  step.eager = is_eager(restored.members) && std::ranges::all_of(upstream, is_ordinary);
  const bool transformed = under_functorch() || std::ranges::any_of(upstream, is_transformed);
  const bool by_kernels = !at::GradMode::is_enabled() && !transformed;

  if (ForwardRecord* const record = ForwardRecord::in(restored.carrier)) {
    if (step.eager && by_kernels && !restored.has_traced_early_work) {
      step.record = record;
      loss.early = record->early_work();
    }
    if (!by_kernels) record->share_saved_tensors();
    if (!step.is_retained()) record->release_early_work();
    record->check(restored.members,
                  [&](const at::Tensor& member) { return !by_kernels || loss.reads(member); });
  }
  if (by_kernels) return loss.backward(step, upstream);
  loss.early = {};
  return step.eager && !transformed && loss.count_parts() > 0
             ? differentiable_gradients(loss, step, upstream)
             : gradients_by_formula(loss, step, upstream);
}

}  // namespace

struct LossBackward : torch::autograd::Function<LossBackward> {
  static constexpr bool is_traceable = true;

  static Tensors forward(AutogradContext* context, at::TensorList, Loss* loss, const Step& step) {
    note_pass();
    const Tensors outputs = loss->forward(step);
    context->set_materialize_grads(false);
    save(*context, *loss, step);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, Tensors upstream) {
    note_pass();
    const Restored restored = restore(*context);
    // The node has an edge for each input that is defined.
    c10::SmallVector<size_t, 6> inputs_with_edges;
    Step step;
    const Inputs inputs = restored.loss->inputs();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i]->defined()) continue;
      step.needed[i] = context->needs_input_grad(inputs_with_edges.size());
      inputs_with_edges.push_back(i);
    }
    Tensors results(inputs_with_edges.size() + 2);  // the loss and the step have none
    if (step.needed.none() || std::ranges::none_of(upstream, &at::Tensor::defined)) return results;
    const Tensors gradients = run_backward(restored, step, std::move(upstream));
    for (size_t edge = 0; edge < inputs_with_edges.size(); ++edge) {
      if (step.needed[inputs_with_edges[edge]]) results[edge] = gradients[inputs_with_edges[edge]];
    }
    return results;
  }
};

bool Step::is_retained() const { return torch::autograd::get_current_graph_task_keep_graph(); }

bool Step::claim_early_work() const { return record && record->claim_early_work(); }

bool Step::claim_to_overwrite(const at::Tensor& saved) const {
  return record && !is_retained() && record->claim_to_overwrite(saved);
}

at::Tensor stand_in(const at::Tensor& original, at::Tensor values) {
  namespace impl = torch::autograd::impl;
  if (needs_gradient(original)) impl::set_gradient_edge(values, impl::gradient_edge(original));
  return values;
}

Tensors differentiate(Loss&& loss) {
  const Inputs inputs = loss.inputs();
  const Members members = loss.members();
  const bool beyond_kernels = std::ranges::any_of(members.tensors, [&](const auto& member) {
    return has_tangent(*member.tensor) ||
           (needs_gradient(*member.tensor) && std::ranges::count(inputs, member.tensor) == 0);
  });
  if (beyond_kernels || under_functorch()) return run_formula(loss);

  Step step{.eager = is_eager(members)};
  for (size_t i = 0; i < inputs.size(); ++i) step.needed[i] = needs_gradient(*inputs[i]);
  if (step.needed.none()) return loss.forward(step);

  // Autograd refuses to save a tensor from inference mode, where stock often saves a copy.
  for (const auto& [name, tensor] : members.tensors) {
    if (tensor->defined() && tensor->is_inference()) *tensor = tensor->clone();
  }
  // Hooks mean that memory is short, and checkpointing would do the work twice. But the backward of
  // a recomputation follows at once.
  step.may_work_early = !under_hooks() || (step.eager && inside_a_backward());
  c10::SmallVector<at::Tensor, 6> defined;
  for (const at::Tensor* input : inputs) {
    if (input->defined()) defined.push_back(*input);
  }
  return LossBackward::apply(at::TensorList(defined), &loss, step);
}

}  // namespace flashloss::autograd
