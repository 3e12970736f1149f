// A linear layer and its loss, without all of the logits at once. README.md explains the engine.
#pragma once

#include "head/plan.h"

namespace flashloss::head {

// Returns the outputs first. The head has been checked, and `selection` is from select_tokens().
std::pair<Tensors, Memory> run_forward(const Plan& plan, Work work, const Tensor& selection);

// The one output whose upstream gradient is the same for every token, as the work that would serve
// it. It may wait for the device, and answers kNothing where it may not.
Work sum_that_serves(const Head& head, const RowUpstream& upstream, const Tensor& selection);

struct Backward {
  Needs needed;
  RowUpstream upstream;  // of the outputs
  Work done = Work::kNothing, serving_sum = Work::kNothing;
  Memory memory;  // with nothing done, only its selection, summaries and picked logits count
  bool has_selection = false;
  bool upstream_is_uniform = false;  // else it is one value, or only the input is needed
  bool may_overwrite = false;        // the memory
  // For one part of a batch, whose results are finish_part()'s. It is undefined for the first.
  std::optional<Tensor> weight_sum;
};

// By Gradient. One that is not needed is undefined.
Tensors run_backward(const Head& head, Backward backward);

// The same two as operators, which a tracer can see.
std::pair<Tensors, Memory> trace_forward(const Plan& plan, Work work);
Tensors trace_backward(const Head& head, Backward backward);

}  // namespace flashloss::head
