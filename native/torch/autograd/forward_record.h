// The one place that decides whether a backward may trust, use up or overwrite what its forward
// left. Autograd checks only versions, and not even those under saved-tensor hooks.
#pragma once

#include "autograd/loss.h"

namespace flashloss::autograd {

class ForwardRecord {
 public:
  // Notes the members as a forward leaves them. The record is owned by the empty tensor that is
  // returned. Saved as any other, that tensor brings a backward the record of the very forward that
  // made its tensors, which under checkpointing is the recomputation.
  static at::Tensor make(const Members& members, c10::Device device, EarlyWork early);

  // An empty tensor whose end releases the record's early work. Saved, it ends with the other saved
  // tensors, even in a backward that never sees the record, as under compiled autograd.
  static at::Tensor lease(const at::Tensor& carrier);

  // The record that `carrier` owns; null if it is a copy, or a tracer's stand-in.
  static ForwardRecord* in(const at::Tensor& carrier);

  // Raises for a change that autograd is about to find, with advice that its message lacks.
  void check_before_unpacking() const;

  // Raises unless every member that is `read` is as the forward left it.
  void check(const Members& members, c10::function_ref<bool(const at::Tensor&)> read) const;

  const EarlyWork& early_work() const { return early_; }
  void release_early_work() {
    early_.tensors.clear();
    early_.turn.reset();
  }
  bool claim_early_work();
  bool claim_to_overwrite(const at::Tensor& saved);
  // The graph of a gradient holds the very tensors that were saved, so no count of the storage's
  // holders shows it.
  void share_saved_tensors() { is_shared_ = true; }

 private:
  // It keeps neither the tensor nor its memory alive.
  struct Witness {
    const char* name;
    size_t place;  // among the members
    c10::VariableVersion counter;
    uint32_t version;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    at::DimVector sizes;
    at::ScalarType dtype;
    c10::Device device;

    bool was_written() const { return counter.current_version() != version; }
  };

  explicit ForwardRecord(c10::Device device);

  // A backward in another CUDA graph than its forward can be replayed without it, and owns none of
  // the memory that the forward allocated.
  bool always_runs_with_forward() const;

  const c10::Device device_;
  const int64_t capture_;
  const bool under_hooks_;
  bool overwritten_ = false, is_shared_ = false;
  c10::SmallVector<Witness, 4> witnesses_;
  EarlyWork early_;
};

}  // namespace flashloss::autograd
