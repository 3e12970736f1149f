// Every launch shape and every threshold of speed, as measured on an H100 and its host. The head
// and its GEMM keep theirs beside their code.
#pragma once

#include <cstdint>

namespace flashloss {

// ---- What is saved or done early

// From here up, a row's saved summary is about 1% of it. Shorter rows are summarised again.
inline constexpr int kSummarizedRowBytes = 4096;

// Smaller inputs are still in cache at the backward, so a guess would only add a launch.
inline constexpr int64_t kOnePassMinBytes = 8 << 20;

// A second derivative is taken in parts, since its formula holds many float32 temporaries.
inline constexpr int64_t kFormulaPartElements = 1 << 16;
inline constexpr int64_t kMaxFormulaParts = 16;

// Where our log_softmax beats stock's: in a large tensor, once stock's kernel no longer holds a
// row in registers (forward) or shared memory (backward); and in any tensor of very long rows.
inline constexpr int64_t kLogSoftmaxMinBytes = 32 << 20;
inline constexpr int kLogSoftmaxMinRowBytes = 8 << 10, kLogSoftmaxBackwardMinRowBytes = 48 << 10;
inline constexpr int kLogSoftmaxLongRowClasses = 100'000;
// Along another dimension than the last, from this many classes and this many rows side by side.
inline constexpr int kLogSoftmaxStridedClasses = 512, kLogSoftmaxAdjacentRows = 32;

// ---- The CPU

// Elements that are worth a thread.
inline constexpr int64_t kPieceElements = 16384;

// Rows up to this length go a vector's lane to a row.
inline constexpr int kShortRowClasses = 64;

// ---- CUDA

inline constexpr int kWarpThreads = 32;
inline constexpr int kPackBytes = 16;
inline constexpr int kLineBytes = 128;
inline constexpr int kBlockThreads = 256;

// Shrinking waves: how many there are at most, and how often each halves the work that is left.
inline constexpr int kShrinkingWaves = 3, kWaveHalvings = 2;

// A looping kernel that writes rows runs up to this many times the blocks that fit at once: enough
// for the hardware to balance them, and few enough to pay little for each block's part in a sum.
inline constexpr int kWritingWaves = 10;
inline constexpr int kCheckingWaves = 4;
inline constexpr int kFewestPiecesPerBlock = 3;
inline constexpr int kMaxBlocksPerMultiprocessor = 40;

// The blocks of a row kernel that share a multiprocessor, which sets each thread's registers.
inline constexpr int kResidentLeanBlocks = 4;
inline constexpr int kResidentBlocksWithOptions = 3;
inline constexpr int kResidentWideBlocks = 2;  // float64, or a second stream of probabilities

// Rows up to this size go a thread to a row, unless they are whole packs side by side.
inline constexpr int kTileRowBytes = 320;
inline constexpr int kTileRows = 128;
// The shortest of them stay in registers, with a kernel for every few class counts.
inline constexpr int kHeldStep = 4;
inline constexpr int kMaxHeldClasses = 24;

constexpr int resident_tile_blocks(int element_bytes, int held_classes, bool by_rows) {
  return element_bytes == 8 ? 4 : by_rows && held_classes > 16 ? 7 : 8;
}

// A team is as large as gives each thread this many packs.
inline constexpr int kPacksPerThread = 8;

// From this size on, a team of cross entropy holds an aligned row in registers. The blocks that
// share a multiprocessor are as many as spill no register; lean ones only read, and only logits.
inline constexpr int kFewestHoldingThreads = 4;
inline constexpr int kResidentHoldingBlocks = 2, kResidentLeanHoldingBlocks = 3;

// The packs that a thread of a row operation has in flight, over all its inputs.
inline constexpr int kLeanPacksInFlight = 4, kGeneralPacksInFlight = 2;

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

// A thread's packs in the flat pointwise kernel, and the blocks of it or of the packed one that
// share a multiprocessor.
inline constexpr int kFlatPacksPerThread = 2;
inline constexpr int kResidentPointwiseBlocks = 4;

}  // namespace flashloss
