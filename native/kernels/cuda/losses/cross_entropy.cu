// Runs the kernels for one call of cross entropy.
#include "core/losses/row_summary.h"
#include "cuda/losses/cross_entropy.h"
#include "cuda/rows/sequence.h"

namespace flashloss::cuda {
namespace {

class CrossEntropySequence final : public rows::Sequence<CrossEntropyCall> {
 public:
  CrossEntropySequence(const Runtime& runtime, const CrossEntropyCall& call)
      : Sequence(runtime, call, call.reduces_loss() || call.scaling_gradients,
                 core::shape_of_rows(call.classes, {&call.logits, 1}),
                 call.logits.dtype == core::Dtype::kDouble ? sizeof(core::RowSummary<double>)
                                                           : sizeof(core::RowSummary<float>)) {}

 private:
  bool run_in_one_trip() override {
    using core::RowKernel;
    if (call_.target_gradient || call_.scaling_options.is_learned()) return false;
    // Given the log-sum-exp, a long row's gradient streams, and a loss needs no row at all.
    if (!call_.reads_rows() && (row_.bytes() > kOnChipMinBytes || !call_.written)) return false;
    if ((call_.written || reads_faster_in_bulk()) && run_on_chip(launch_on_chip, true)) return true;
    const RowKernel kernel = chosen_kernel();
    if (kernel == RowKernel::kTiles) {
      run_(launch_tiles, call_, core::held_classes(row_));
    } else if (kernel == RowKernel::kHeldRows && can_hold_rows(call_)) {
      run_(launch_held_rows, call_, cut_.team);
    } else if (kernel != RowKernel::kSlices) {
      run_(launch_whole_rows, call_, cut_.team);
    }
    return kernel != RowKernel::kSlices;
  }

  // A forward has no use for a row in shared memory, but bulk copies beat loads where many long
  // rows need little arithmetic for each byte. Both ways give the same bits.
  bool reads_faster_in_bulk() const {
    const int64_t plenty = run_.launch().multiprocessors * kFewestSlicesPerMultiprocessor;
    return row_.element_bytes == 4 && call_.scores_are_logits() && !call_.probabilities &&
           cut_.slices > 1 && call_.samples.count * cut_.slices >= plenty;
  }

  void summarize() override {
    if (!call_.reads_rows()) return;
    const CrossEntropyCall in_parts = with_room_for_parts();
    run_(launch_summarize_slices, in_parts, cut_);
    know(in_parts.summaries, cut_.slices);
  }

  void merge(const CrossEntropyCall& call) override { run_(launch_finish_rows, call); }

  bool writes() const override {
    return call_.written || call_.target_gradient || call_.scaling_gradients;
  }

  void write() override {
    if (call_.target_gradient) run_(launch_target_gradient, call_, cut_);
    if (call_.scaling_gradients) run_(launch_scaling_gradients, call_, cut_);
    // Last, since this gradient may overwrite the logits.
    if (call_.written) run_(launch_gradient_slices, call_, cut_);
  }
};

}  // namespace

void cross_entropy(const Runtime& runtime, const CrossEntropyCall& call) {
  CrossEntropySequence(runtime, call).run();
}

}  // namespace flashloss::cuda
