// Describes a cross entropy's tensors to its kernels.
#pragma once

#include "ops/cross_entropy.h"
#include "ops/row_call.h"

namespace flashloss::ops {

// The kernels read probabilities in the logits' type or in its real type.
at::ScalarType probability_type(const CrossEntropyProblem& problem);

// Room for the summaries of that many rows of `input`'s dtype, as int64 words.
at::Tensor new_summaries(c10::SymInt rows, const at::Tensor& input);

// Fills a kernel call, and owns the copies that it points to.
class CallBuilder {
 public:
  CallBuilder(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
              const CrossEntropyRequest& request, const CrossEntropyResult& result,
              const Shard& shard);

  const core::CrossEntropyCall& call() const { return call_; }
  Binding& binding() { return binding_; }

  // Runs the plan, if the gradient needs one, and the cross entropy.
  void run();

 private:
  void bind_rows_and_targets(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
                             const CrossEntropyRequest& request, const CrossEntropyResult& result);
  void bind_options(const CrossEntropyProblem& problem, const CrossEntropyShape& shape,
                    const CrossEntropyRequest& request);
  void bind_summaries(const Shard& shard, const at::Tensor& input);
  void bind_outputs(const CrossEntropyResult& result);
  void bind_upstream(const CrossEntropyRequest& request, const Shape& samples);

  Binding binding_;
  const int64_t classes_;  // of all shards
  const core::Holding holding_;
  core::CrossEntropyCall call_;
};

}  // namespace flashloss::ops
