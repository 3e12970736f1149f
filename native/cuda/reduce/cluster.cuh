// The exchange among a cluster's blocks, through their shared memory. Needs compute capability 9.0.
#pragma once

#include "cuda/reduce/block.cuh"

#if __CUDA_ARCH__ >= 900
namespace flashloss::cuda {

// Every block's value, delivered to every block. Blocks push and never pull, so that each is free
// to exit as soon as it has passed the barrier.
class ClusterExchange {
 public:
  // Made at the start of the kernel: a block can be written to only once it is known to run.
  __device__ explicit ClusterExchange(int blocks) : blocks_(blocks) {
    if (blocks_ > 1) __cluster_barrier_arrive_relaxed();
  }

  // Every thread calls it once, with its block's value. Returns the values by block rank.
  template <class T>
  __device__ const Words<T>* gather(const T& value, int block_rank) const {
    return deliver<0>(value, block_rank);
  }

  // Likewise, for a second value.
  template <class T>
  __device__ const Words<T>* gather_again(const T& value, int block_rank) const {
    return deliver<1>(value, block_rank);
  }

 private:
  // Each round has its own memory, since a slow block may still be reading the last round's.
  template <int kRound, class T>
  __device__ const Words<T>* deliver(const T& value, int block_rank) const {
    __shared__ Words<T> values[kMaxClusterBlocks];
    if (blocks_ == 1) {
      if (threadIdx.x == 0) values[0] = value;
      __syncthreads();
      return values;
    }
    if constexpr (kRound == 0) __cluster_barrier_wait();
    if (threadIdx.x < blocks_) {
      *static_cast<Words<T>*>(__cluster_map_shared_rank(&values[block_rank], threadIdx.x)) = value;
    }
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
    return values;
  }

  int blocks_;
};

}  // namespace flashloss::cuda
#endif
