// How the blocks of a looping kernel divide its pieces of work. A block's start and its part in a
// sum are slow, so blocks are few. They come in waves, each as many as run at once. Every wave gets
// less work than the one before, so that the last blocks end close together.
#pragma once

#include "cuda/kernels/grid_size.cuh"

namespace flashloss::cuda {

struct Waves {
  int64_t pieces;
  int wave_blocks;
  int halvings;  // of the work that is left, by each wave but the last
  int count = 1;

  static constexpr int kMostResidentBlocks = 2048 / kBlockThreads;
  static_assert((kMostHalvings + 1) * kMostResidentBlocks <= kMaxBlocksPerMultiprocessor,
                "a grid's sum has room for only so many blocks");

  // Multiprocessors that only read keep in step by themselves, and need no second wave.
  template <class Kernel>
  Waves(const Launch& launch, Kernel kernel, int64_t pieces, int halvings, bool writes)
      : pieces(pieces), wave_blocks(bounded_grid(launch, kernel, pieces, 1)), halvings(halvings) {
    while (writes && count * halvings <= kMostHalvings && left_for(count) >= wave_blocks) ++count;
  }

  int grid() const { return count * wave_blocks; }

  // The pieces of this wave and the later ones.
  FLASHLOSS_INLINE int64_t left_for(int wave) const { return pieces >> (wave * halvings); }

  // A block's pieces: first, first + wave_blocks and so on, below `end`.
  struct Share {
    int64_t first, end;
  };

  __device__ __forceinline__ Share own_share() const {
    const int wave = blockIdx.x / wave_blocks;
    return {pieces - left_for(wave) + (blockIdx.x - wave * wave_blocks),
            wave + 1 == count ? pieces : pieces - left_for(wave + 1)};
  }
};

}  // namespace flashloss::cuda
