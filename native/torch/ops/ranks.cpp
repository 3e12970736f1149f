// The one exchange between the ranks that share a vocabulary.
#include <ATen/ATen.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "generated/Operators.h"

namespace flashloss::ops {

// Stacks every rank's tensor.
at::Tensor gather_over_ranks(const at::Tensor& own, int64_t world_size,
                             std::string_view group_name) {
  const auto call = [](const char* name, torch::jit::Stack stack,
                       const std::unordered_map<std::string, c10::IValue>& keywords = {}) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    // This adds any defaults, which differ between releases.
    op.schema().checkAndNormalizeInputs(stack, keywords);
    op.callBoxed(stack);
    return stack[0].toTensor();
  };
  const at::Tensor flat = own.contiguous().flatten();
  // A tracer can follow only the first, and gloo runs only the second on CUDA tensors.
  const at::Tensor all =
      at::isTensorSubclassLike(flat)
          ? call("_c10d_functional::all_gather_into_tensor", {flat, world_size, group_name})
          : call("_c10d_functional::all_gather_into_tensor_out", {flat, world_size, group_name},
                 {{"out", flat.new_empty({world_size * flat.numel()})}});
  c10::SymDimVector shape(own.sym_sizes());
  shape.insert(shape.begin(), world_size);
  return call("_c10d_functional::wait_tensor", {all}).view_symint(shape);
}

}  // namespace flashloss::ops
