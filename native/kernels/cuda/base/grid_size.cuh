// How many blocks to launch for a kernel that loops over its work.
#pragma once

#include <algorithm>
#include <limits>

#include "cuda/base/launch.h"

namespace flashloss::cuda {

// No more than `waves` times as many as run at once, so that a grid sum has few terms. With one
// wave, an early exit costs little.
template <class Kernel>
int bounded_grid(const Launch& launch, Kernel kernel, int64_t wanted, int waves,
                 int threads = kBlockThreads, size_t shared_bytes = 0) {
  int resident = 1;
  if (wanted > launch.multiprocessors) {  // small calls are spared the query
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, shared_bytes);
  }
  resident = std::max(resident, 1);
  waves = int(std::clamp<int64_t>(
      wanted / (resident * launch.multiprocessors * kFewestPiecesPerBlock), 1, waves));
  const int per_multiprocessor = std::min(resident * waves, kMaxBlocksPerMultiprocessor);
  return int(std::clamp<int64_t>(wanted, 1, per_multiprocessor * launch.multiprocessors));
}

// Only a kernel that writes gains from more waves, and one that checks a guess usually exits at
// once.
inline int waves_for(bool writes, const core::Guess& guess) {
  return !writes ? 1 : guess.role == core::Guess::Role::kCheck ? kCheckingWaves : kWritingWaves;
}

// A block for each piece of work, which the hardware balances better.
inline int full_grid(int64_t wanted) {
  return int(std::clamp<int64_t>(wanted, 1, std::numeric_limits<int>::max()));
}

__device__ __forceinline__ int64_t grid_thread() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t grid_threads() { return int64_t(gridDim.x) * blockDim.x; }

}  // namespace flashloss::cuda
