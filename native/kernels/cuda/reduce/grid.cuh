// The sum over a whole grid, within the kernel that makes the terms. The last block to arrive adds
// up the blocks' sums in their own order, so the result does not depend on who came when.
#pragma once

#include "cuda/base/launch.h"
#include "cuda/reduce/block.cuh"

namespace flashloss::cuda {

// Every thread calls it once; one thread then calls `finish` with the sum.
template <class T, class Finish>
__device__ __forceinline__ void grid_sum(T value, const GridScratch& scratch, Finish finish) {
  static_assert(sizeof(T) <= GridScratch::kBytesPerBlock);
  value = block_sum(value);
  if (gridDim.x > 1) {
    T* partials = static_cast<T*>(scratch.partials);
    bool last = false;
    if (threadIdx.x == 0) {
      partials[blockIdx.x] = value;
      // Wrapping to zero leaves the ticket ready for the stream's next kernel.
      unsigned arrived;
      asm volatile("atom.release.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(arrived)
                   : "l"(scratch.ticket), "r"(gridDim.x - 1)
                   : "memory");
      last = arrived == gridDim.x - 1;
      if (last) __threadfence();  // in the others, it would empty L1 for nothing
    }
    if (!__syncthreads_or(last)) return;
    value = T{};
#pragma unroll 8
    for (int block = threadIdx.x; block < gridDim.x; block += blockDim.x) {
      value = value + partials[block];
    }
    value = block_sum(value);
  }
  if (threadIdx.x == 0) finish(value);
}

}  // namespace flashloss::cuda
