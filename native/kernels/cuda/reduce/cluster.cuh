// The exchange among a cluster's blocks, through their shared memory. Needs compute capability 9.0.
#pragma once

#include <cuda/ptx>

#include "cuda/reduce/block.cuh"

#if __CUDA_ARCH__ >= 900
namespace flashloss::cuda {

namespace ptx = ::cuda::ptx;

// Every block's value, delivered to every block. Blocks push and never pull, so that each is free
// to exit as soon as it has all the values. A block counts the bytes that reach it. The cluster's
// own barrier would need a memory fence, which costs cross entropy 5% of its time.
class ClusterExchange {
 public:
  // Made at the start of the kernel: a block can be written to only once it is known to run.
  __device__ explicit ClusterExchange(int blocks) : blocks_(blocks) {
    if (blocks_ == 1) return;
    if (threadIdx.x == 0) {
      for (int round = 0; round < kRounds; ++round) ptx::mbarrier_init(arrivals(round), 1);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __cluster_barrier_arrive_relaxed();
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
  static constexpr int kRounds = 2;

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
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared,
                                     arrivals(kRound), blocks_ * sizeof(T));
    }
    if (threadIdx.x < blocks_) {
      uint32_t* slot = in_block(threadIdx.x, values[block_rank].word);
      uint64_t* const arrival = in_block(threadIdx.x, arrivals(kRound));
      for (const uint32_t word : Words<T>(value).word) ptx::st_async(slot++, word, arrival);
    }
    while (
        !ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, arrivals(kRound), 0)) {
    }
    __syncwarp();
    return values;
  }

  static __device__ uint64_t* arrivals(int round) {
    __shared__ uint64_t barriers[kRounds];
    return barriers + round;
  }

  // The same variable in another block's shared memory.
  template <class T>
  static __device__ T* in_block(int block_rank, T* own) {
    return static_cast<T*>(__cluster_map_shared_rank(own, block_rank));
  }

  int blocks_;
};

}  // namespace flashloss::cuda
#endif
