// A slice of a row, brought into shared memory by the bulk copy engine of compute capability 9.0.
#pragma once

#include <cuda/ptx>

#include "cuda/base/pack.cuh"

namespace flashloss::cuda {

// The copy keeps its source's place within a cache line, and so its alignment.
inline constexpr int kStagingSlackBytes = 128;

// In shared memory. Each StagedSlice needs its own.
using StageBarriers = uint64_t[core::divide_up(kLargestOnChipSliceBytes, kStageBytes)];

#if __CUDA_ARCH__ >= 900
namespace ptx = ::cuda::ptx;

template <class T>
class StagedSlice {
 public:
  // The whole block, of two warps or more, calls it. The source is contiguous and longer than two
  // packs.
  __device__ __forceinline__ StagedSlice(Span<T> source, char* shared, StageBarriers& barriers)
      : barriers_(barriers) {
    copy_ = reinterpret_cast<T*>(shared + misalignment<kStagingSlackBytes>(source.data));
    head_ = source.head(kPackBytes);
    const int bulk_count = (source.count - head_) / kSize * kSize;
    stages_ = (bulk_count + kStageCount - 1) / kStageCount;

    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int stage = 0; stage < stages_; ++stage) {
        ptx::mbarrier_init(barriers_ + stage, 1);
      }
      ptx::fence_proxy_async(ptx::space_shared);
#pragma unroll 1
      for (int stage = 0, first = 0; stage < stages_; ++stage, first += kStageCount) {
        start_copy(barriers_ + stage, copy_ + head_ + first, source.data + head_ + first,
                   min(kStageCount, bulk_count - first) * sizeof(T));
      }
    }
    // The unaligned ends, by another warp.
    const int end = int(threadIdx.x) - 32;
    if (end >= 0 && end < source.count - bulk_count) {
      const int index = end < head_ ? end : end + bulk_count;
      copy_[index] = source.data[index];
    }
    __syncthreads();
  }

  __device__ __forceinline__ T* data() const { return copy_; }

  // Returns once the elements before `end` may be read. A whole warp calls it with one `end`: lanes
  // that part ways here stay apart, and the warp then takes twice as long.
  __device__ __forceinline__ void await(int end) {
#pragma unroll 1
    for (; arrived_ < stages_ && head_ + arrived_ * kStageCount < end; ++arrived_) {
      while (!ptx::mbarrier_try_wait_parity(barriers_ + arrived_, 0)) {
      }
    }
    __syncwarp();
  }

 private:
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kStageCount = kStageBytes / sizeof(T);

  static __device__ __forceinline__ void start_copy(uint64_t* barrier, T* to, const T* from,
                                                    uint32_t bytes) {
    // Both name this block's own memory, but on compute capability 12.0 the older spelling becomes
    // a call into the driver, which sets aside gigabytes.
#if CUDART_VERSION >= 12080
    const auto own_memory = ptx::space_shared;
#else
    const auto own_memory = ptx::space_cluster;
#endif
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                   bytes);
    ptx::cp_async_bulk(own_memory, ptx::space_global, to, from, bytes, barrier);
  }

  uint64_t* barriers_;
  T* copy_;
  int head_;
  int stages_;
  int arrived_ = 0;
};
#endif

}  // namespace flashloss::cuda
