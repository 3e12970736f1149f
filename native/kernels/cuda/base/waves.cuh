// How the blocks of a looping kernel divide its pieces of work. They come in waves, each as many as
// run at once, so that the hardware can balance blocks that write at different paces.
#pragma once

#include "cuda/base/grid_size.cuh"

namespace flashloss::cuda {

// The work is cut into `parts`, and each is dealt out in turn to `part_blocks` blocks.
struct Waves {
  int64_t pieces;
  int part_blocks;
  int parts = 1;

  // Every block gets the same small share.
  template <class Kernel>
  static Waves even(const Launch& launch, Kernel kernel, int64_t pieces, int most_waves) {
    return {pieces, bounded_grid(launch, kernel, pieces, most_waves)};
  }

  // For a kernel whose blocks are slow to start and to add to a sum, so that they should be few.
  // Each wave gets much less work than the one before, and the last blocks end close together.
  template <class Kernel>
  static Waves shrinking(const Launch& launch, Kernel kernel, int64_t pieces, bool writes) {
    Waves waves = even(launch, kernel, pieces, 1);
    while (writes && waves.parts < kShrinkingWaves &&
           waves.left_for(waves.parts) >= waves.part_blocks) {
      ++waves.parts;
    }
    return waves;
  }

  int grid() const { return parts * part_blocks; }

  // The pieces of this part and the later ones.
  FLASHLOSS_INLINE int64_t left_for(int part) const { return pieces >> (part * kWaveHalvings); }

  // A block's pieces: first, first + part_blocks and so on, below `end`.
  struct Share {
    int64_t first, end;
  };

  __device__ __forceinline__ Share own_share() const {
    const int part = blockIdx.x / part_blocks;
    return {pieces - left_for(part) + (blockIdx.x - part * part_blocks),
            part + 1 == parts ? pieces : pieces - left_for(part + 1)};
  }
};

}  // namespace flashloss::cuda
