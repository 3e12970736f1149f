#include "autograd/guess.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/settings.h"

namespace flashloss::autograd {
namespace {

using Role = core::Guess::Role;

constexpr int kFewValues = 1024;  // as in a stack of losses

// Forwards of each kind since its last backward. Not for each thread, since backwards run on
// autograd's own.
std::atomic<unsigned> places[core::kHistorySlots];

std::atomic<uint64_t> passes, passes_at_forward[core::kHistorySlots];
std::atomic<bool> followed_at_once[core::kHistorySlots];
std::atomic<bool> turn_is_taken;

// Whether the program computed no more than a few values between this node's forward and its
// backward.
bool follows_at_once() {
  using torch::autograd::Node;
  const auto own = torch::autograd::get_current_node();
  const auto* const nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  return own && nodes && std::ranges::all_of(*nodes, [&](const Node* node) {
           const bool is_later =
               node->sequence_nr() > own->sequence_nr() && node->num_outputs() > 0;
           return !is_later ||
                  (node->num_inputs() == 1 && !node->input_metadata(0).is_nested_tensor() &&
                   c10::multiply_integers(node->input_metadata(0).shape_as_dim_vector()) <=
                       kFewValues);
         });
}

core::GuessedUpstream* guessed_in(const at::Tensor& tensor) {
  return static_cast<core::GuessedUpstream*>(tensor.mutable_data_ptr());
}

GradientGuess guess_from(int history_slot, const at::Tensor& input) {
  const at::Tensor guessed = at::empty({sizeof(core::GuessedUpstream) / sizeof(double)},
                                       input.options().dtype(at::kDouble));
  return {{Role::kMake, history_slot, guessed_in(guessed)}, {}, guessed};
}

}  // namespace

int next_history_slot(size_t kind) {
  const size_t first = kind % core::kHistorySlots;
  return int((first + places[first]++) % core::kHistorySlots);
}

void note_pass() { passes.fetch_add(1, std::memory_order_relaxed); }

void note_backward_of(size_t kind) { places[kind % core::kHistorySlots] = 0; }

bool is_worth_guessing(const Step& step, const at::Tensor& input) {
  return step.eager && step.may_work_early && settings::one_pass_gradient &&
         int64_t(input.nbytes()) >= settings::one_pass_min_bytes;
}

GradientGuess GradientGuess::make(const Step& step, const at::Tensor& input, size_t kind) {
  return is_worth_guessing(step, input) ? guess_from(next_history_slot(kind), input)
                                        : GradientGuess();
}

GradientGuess GradientGuess::make_in_turn(const Step& step, const at::Tensor& input, size_t kind) {
  // A forward that writes sums its loss in another order, which must not depend on earlier steps.
  if (!is_worth_guessing(step, input) || at::globalContext().deterministicAlgorithms()) return {};
  const int slot = next_history_slot(kind);
  passes_at_forward[slot] = passes.load();
  if (!followed_at_once[slot] || turn_is_taken.exchange(true)) return {{.history_slot = slot}};
  std::shared_ptr<void> turn(nullptr, [](void*) { turn_is_taken = false; });
  GradientGuess guess = guess_from(slot, input);
  guess.turn = std::move(turn);
  return guess;
}

EarlyWork GradientGuess::as_early_work() const {
  return {.tensors = for_kernel ? Tensors{gradient, guessed} : Tensors(),
          .history_slot = for_kernel.history_slot,
          .turn = turn};
}

void note_backward_in_turn(const EarlyWork& early) {
  const int slot = early.history_slot;
  if (slot >= 0)
    followed_at_once[slot] = passes == passes_at_forward[slot] + 1 && follows_at_once();
}

GradientGuess GradientGuess::take(const Step& step, const EarlyWork& early, size_t kind) {
  note_backward_of(kind);
  if (early.tensors.empty() || !step.claim_early_work()) return {};
  const at::Tensor& guessed = early.tensors[1];
  return {{Role::kCheck, early.history_slot, guessed_in(guessed)}, early.tensors[0], guessed};
}

}  // namespace flashloss::autograd
