// The one autograd mechanism, for direct calls and for the override alike. A `Loss` has:
//   for_each_member   its arguments, and what its forward leaves for its backward
//   inputs()          pointers to the members whose gradients our kernels give
//   forward(step)     the outputs
//   backward(step, upstream)   the gradients of inputs()
//   formula()         the outputs from aten operators, for the derivatives that kernels cannot give
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "autograd/tensor_kinds.h"

namespace flashloss::autograd {

using torch::autograd::variable_list;

struct Step {
  std::array<bool, 3> needed = {};  // for each of inputs()
  // Kernels are called directly if so; otherwise as operators, which a tracer can see.
  bool eager = false;

  bool needs_any() const { return needed[0] || needed[1] || needed[2]; }
};

// Whether a backward may overwrite a tensor that it saved. A version bump would not protect other
// holders: checkpointing and saved-tensor hooks pass it by.
inline bool is_spare(const at::Tensor& saved) {
  return !torch::autograd::get_current_graph_task_keep_graph() &&
         saved.storage().use_count() == 1 && saved.storage().resizable() &&
         saved.is_non_overlapping_and_dense();
}

template <class Loss, class Test>
bool any_tensor(const Loss& loss, Test test) {
  bool found = false;
  Loss::for_each_member(loss, [&]<class Member>(const Member& member) {
    if constexpr (std::is_same_v<Member, at::Tensor>) found = found || test(member);
  });
  return found;
}

template <class Loss>
bool is_eager(const Loss& loss) {
  return thread_is_plain() && !any_tensor(loss, std::not_fn(is_plain));
}

template <class Loss>
variable_list run_formula(const Loss& loss) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return loss.formula();
}

template <class Loss>
struct LossNode : torch::autograd::Function<LossNode<Loss>> {
  using Context = torch::autograd::AutogradContext;
  static constexpr bool is_traceable = true;

  static variable_list forward(Context* context, at::TensorList, Loss* loss, const Step& step) {
    const variable_list outputs = loss->forward(step);
    context->set_materialize_grads(false);
    save(context, *loss);
    return outputs;
  }

  static variable_list backward(Context* context, variable_list upstream) {
    Loss loss = restore(context);
    const size_t inputs = loss.inputs().size();
    Step step{.eager = is_eager(loss) && std::ranges::all_of(upstream, is_plain)};
    for (size_t i = 0; i < inputs; ++i) step.needed[i] = context->needs_input_grad(i);
    variable_list gradients;
    if (step.needs_any() && std::ranges::any_of(upstream, &at::Tensor::defined)) {
      const bool transformed = under_functorch() || std::ranges::any_of(upstream, is_transformed);
      gradients = at::GradMode::is_enabled() || transformed
                      ? backward_by_formula(loss, step, upstream)
                      : loss.backward(step, upstream);
    }
    gradients.resize(inputs + 2);  // the loss and the step have none
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (i >= inputs || !step.needed[i]) gradients[i] = at::Tensor();
    }
    return gradients;
  }

 private:
  static bool is_transformed(const at::Tensor& gradient) {
    return has_tangent(gradient) || gradient.key_set().has(c10::DispatchKey::Batched);
  }

  static void save(Context* context, const Loss& loss) {
    variable_list tensors;
    std::vector<c10::IValue> others;
    Loss::for_each_member(loss, [&]<class Member>(const Member& member) {
      if constexpr (std::is_same_v<Member, at::Tensor>) {
        tensors.push_back(member);
      } else {
        others.emplace_back(member);
      }
    });
    context->save_for_backward(std::move(tensors));
    context->saved_data["arguments"] = c10::ivalue::Tuple::create(std::move(others));
  }

  static Loss restore(Context* context) {
    variable_list tensors = context->get_saved_variables();
    auto tensor = tensors.begin();
    auto other = context->saved_data["arguments"].toTupleRef().elements().begin();
    Loss loss;
    Loss::for_each_member(loss, [&]<class Member>(Member& member) {
      if constexpr (std::is_same_v<Member, at::Tensor>) {
        member = std::move(*tensor++);
      } else {
        member = (other++)->template to<Member>();
      }
    });
    return loss;
  }

  static variable_list backward_by_formula(Loss& loss, const Step& step,
                                           const variable_list& upstream) {
    const bool create_graph = at::GradMode::is_enabled();
    const at::AutoGradMode record(true);
    const auto inputs = loss.inputs();
    variable_list sources, outputs, output_gradients;
    for (size_t i = 0; i < inputs.size(); ++i) {
      // A fresh alias, or one input that was computed from another would be counted twice.
      if (step.needed[i]) sources.push_back(*inputs[i] = inputs[i]->alias());
    }
    const variable_list all_outputs = run_formula(loss);
    for (size_t i = 0; i < upstream.size(); ++i) {
      if (!upstream[i].defined() || !all_outputs[i].requires_grad()) continue;
      outputs.push_back(all_outputs[i]);
      output_gradients.push_back(upstream[i]);
    }
    const variable_list found =
        torch::autograd::grad(outputs, sources, output_gradients, create_graph, create_graph, true);
    variable_list gradients(inputs.size());
    for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
      if (step.needed[i]) gradients[i] = found[next++];
    }
    return gradients;
  }
};

// The loss's outputs, with whatever derivatives its arguments call for.
template <class Loss>
variable_list differentiate(Loss loss) {
  const auto inputs = loss.inputs();
  const bool beyond_kernels = any_tensor(loss, [&](const at::Tensor& tensor) {
    return has_tangent(tensor) ||
           (needs_gradient(tensor) && std::ranges::find(inputs, &tensor) == inputs.end());
  });
  if (beyond_kernels || under_functorch()) return run_formula(loss);

  Step step{.eager = is_eager(loss)};
  c10::SmallVector<at::Tensor, 3> tensors;
  for (const at::Tensor* input : inputs) {
    step.needed[tensors.size()] = needs_gradient(*input);
    tensors.push_back(*input);
  }
  if (!step.needs_any()) return loss.forward(step);
  return LossNode<Loss>::apply(at::TensorList(tensors), &loss, step);
}

using Inputs = c10::SmallVector<at::Tensor*, 3>;

}  // namespace flashloss::autograd
