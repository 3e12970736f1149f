// Runs the kernels for one call of cross entropy.
#include "cuda/losses/cross_entropy.h"

#include <utility>

#include "core/losses/row_summary.h"

namespace flashloss::cuda {
namespace {

class KernelSequence {
 public:
  explicit KernelSequence(const CrossEntropyCall& call)
      : call_(call),
        run_(call.reduces_loss() || call.scaling_gradients),
        row_(core::shape_of_rows(call.classes, {&call.logits, 1})),
        cut_(core::cut_rows(row_)) {}

  void run() {
    if (run_in_one_trip()) return;
    if (!call_.written && !call_.target_gradient && !call_.scaling_gradients)
      return write_outputs();
    merge_summaries();
    if (call_.target_gradient) run_(launch_target_gradient, call_, cut_);
    if (call_.scaling_gradients) run_(launch_scaling_gradients, call_, cut_);
    // Last, since this gradient may overwrite the logits.
    if (call_.written) run_(launch_gradient_slices, call_, cut_);
  }

 private:
  // Does the whole call from one trip to DRAM for the logits, if there is a kernel for that.
  bool run_in_one_trip() {
    if (call_.known_parts > 0 || call_.target_gradient || call_.scaling_options.is_learned())
      return false;
    // Given the log-sum-exp, a long row's gradient streams, and a loss needs no row at all.
    if (!call_.reads_rows() && (row_.bytes() > kOnChipMinBytes || !call_.written)) return false;
    const bool has_clusters = run_.launch().has_clusters;
    const bool stages = call_.written || reads_faster_in_bulk();
    if (stages && has_clusters && core::belongs_on_chip(row_, cut_) && run_on_chip()) return true;
    const core::RowKernel kernel = core::choose_row_kernel(row_, cut_, has_clusters);
    if (kernel == core::RowKernel::kTiles) run_(launch_tiles, call_, core::held_classes(row_));
    if (kernel == core::RowKernel::kWholeRows && !run_held())
      run_(launch_whole_rows, call_, cut_.team);
    return kernel != core::RowKernel::kSlices;
  }

  // A forward has no use for a row in shared memory, but bulk copies beat loads where many long
  // rows need little arithmetic for each byte. Both ways give the same bits.
  bool reads_faster_in_bulk() const {
    const int64_t plenty = run_.launch().multiprocessors * kFewestSlicesPerMultiprocessor;
    return row_.element_bytes == 4 && call_.scores_are_logits() && !call_.probabilities &&
           cut_.slices > 1 && call_.samples.count * cut_.slices >= plenty;
  }

  bool run_held() const {
    const bool launched = launch_held_rows(run_.launch(), call_, cut_.team);
    check_launch();
    return launched;
  }

  bool run_on_chip() {
    if (call_.samples.count == 0) return false;
    CrossEntropyCall on_chip = call_;
    parts_ = allocate_summaries(cut_.slices);
    on_chip.summaries = parts_.get();
    const bool launched = launch_on_chip(run_.launch(), on_chip, cut_);
    check_launch();
    if (launched) finish_from(parts_.get(), cut_.slices);
    return launched;
  }

  void write_outputs() {
    if (!call_.reads_rows()) return run_(launch_finish_rows, call_);
    CrossEntropyCall summarize = call_;
    parts_ = allocate_summaries(cut_.slices);
    summarize.summaries = parts_.get();
    run_(launch_summarize_slices, summarize, cut_);
    finish_from(parts_.get(), cut_.slices);
  }

  void finish_from(const void* summaries, int parts) {
    call_.known_summaries = summaries;
    call_.known_parts = parts;
    run_(launch_finish_rows, call_);
  }

  // Writes the outputs, and leaves one summary a row in known_summaries.
  void merge_summaries() {
    if (call_.known_parts == 1 && !call_.has_outputs()) return;
    if (!call_.summaries) {
      merged_ = allocate_summaries(1);
      call_.summaries = merged_.get();
    }
    write_outputs();
    call_.known_summaries = call_.summaries;
    call_.known_parts = 1;
  }

  Scratch allocate_summaries(int parts) const {
    const size_t bytes = row_.element_bytes == 8 ? sizeof(core::RowSummary<double>)
                                                 : sizeof(core::RowSummary<float>);
    return allocate_scratch(parts * call_.samples.count * bytes);
  }

  CrossEntropyCall call_;
  const Launcher run_;
  const core::RowShape row_;
  const RowCut cut_;
  Scratch parts_, merged_;
};

}  // namespace

void cross_entropy(const CrossEntropyCall& call) { KernelSequence(call).run(); }

}  // namespace flashloss::cuda
