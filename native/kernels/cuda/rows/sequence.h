// The order in which the row kernels serve one call: in one trip to DRAM where a kernel can hold
// the row, and otherwise by summarising its slices, merging those, and writing.
#pragma once

#include "core/rows/kernel_choice.h"
#include "cuda/base/launch.h"

namespace flashloss::cuda::rows {

template <class Call>
class Sequence {
 public:
  void run() {
    const bool is_merged = call_.known_parts == 1;
    if (call_.known_parts == 0) {
      if (run_in_one_trip()) return;
      summarize();
    }
    if (call_.has_outputs() || !is_merged) finish();
    write();
  }

 protected:
  Sequence(const Runtime& runtime, const Call& call, bool sums_over_grid, core::RowShape row,
           size_t summary_bytes)
      : call_(call),
        run_(runtime, sums_over_grid),
        row_(row),
        cut_(core::cut_rows(row)),
        summary_bytes_(summary_bytes) {}

  // Returns false, having done nothing, if no kernel can do the whole call.
  virtual bool run_in_one_trip() = 0;
  // Leaves a summary of each slice in known_summaries.
  virtual void summarize() = 0;
  // Merges known_summaries into call.summaries, if that is set, and writes the outputs.
  virtual void merge(const Call& call) = 0;
  // Whether write() does anything. It is given one summary a row, in known_summaries.
  virtual bool writes() const { return bool(call_.written); }
  virtual void write() = 0;

  core::RowKernel chosen_kernel() const {
    return core::choose_row_kernel(row_, cut_, run_.launch().has_clusters);
  }

  // `launch` is a launch_on_chip. Without outputs, it makes no summaries.
  template <class LaunchOnChip>
  bool run_on_chip(LaunchOnChip launch, bool has_outputs) {
    if (!run_.launch().has_clusters || !core::belongs_on_chip(row_, cut_)) return false;
    if (call_.samples.count == 0) return false;
    const Call on_chip = has_outputs ? with_room_for_parts() : call_;
    const bool launched = launch(run_.launch(), on_chip, cut_, row_.element_bytes);
    run_.launch().check();
    if (launched && has_outputs) {
      know(on_chip.summaries, cut_.slices);
      merge(call_);
    }
    return launched;
  }

  Call with_room_for_parts() { return with_room(parts_, cut_.slices); }

  Call with_room(Scratch& room, int parts) const {
    room = run_.launch().allocate(parts * call_.samples.count * summary_bytes_);
    Call call = call_;
    call.summaries = room.get();
    return call;
  }

  void know(const void* summaries, int parts) {
    call_.known_summaries = summaries;
    call_.known_parts = parts;
  }

  Call call_;
  const Launcher run_;
  const core::RowShape row_;
  const core::RowCut cut_;

 private:
  void finish() {
    if (writes() && !call_.summaries) call_ = with_room(merged_, 1);
    merge(call_);
    know(call_.summaries, 1);
  }

  const size_t summary_bytes_;
  Scratch parts_, merged_;
};

}  // namespace flashloss::cuda::rows
