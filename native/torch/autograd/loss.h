// What a loss gives the autograd node, which serves direct calls and the override alike.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <bitset>

#include "autograd/tensor_kinds.h"

namespace flashloss::autograd {

using Tensors = std::vector<at::Tensor>;
using Inputs = c10::SmallVector<at::Tensor*, 6>;

class ForwardRecord;

// What the node knows of the forward or backward that it is about to run.
struct Step {
  std::bitset<32> needed;  // for each of Loss::inputs(), whether it wants a gradient
  // Kernels are called directly if so; otherwise as operators, which a tracer can see.
  bool eager = false;
  bool may_work_early = false;      // in a forward
  ForwardRecord* record = nullptr;  // in a backward that is eager, as its forward was

  // Whether the graph is kept for another backward.
  bool is_retained() const;
  // Whether this backward may use up Loss::early. If so, no later one receives it.
  bool claim_early_work() const;
  // Whether this backward may write over a saved tensor. If so, any later one raises.
  bool claim_to_overwrite(const at::Tensor& saved) const;
};

// Work that a forward does ahead of its backward, such as a gradient for a guessed upstream value.
// A backward must be right without it.
struct EarlyWork {
  Tensors tensors;
  int history_slot = -1;       // where the guess came from, if there was one
  int64_t kind = 0;            // for a loss that has several
  std::shared_ptr<void> turn;  // see GradientGuess::make_in_turn
};

// Collects a loss's members. Those that are not tensors it can also save or restore.
struct Members {
  struct Named {
    const char* name;
    at::Tensor* tensor;
  };

  c10::SmallVector<Named, 24> tensors;
  std::vector<c10::IValue>* save_to = nullptr;
  const c10::IValue* restore_from = nullptr;

  template <class Member>
  void operator()(const char* name, Member& member) {
    if constexpr (std::is_same_v<Member, at::Tensor>) {
      tensors.push_back({name, &member});
    } else if constexpr (std::is_enum_v<Member> && !std::is_same_v<Member, at::ScalarType>) {
      int64_t number = int64_t(member);
      (*this)(name, number);
      member = Member(number);
    } else if (save_to) {
      save_to->emplace_back(member);
    } else if (restore_from) {
      member = (restore_from++)->template to<Member>();
    }
  }
};

// One of several equal parts of a batch.
struct Part {
  int64_t index, count;

  // Narrows `dim`, which counts from the end, unless the tensor is broadcast along it.
  void keep(at::Tensor& tensor, int64_t dim) const;
};

class Loss {
 public:
  using Factory = std::unique_ptr<Loss> (*)();

  virtual ~Loss() = default;
  virtual Factory factory() const = 0;
  virtual std::unique_ptr<Loss> clone() const = 0;

  // Shows the arguments, and whatever else the forward leaves for the backward.
  virtual void visit(Members& members) = 0;
  // The members whose gradients our kernels give. Any may be undefined.
  virtual Inputs inputs() = 0;

  virtual Tensors forward(const Step& step) = 0;
  // The gradients of inputs(), from those of the outputs.
  virtual Tensors backward(const Step& step, const Tensors& upstream) = 0;
  // The outputs from aten operators, for the derivatives that kernels cannot give.
  virtual Tensors formula() const = 0;

  // Whether backward() reads this member's elements.
  virtual bool reads(const at::Tensor& member) const { return true; }
  // Whether the loss saves just the tensors that stock saves, so that either can stand in for the
  // other when checkpointing recomputes.
  virtual bool saves_as_stock() const { return false; }

  // Into how many parts keep_part() should cut the batch; 0 if it cannot.
  virtual int64_t count_parts() const { return 0; }
  // Narrows the members and `upstream`, so that formula() gives that part's share of the outputs.
  virtual void keep_part(const Part& part, Tensors& upstream) {}

  Members members() {
    Members all;
    visit(all);
    return all;
  }

  EarlyWork early;
};

// The base of every loss, which names itself as `Derived`.
template <class Derived>
class LossOf : public Loss {
 public:
  Factory factory() const override {
    return []() -> std::unique_ptr<Loss> { return std::make_unique<Derived>(); };
  }

  std::unique_ptr<Loss> clone() const override {
    return std::make_unique<Derived>(static_cast<const Derived&>(*this));
  }
};

// The loss's outputs, with whatever derivatives its arguments call for.
Tensors differentiate(Loss&& loss);

// Makes `values`, which no one else holds, pass its gradient on to `original`. A loss that saves it
// in that tensor's place neither keeps the original alive nor notices a write to it.
at::Tensor stand_in(const at::Tensor& original, at::Tensor values);

// The longest dimension of `sizes`, counted from the end; 0 if there is none.
int64_t longest_dim(at::IntArrayRef sizes);

// For Loss::count_parts(), if the formula has `elements` and cuts the longest of `samples`.
int64_t parts_for(int64_t elements, at::IntArrayRef samples);

}  // namespace flashloss::autograd
