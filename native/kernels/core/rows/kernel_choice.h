// How a GPU divides a row of logits, and which kernel takes it. Both depend on the row's length,
// type and layout alone, never on the batch, so a row has the same bits in any batch.
#pragma once

#include <algorithm>
#include <bit>
#include <span>

#include "core/base/tuning.h"
#include "core/rows/samples.h"

namespace flashloss::core {

struct RowShape {
  int64_t classes;
  int element_bytes;  // of all the inputs that are walked side by side
  bool contiguous;
  bool samples_adjacent;  // as in segmentation, where each class is a plane

  int64_t bytes() const { return classes * element_bytes; }
};

inline RowShape shape_of_rows(int64_t classes, std::span<const Rows> inputs) {
  RowShape row{classes, 0, true, inputs[0].class_stride != 1 && inputs[0].stride[0] == 1};
  for (const Rows& rows : inputs) {
    row.element_bytes += size_of(rows.dtype);
    row.contiguous &= rows.class_stride == 1;
  }
  return row;
}

// The threads that share a row.
struct TeamShape {
  int size;
  // One thread from each warp, so that a warp's lanes run along neighbouring samples.
  bool across_warps;
  int per_block;
};

struct RowCut {
  TeamShape team;
  int slices;
  int slice_classes;
};

inline RowCut cut_rows(const RowShape& row) {
  const int64_t classes = std::max<int64_t>(row.classes, 1);  // a rank's shard may be empty
  const int64_t bytes = classes * row.element_bytes;
  const auto wanted_threads = uint64_t(divide_up(bytes, kPackBytes * kPacksPerThread));
  const int fewest_threads = bytes > kPackBytes ? 2 : 1;  // two packs fill a DRAM sector
  TeamShape team{
      int(std::clamp<uint64_t>(std::bit_ceil(wanted_threads), fewest_threads, kBlockThreads)),
      false};
  int64_t slices = divide_up(bytes, kSliceBytes);
  if (row.samples_adjacent) {
    team = {kBlockThreads / kWarpThreads, true};
    slices = divide_up(classes, kStridedSliceClasses);
  } else {
    for (const int cluster : {kPortableClusterBlocks, kMaxClusterBlocks}) {
      if (bytes <= int64_t(cluster) * kLargestOnChipSliceBytes) {
        slices = std::min<int64_t>(slices, cluster);
        break;
      }
    }
  }
  team.per_block = kBlockThreads / team.size;
  // Whole cache lines, so that every slice of an aligned row is aligned.
  constexpr int kLineClasses = kLineBytes / 2;
  const int64_t slice_classes =
      divide_up(divide_up(classes, std::min<int64_t>(slices, kMaxSlices)), kLineClasses) *
      kLineClasses;
  return {team, int(divide_up(classes, slice_classes)), int(slice_classes)};
}

// Whether a cluster's shared memory should hold the row while its gradient is written.
inline bool belongs_on_chip(const RowShape& row, const RowCut& cut) {
  return row.contiguous && row.bytes() > kOnChipMinBytes && cut.slices <= kMaxClusterBlocks &&
         int64_t(cut.slice_classes) * row.element_bytes <= kLargestOnChipSliceBytes;
}

// The kernels for a row that does not go on chip. Only cross entropy has the first two, and only
// for some calls the second; the third takes their place.
enum class RowKernel { kTiles, kHeldRows, kWholeRows, kSlices };

inline RowKernel choose_row_kernel(const RowShape& row, const RowCut& cut, bool has_clusters) {
  const bool whole_packs = row.contiguous && row.bytes() % kPackBytes == 0;
  if (row.bytes() <= kTileRowBytes && !whole_packs) return RowKernel::kTiles;
  const bool rereads = !has_clusters && row.contiguous && row.bytes() <= kRereadMaxBytes;
  if (cut.slices > 1 && !rereads) return RowKernel::kSlices;
  const bool fits_registers = whole_packs && row.element_bytes < 8 &&
                              cut.team.size >= kFewestHoldingThreads &&
                              row.bytes() <= cut.team.size * kPacksPerThread * kPackBytes;
  return fits_registers ? RowKernel::kHeldRows : RowKernel::kWholeRows;
}

// How many classes the kernel of tiles keeps in registers for this row, or 0 if it loops.
inline int held_classes(const RowShape& row) {
  const int64_t held = divide_up(std::max<int64_t>(row.classes, 1), kHeldStep) * kHeldStep;
  return held <= kMaxHeldClasses && row.element_bytes < 8 ? int(held) : 0;
}

}  // namespace flashloss::core
