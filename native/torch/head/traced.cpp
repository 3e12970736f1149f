// The head as two operators, for a tracer. Their results' shapes cannot depend on the targets.
#include <ATen/ATen.h>

#include "head/head.h"

namespace flashloss::ops {

using at::Tensor;

std::vector<Tensor> absent_as_empty(std::vector<Tensor> tensors, const Tensor& like) {
  for (Tensor& tensor : tensors) {
    if (!tensor.defined()) tensor = like.new_empty({0}, at::kByte);
  }
  return tensors;
}

std::vector<Tensor> empty_as_absent(std::vector<Tensor> tensors) {
  for (Tensor& tensor : tensors) {
    if (tensor.scalar_type() == at::kByte) tensor = Tensor();
  }
  return tensors;
}

std::tuple<std::vector<Tensor>, std::vector<Tensor>> traced_head_forward(int64_t early_work,
                                                                         HeadNeeds needed,
                                                                         const Head& head) {
  check_head(head);
  const Tensor& input = head.problem.input;
  const EarlyHeadWork work{early_work};
  const bool keeps = work == EarlyHeadWork::kKeepMatrix;
  auto [outputs, memory] = head_forward(head, needed, work, select_tokens(head, !keeps));
  if (!keeps) memory.selection = Tensor();
  return {outputs, absent_as_empty(memory.to_list(), input)};
}

std::vector<Tensor> traced_head_backward(const RowUpstream& upstream, at::TensorList memory,
                                         int64_t done, int64_t serving_sum, HeadNeeds needed,
                                         const Head& head) {
  const LinearProblem& problem = head.problem;
  std::array<Tensor, 4> gradients;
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
        head_backward(head, {.needed = needed,
                             .upstream = upstream,
                             .done = EarlyHeadWork{done},
                             .serving_sum = EarlyHeadWork{serving_sum},
                             .memory = HeadMemory::from(empty_as_absent(memory.vec())),
                             .has_selection = EarlyHeadWork{done} == EarlyHeadWork::kKeepMatrix});
  }
  return absent_as_empty({gradients.begin(), gradients.end()}, problem.input);
}

}  // namespace flashloss::ops
