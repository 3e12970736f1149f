// How the blocks of a looping kernel divide its pieces of work. A block's start and its part in a
// sum are slow, so blocks are few. They come in waves, each as many as run at once. Every wave gets
// much less work than the one before, so that the last blocks end close together.
#pragma once

#include "cuda/kernels/grid_size.cuh"

namespace flashloss::cuda {

struct Waves {
  int64_t pieces;
  int wave_blocks;
  int count = 1;

  // Multiprocessors that only read keep in step by themselves, and need no second wave.
  template <class Kernel>
  Waves(const Launch& launch, Kernel kernel, int64_t pieces, bool writes)
      : pieces(pieces), wave_blocks(bounded_grid(launch, kernel, pieces, 1)) {
    while (writes && count < kShrinkingWaves && (pieces /= kWaveShrink) >= wave_blocks) ++count;
  }

  int grid() const { return count * wave_blocks; }

  // A block's pieces: first, first + wave_blocks and so on, below `end`.
  struct Share {
    int64_t first, end;
  };

  __device__ __forceinline__ Share own_share() const {
    const int wave = blockIdx.x / wave_blocks;
    uint64_t left = pieces;
    for (int earlier = 0; earlier < wave; ++earlier) left /= kWaveShrink;
    return {int64_t(pieces - left + (blockIdx.x - wave * wave_blocks)),
            int64_t(wave + 1 == count ? pieces : pieces - left / kWaveShrink)};
  }
};

}  // namespace flashloss::cuda
