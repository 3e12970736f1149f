// Runs the kernels for one call of a row operation.
#pragma once

#include "cuda/rows/on_chip.cuh"
#include "cuda/rows/operation_slice.cuh"
#include "cuda/rows/sequence.h"
#include "cuda/rows/slices.cuh"
#include "cuda/rows/whole_rows.cuh"

namespace flashloss::cuda::rows {

template <class Slice, class Call = typename Slice::Call>
class OperationSequence final : public Sequence<Call> {
  using Base = Sequence<Call>;
  using Base::call_, Base::run_, Base::cut_;

 public:
  OperationSequence(const Runtime& runtime, const Call& call)
      : Base(runtime, call, call.reduces_loss(), core::shape_of_rows(call.classes, call.inputs),
             sizeof(typename Slice::Summary)) {}

 private:
  bool run_in_one_trip() override {
    if constexpr (Slice::kMayLearn) {
      if (call_.scaling_options.is_learned()) return false;
    }
    if (this->run_on_chip(launch_on_chip<Slice>, Slice::kHasOutputs)) return true;
    if (this->chosen_kernel() == core::RowKernel::kSlices) return false;
    run_(launch_whole_rows<Slice>, call_, cut_.team);
    return true;
  }

  void summarize() override {
    Call in_parts = this->with_room_for_parts();
    run_(launch_summarize_slices<Slice>, in_parts, cut_);
    this->know(in_parts.summaries, cut_.slices);
    if constexpr (Slice::kSumsAgain) {
      Scratch merged;
      Call softmaxes = this->with_room(merged, 1);
      softmaxes.loss = {};
      merge(softmaxes);
      in_parts.known_summaries = merged.get();
      run_(launch_sum_slices<Slice>, in_parts, cut_);
    }
  }

  void merge(const Call& call) override { run_(launch_finish_rows<Slice>, call); }

  void write() override {
    if (call_.written) run_(launch_write_slices<Slice>, call_, cut_);
  }
};

// The types of inputs and result that get lean kernels.
template <class In, class Out = In>
struct Lean {};

// Takes a lean kernel for a basic call over contiguous rows, and else a general one. The arithmetic
// is float64 if any input is, and quick if the first input has 16 bits.
template <template <class, bool> class Operation, class... Ins, class... Outs, class Call>
void run_operation(const Runtime& runtime, const Call& call, Lean<Ins, Outs>...) {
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
    if (suits) OperationSequence<Slice>(runtime, call).run();
    return suits;
  };
  if ((run_if_suited(Lean<Ins, Outs>{}) || ...)) return;

  const auto run_general = [&]<class Math>(core::Type<Math>) {
    using Kinds = AnyStreams<typename Math::Real>;
    OperationSequence<OperationSlice<Operation<Math, false>, Math, Kinds>>(runtime, call).run();
  };
  if constexpr (Operation<core::QuickMath, false>::kTakesFloat64) {
    if (core::has_float64(call.inputs)) return run_general(core::Type<core::ScalarMath<double>>{});
  }
  if (core::size_of(call.inputs[0].dtype) == 2) return run_general(core::Type<core::QuickMath>{});
  run_general(core::Type<core::ScalarMath<float>>{});
}

}  // namespace flashloss::cuda::rows
