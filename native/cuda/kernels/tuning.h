// Every launch shape and threshold, as measured on an H100. How a row is divided depends on its
// length, type and class stride alone, never on the batch: that keeps a row's bits its own.
#pragma once

#include <algorithm>
#include <bit>

#include "core/portability.h"

namespace flashloss::cuda {

inline constexpr int kPackBytes = 16;
inline constexpr int kLineBytes = 128;
inline constexpr int kBlockThreads = 256;

// A looping kernel that writes rows runs up to this many times the blocks that fit at once: enough
// for the hardware to balance them, and few enough to pay little for each block's part in a sum.
inline constexpr int kWritingWaves = 10;
inline constexpr int kCheckingWaves = 4;
inline constexpr int kFewestPiecesPerBlock = 3;

// Rows up to this size go a thread to a row, unless they are whole packs side by side.
inline constexpr int kTileRowBytes = 320;
inline constexpr int kTileRows = 128;
// The shortest of them stay in registers, with a kernel for every few class counts.
inline constexpr int kHeldStep = 4;
inline constexpr int kMaxHeldClasses = 24;

// A team is as large as gives each thread this many packs.
inline constexpr int kPacksPerThread = 8;

// A longer row's gradient is written from shared memory; a shorter one's from the caches.
inline constexpr int kOnChipMinBytes = 12 << 10;

// A longer row is cut into slices, a block to each. Slices grow if that lets a cluster hold the
// row.
inline constexpr int kSliceBytes = 64 << 10;
inline constexpr int kLargestOnChipSliceBytes = 96 << 10;
inline constexpr int kPortableClusterBlocks = 8;
inline constexpr int kMaxClusterBlocks = 16;
inline constexpr int kMaxSlices = 256;

// A block that only summarises takes this many slices, if that leaves enough blocks.
inline constexpr int kSlicesPerRun = 2;
inline constexpr int kFewestSlicesPerMultiprocessor = 32;

// Shared memory fills in pieces of this size, so that summing starts before the copy ends.
inline constexpr int kStageBytes = 16 << 10;

// Without clusters, a row up to this size is read a second time from L2.
inline constexpr int kRereadMaxBytes = 256 << 10;

// Classes in a slice of a row that is not contiguous.
inline constexpr int kStridedSliceClasses = 2048;

// Targets that a thread has in flight while the kept ones are counted.
inline constexpr int kTargetsPerThread = 8;

// A block's share of NLL's gradient: of flat rows, and where each class is a plane.
inline constexpr int kNllPieceBytes = 16 << 10;
inline constexpr int kNllPlanesPerThread = 32;

// A thread's share of a pointwise loss: packs in the flat kernel, neighbours in the general one.
inline constexpr int kFlatPacksPerThread = 2;
inline constexpr int kGroupSize = 4;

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

inline RowCut cut_rows(int64_t classes, int element_bytes, bool samples_adjacent) {
  using core::divide_up;
  classes = std::max<int64_t>(classes, 1);  // a rank's shard may be empty
  const int64_t bytes = classes * element_bytes;
  const auto wanted_threads = uint64_t(divide_up(bytes, kPackBytes * kPacksPerThread));
  const int fewest_threads = bytes > kPackBytes ? 2 : 1;  // two packs fill a DRAM sector
  TeamShape team{
      int(std::clamp<uint64_t>(std::bit_ceil(wanted_threads), fewest_threads, kBlockThreads)),
      false};
  int64_t slices = divide_up(bytes, kSliceBytes);
  if (samples_adjacent) {
    team = {kBlockThreads / 32, true};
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
  const int64_t slice_classes =
      divide_up(divide_up(classes, std::min<int64_t>(slices, kMaxSlices)), 64) * 64;
  return {team, int(divide_up(classes, slice_classes)), int(slice_classes)};
}

}  // namespace flashloss::cuda
