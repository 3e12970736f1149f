// Reductions among a block's threads. A team is the threads that share one row; the whole block
// calls `reduce`, and each team gets its own result.
#pragma once

#include "core/rows/kernel_choice.h"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda {

// Combines `count` slots, from `first` on, after each thread for which `writes` has filled its own.
// `count` is a power of two, and at most the block's warps.
template <int kSlots, class T, class Op>
__device__ __forceinline__ T reduce_slots(T value, Op op, bool writes, int slot, int first,
                                          int stride, int count) {
  __shared__ Words<T> slots[kSlots];
  if (writes) slots[slot] = value;
  __syncthreads();
  value = slots[first].value();
#pragma unroll
  for (int i = 1; i < kBlockThreads / kWarpThreads; ++i) {
    if ((i & (i - 1)) == 0 && i >= count) break;
    value = op(value, slots[first + i * stride].value());
  }
  __syncthreads();
  return value;
}

// Neighbouring threads: part of a warp, or several warps.
struct AdjacentTeam {
  int size;  // a power of two

  __device__ int rank() const { return threadIdx.x & (size - 1); }
  __device__ int index() const { return threadIdx.x >> (__ffs(size) - 1); }

  template <class T, class Op>
  __device__ __forceinline__ T reduce(T value, Op op) const {
    value = warp_reduce(value, op, size);
    if (size <= kWarpThreads) return value;
    const int warp = threadIdx.x / kWarpThreads, warps = size / kWarpThreads;
    return reduce_slots<kBlockThreads / kWarpThreads>(value, op, threadIdx.x % kWarpThreads == 0,
                                                      warp, warp & -warps, 1, warps);
  }
};

// Either of the arrangements that a TeamShape describes.
struct Team : core::TeamShape {
  __device__ int rank() const {
    return across_warps ? threadIdx.x / kWarpThreads : AdjacentTeam{size}.rank();
  }

  __device__ int index() const {
    return across_warps ? threadIdx.x % kWarpThreads : AdjacentTeam{size}.index();
  }

  template <class T, class Op>
  __device__ __forceinline__ T reduce(T value, Op op) const {
    if (!across_warps) return AdjacentTeam{size}.reduce(value, op);
    return reduce_slots<kBlockThreads>(value, op, true, threadIdx.x, index(), kWarpThreads, size);
  }
};

template <class T>
__device__ __forceinline__ T block_sum(T value) {
  return AdjacentTeam{int(blockDim.x)}.reduce(value, Add{});
}

}  // namespace flashloss::cuda
