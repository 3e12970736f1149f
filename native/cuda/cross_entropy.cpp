// Chooses the kernels for one pass of cross entropy.
#include "core/row_summary.h"
#include "cuda/launcher.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cuda {
namespace {

using core::CrossEntropyCall;

class Pass {
 public:
  explicit Pass(const CrossEntropyCall& call)
      : call_(call),
        run_(call.reduces_loss()),
        element_bytes_(core::size_of(call.logits.dtype)),
        row_bytes_(call.classes * element_bytes_),
        contiguous_(call.logits.class_stride == 1),
        cut_(cut_rows(call.classes, element_bytes_, !contiguous_ && call.logits.stride[0] == 1)) {}

  void run() {
    if (call_.target_gradient) {
      // First, and in a pass of its own, since the other gradient may overwrite the logits.
      const core::Rows gradient = std::exchange(call_.gradient, {});
      const core::Guess guess = std::exchange(call_.guess, core::Guess::kNone);
      merge_summaries();
      run_(launch_target_gradient, call_, cut_);
      call_.gradient = gradient;
      call_.guess = guess;
      if (gradient) run_(launch_gradient_slices, call_, cut_);
    } else if (!run_in_one_trip()) {
      if (call_.gradient) {
        merge_summaries();
        run_(launch_gradient_slices, call_, cut_);
      } else {
        write_outputs();
      }
    }
  }

 private:
  // Does the whole call from one trip to DRAM for the logits, if there is a kernel for that.
  bool run_in_one_trip() {
    if (call_.known_parts > 0) return false;
    const bool is_long = row_bytes_ > kOnChipMinBytes;
    // Given the log-sum-exp, a long row's gradient streams, and a loss needs no row at all.
    if (!call_.reads_rows() && (is_long || !call_.gradient)) return false;
    if (is_long && call_.gradient && contiguous_ && run_on_chip()) return true;

    const bool whole_packs = contiguous_ && row_bytes_ % kPackBytes == 0;
    if (row_bytes_ <= kTileRowBytes && !whole_packs) {
      run_(launch_tiles, call_);
      return true;
    }
    const bool rereads = !run_.has_clusters() && contiguous_ && row_bytes_ <= kRereadMaxBytes;
    if (cut_.slices == 1 || rereads) {
      run_(launch_whole_rows, call_, cut_.team);
      return true;
    }
    return false;
  }

  bool run_on_chip() {
    if (!run_.has_clusters() || call_.samples.count == 0 || cut_.slices > kMaxClusterBlocks ||
        int64_t(cut_.slice_classes) * element_bytes_ > kLargestOnChipSliceBytes) {
      return false;
    }
    CrossEntropyCall on_chip = call_;
    parts_ = allocate_summaries(cut_.slices);
    on_chip.summaries = parts_.get();
    const bool launched = launch_on_chip(run_.launch(), on_chip, cut_);
    Launcher::check();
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

  c10::DataPtr allocate_summaries(int parts) const {
    const size_t bytes =
        element_bytes_ == 8 ? sizeof(core::RowSummary<double>) : sizeof(core::RowSummary<float>);
    return Launcher::allocate(parts * call_.samples.count * bytes);
  }

  CrossEntropyCall call_;
  const Launcher run_;
  const int element_bytes_;
  const int64_t row_bytes_;
  const bool contiguous_;
  const RowCut cut_;
  c10::DataPtr parts_, merged_;
};

}  // namespace

void cross_entropy(const CrossEntropyCall& call) { Pass(call).run(); }

}  // namespace flashloss::cuda
