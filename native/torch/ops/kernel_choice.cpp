// Tells the tests, the sanitizer's workload and the benchmark which CUDA kernel a row would get.
#include "core/rows/kernel_choice.h"

#include "generated/Operators.h"
#include "ops/thresholds.h"

namespace flashloss::ops {

// The kernel's name, then after a colon whatever else changes with the row's length. It describes a
// call for the loss and its gradient, without options and on aligned memory.
std::string describe_row_kernel(int64_t classes, int64_t element_bytes, bool contiguous,
                                bool samples_adjacent, bool has_clusters) {
  const core::RowShape row{classes, int(element_bytes), contiguous, samples_adjacent};
  const core::RowCut cut = core::cut_rows(row);
  const std::string detail =
      c10::str(": teams of ", cut.team.size, ", up to ", std::bit_ceil(unsigned(cut.slices)),
               cut.slice_classes * element_bytes > kSliceBytes ? " grown" : "", " slices",
               row.bytes() > kSummarizedRowBytes ? ", summaries saved" : "");
  if (has_clusters && core::belongs_on_chip(row, cut)) {
    if (cut.slices == 1) return "block" + detail;
    return (cut.slices <= kPortableClusterBlocks ? "cluster" : "wide cluster") + detail;
  }
  switch (core::choose_row_kernel(row, cut, has_clusters)) {
    case core::RowKernel::kTiles:
      if (const int held = core::held_classes(row)) return c10::str("held tiles: ", held);
      return "tiles" + detail;
    case core::RowKernel::kHeldRows:
      return "held rows" + detail;
    case core::RowKernel::kWholeRows:
      return (cut.team.size <= kWarpThreads ? "warp" : "warps") + detail;
    default:
      return (cut.slices <= kWarpThreads ? "slices" : "many slices") + detail;
  }
}

}  // namespace flashloss::ops
