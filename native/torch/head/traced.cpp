// The head as operators. Two are for a tracer, so their results' shapes cannot depend on the
// targets. Two more let linear_token_loss add up the gradients of a batch's parts.
#include "head/head.h"

namespace flashloss::head {

// An operator's results must be tensors, so an absent one travels as an empty one of bytes.
static Tensors absent_as_empty(Tensors tensors, const Tensor& like) {
  for (Tensor& tensor : tensors) {
    if (!tensor.defined()) tensor = like.new_empty({0}, at::kByte);
  }
  return tensors;
}

Memory Memory::from(at::TensorList list) {
  if (list.empty()) return {};
  const auto at = [&](int i) {
    return list[i].defined() && list[i].scalar_type() == at::kByte ? Tensor() : list[i];
  };
  return {at(0), at(1), at(2), at(3), at(4), {at(5), at(6), at(7), at(8), at(9), at(10)}};
}

Tensors Memory::to_list() const {
  return {selection,    summaries,   picked_logits,     matrix,
          shifts,       sums.input,  sums.weight,       sums.bias,
          sums.scaling, sums.factor, sums.token_factors};
}

std::pair<Tensors, Memory> trace_forward(const Plan& plan, Work work) {
  const auto [outputs, memory] = dispatch::_head_forward(int64_t(work), plan.needed, plan.head);
  return {outputs, Memory::from(memory)};
}

std::tuple<Tensors, Tensors> forward_operator(int64_t early_work, Needs needed, const Head& head) {
  loss_of(head)->check();
  const Work work{early_work};
  const bool keeps = work == Work::kKeepMatrix;
  const Tensor selection = select_tokens(head, !keeps);
  const c10::SymInt tokens = (selection.defined() ? selection : head.problem.target).sym_numel();
  auto [outputs, memory] = run_forward(plan_call(head, needed, {tokens, work}), work, selection);
  if (!keeps) memory.selection = Tensor();
  return {outputs, absent_as_empty(memory.to_list(), head.problem.input)};
}

Tensors trace_backward(const Head& head, Backward backward) {
  return dispatch::_head_backward(
      backward.upstream, absent_as_empty(backward.memory.to_list(), head.problem.input),
      int64_t(backward.done), int64_t(backward.serving_sum), backward.needed, head);
}

Tensors backward_operator(const RowUpstream& upstream, at::TensorList memory, int64_t done,
                          int64_t serving_sum, Needs needed, const Head& head) {
  const LinearProblem& problem = head.problem;
  Tensors gradients(needed.size());
  if (problem.input.is_meta()) {
    const Tensor likes[] = {problem.input, problem.linear_weight, problem.linear_bias,
                            problem.input.new_empty({2}, at::kDouble)};
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!needed[i]) continue;
      gradients[i] = likes[i].new_empty_symint(
          likes[i].sym_sizes(),
          i == kOfWeight ? weight_gradient_dtype(head) : likes[i].scalar_type());
    }
  } else {
    gradients =
        run_backward(head, {needed, upstream, Work{done}, Work{serving_sum}, Memory::from(memory),
                            /*has_selection=*/Work{done} == Work::kKeepMatrix});
  }
  return absent_as_empty(std::move(gradients), problem.input);
}

Tensors add_gradients_operator(const std::optional<Tensor>& weight_sum, const RowUpstream& upstream,
                               at::TensorList memory, Needs needed, const Head& given) {
  Head head = given;
  head.uncast_dtype = real_type(head.problem.input);
  return run_backward(head, {.needed = needed,
                             .upstream = upstream,
                             .done = Work::kKeepMatrix,
                             .memory = Memory::from(memory),
                             .has_selection = true,
                             .may_overwrite = true,
                             .weight_sum = weight_sum.value_or(Tensor())});
}

void scale_operator(Tensor& result, const Tensor& total, const Tensor& factor) {
  scale_into(result, total, factor);
}

}  // namespace flashloss::head
