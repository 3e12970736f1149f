// Runs the kernels for one call of a row operation.
#pragma once

#include "cuda/rows/on_chip.cuh"
#include "cuda/rows/operation_slice.cuh"
#include "cuda/rows/slices.cuh"
#include "cuda/rows/whole_rows.cuh"

namespace flashloss::cuda::rows {

template <class Slice>
class OperationSequence {
  using Call = typename Slice::Call;

 public:
  explicit OperationSequence(const Call& call)
      : call_(call),
        run_(call.reduces_loss()),
        row_(core::shape_of_rows(call.classes, call.inputs)),
        cut_(core::cut_rows(row_)) {}

  void run() {
    if (call_.known_parts == 0 && run_in_one_trip()) return;
    if (call_.known_parts == 0) summarize();
    if (call_.has_outputs() || (call_.written && call_.known_parts > 1)) finish();
    if (call_.written) run_(launch_write_slices<Slice>, call_, cut_);
  }

 private:
  // Does the whole call from one trip to DRAM for the inputs, if there is a kernel for that.
  bool run_in_one_trip() {
    if constexpr (Slice::kMayLearn) {
      if (call_.scaling_options.is_learned()) return false;
    }
    const bool has_clusters = run_.launch().has_clusters;
    if (has_clusters && core::belongs_on_chip(row_, cut_) && run_on_chip()) return true;
    if (core::choose_row_kernel(row_, cut_, has_clusters) == core::RowKernel::kSlices) return false;
    run_(launch_whole_rows<Slice>, call_, cut_.team);
    return true;
  }

  bool run_on_chip() {
    if (call_.samples.count == 0) return false;
    const Call on_chip = Slice::kHasOutputs ? with_room_for_parts() : call_;
    const bool launched = launch_on_chip<Slice>(run_.launch(), on_chip, cut_, row_.element_bytes);
    check_launch();
    if (launched && call_.has_outputs()) {
      know(parts_, cut_.slices);
      run_(launch_finish_rows<Slice>, call_);
    }
    return launched;
  }

  // Leaves a summary of each slice in known_summaries.
  void summarize() {
    Call in_parts = with_room_for_parts();
    run_(launch_summarize_slices<Slice>, in_parts, cut_);
    know(parts_, cut_.slices);
    if constexpr (Slice::kSumsAgain) {
      const Scratch merged = allocate_summaries(1);
      Call merge = call_;
      merge.loss = {};
      merge.summaries = merged.get();
      run_(launch_finish_rows<Slice>, merge);
      in_parts.known_summaries = merged.get();
      run_(launch_sum_slices<Slice>, in_parts, cut_);
    }
  }

  // Writes the outputs, and leaves one summary a row in known_summaries.
  void finish() {
    if (!call_.summaries && call_.written) {
      merged_ = allocate_summaries(1);
      call_.summaries = merged_.get();
    }
    run_(launch_finish_rows<Slice>, call_);
    call_.known_summaries = call_.summaries;
    call_.known_parts = 1;
  }

  Call with_room_for_parts() {
    Call call = call_;
    parts_ = allocate_summaries(cut_.slices);
    call.summaries = parts_.get();
    return call;
  }

  void know(const Scratch& summaries, int parts) {
    call_.known_summaries = summaries.get();
    call_.known_parts = parts;
  }

  Scratch allocate_summaries(int parts) const {
    return allocate_scratch(parts * call_.samples.count * sizeof(typename Slice::Summary));
  }

  Call call_;
  const Launcher run_;
  const core::RowShape row_;
  const RowCut cut_;
  Scratch parts_, merged_;
};

// The types of inputs and result that get lean kernels.
template <class In, class Out = In>
struct Lean {};

// Takes a lean kernel for a basic call over contiguous rows, and else a general one. The arithmetic
// is float64 if any input is, and quick if the first input has 16 bits.
template <template <class, bool> class Operation, class... Ins, class... Outs, class Call>
void run_operation(const Call& call, Lean<Ins, Outs>...) {
  const auto holds = []<class T>(core::Type<T>, const core::Rows& rows) {
    return rows.class_stride == 1 && core::visit_floating(rows.dtype, []<class U>(core::Type<U>) {
             return std::is_same_v<T, U>;
           });
  };
  const auto run_if_suited = [&]<class In, class Out>(Lean<In, Out>) {
    bool suits = call.is_basic() && (call.written ? holds(core::Type<Out>{}, call.written) : true);
    for (const core::Rows& rows : call.inputs) suits &= holds(core::Type<In>{}, rows);
    using Math = core::MathFor<In>;
    using Slice = OperationSlice<Operation<Math, true>, Math, TypedStreams<In, Out>>;
    if (suits) OperationSequence<Slice>(call).run();
    return suits;
  };
  if ((run_if_suited(Lean<Ins, Outs>{}) || ...)) return;

  const auto run_general = [&]<class Math>(core::Type<Math>) {
    using Kinds = AnyStreams<typename Math::Real>;
    OperationSequence<OperationSlice<Operation<Math, false>, Math, Kinds>>(call).run();
  };
  if (core::has_float64(call.inputs)) return run_general(core::Type<core::ScalarMath<double>>{});
  if (core::size_of(call.inputs[0].dtype) == 2) return run_general(core::Type<core::QuickMath>{});
  run_general(core::Type<core::ScalarMath<float>>{});
}

}  // namespace flashloss::cuda::rows
