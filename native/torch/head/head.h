// A linear layer and its loss, one chunk of logits at a time.
#pragma once

#include "ops/cross_entropy.h"

namespace flashloss::ops {

// The weight and the bias may have any floating type; they are cast to the input's.
CrossEntropyShape check_head(const Head& head);

inline bool distills(const Head& head) { return head.teacher.teacher_input.defined(); }

// Which gradients are wanted. The last is that of a learned scale or temperature.
enum HeadGradient { kOfInput, kOfWeight, kOfBias, kOfScaling };
using HeadNeeds = std::array<bool, 4>;

// What a forward does to spare its backward the first GEMM.
enum class EarlyHeadWork : int64_t {
  kNothing,
  kKeepMatrix,      // keeps the logits, or their exponentials
  kSumForLoss,      // all three GEMMs, as if each loss had the upstream gradient 1
  kSumForLogprob,   // likewise for each log-probability
  kSumOverSoftmax,  // for a frozen head: each token's mean of the weight's rows, but for its picks
};

// Whether that many tokens' logits may be kept for the backward. It adds no guard on a symbolic
// size.
bool may_keep_matrix(const Head& head, const HeadNeeds& needed, const c10::SymInt& tokens);

// The tokens that are worth a GEMM: their indices, or nothing if all are. Where the host may not
// wait to count them, it is a mask of the ignored ones.
at::Tensor select_tokens(const Head& head, bool may_wait = true);
int64_t count_selected(const Head& head, const at::Tensor& selection);
bool may_wait_for(c10::Device device);

// Gradients that are still to be multiplied by their upstream value and rounded.
struct HeadSums {
  at::Tensor input, weight, bias, scaling;  // undefined where not needed
  at::Tensor factor;                        // of all four, if there is one
  at::Tensor token_factors;  // of the input's rows, if there are any; float64, for its range
};

// What a forward leaves for its backward. Which members are defined depends on its EarlyHeadWork.
struct HeadMemory {
  at::Tensor selection;
  at::Tensor summaries, picked_logits;  // of all tokens
  at::Tensor matrix, shifts;            // of the selected ones
  HeadSums sums;

  static HeadMemory from(at::TensorList tensors);
  std::vector<at::Tensor> to_list() const;
};

struct HeadForward {
  std::vector<at::Tensor> outputs;  // the picks' log-probabilities; or the loss, and any statistics
  HeadMemory memory;
};

HeadForward head_forward(const Head& head, const HeadNeeds& needed, EarlyHeadWork work,
                         const at::Tensor& selection);

// The one output whose upstream gradient is the same for every token, as the work that would serve
// it. It may wait for the device, and answers kNothing where it may not.
EarlyHeadWork sum_that_serves(const Head& head, const RowUpstream& upstream,
                              const at::Tensor& selection);

struct HeadBackward {
  HeadNeeds needed;
  RowUpstream upstream;  // with picks, grad_loss is theirs
  EarlyHeadWork done = EarlyHeadWork::kNothing;
  EarlyHeadWork serving_sum = EarlyHeadWork::kNothing;  // from sum_that_serves
  bool upstream_is_uniform = false;  // else it is one value, or only the input is needed
  HeadMemory memory;  // with nothing done, only its selection and a shard's summaries count
  bool has_selection = false;
  bool may_overwrite = false;  // the memory
};

// By HeadGradient. One that is not needed is undefined.
std::array<at::Tensor, 4> head_backward(const Head& head, HeadBackward backward);

// An operator's results must be tensors, so an absent one travels as an empty one of bytes.
std::vector<at::Tensor> absent_as_empty(std::vector<at::Tensor> tensors, const at::Tensor& like);
std::vector<at::Tensor> empty_as_absent(std::vector<at::Tensor> tensors);

// The divisor of a mean as a 0-dim float64 tensor; undefined for another reduction.
at::Tensor mean_divisor(const Head& head);

inline at::ScalarType weight_gradient_dtype(const Head& head) {
  return head.uncast_dtype.value_or(head.problem.linear_weight.scalar_type());
}

inline int64_t total_classes(const Head& head) {
  return head.ranks.total_classes.value_or(head.problem.linear_weight.size(0));
}

}  // namespace flashloss::ops
