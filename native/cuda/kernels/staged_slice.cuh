// A slice of a row, brought into shared memory by the bulk copy engine of compute capability 9.0.
#pragma once

#include "cuda/kernels/pack.cuh"

namespace flashloss::cuda {

// The copy keeps its source's place within a cache line, and so its alignment.
inline constexpr int kStagingSlackBytes = 128;

#if __CUDA_ARCH__ >= 900
template <class T>
class StagedSlice {
 public:
  // The whole block, of two warps or more, calls it. The source is contiguous and longer than two
  // packs.
  __device__ __forceinline__ StagedSlice(Span<T> source, char* shared) {
    __shared__ uint64_t barriers[kMaxStages];
    barriers_ = address_of(barriers);
    copy_ = reinterpret_cast<T*>(shared + misalignment<kStagingSlackBytes>(source.data));
    head_ = source.head(kPackBytes);
    const int bulk_count = (source.count - head_) / kSize * kSize;
    stages_ = (bulk_count + kStageCount - 1) / kStageCount;

    if (threadIdx.x == 0) {
#pragma unroll 1
      for (int stage = 0; stage < stages_; ++stage) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barriers_ + 8 * stage)
                     : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll 1
      for (int stage = 0, first = 0; stage < stages_; ++stage, first += kStageCount) {
        start_copy(barriers_ + 8 * stage, copy_ + head_ + first, source.data + head_ + first,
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
      uint32_t done;
      do {
        asm volatile(
            "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
            "selp.u32 %0, 1, 0, p; }"
            : "=r"(done)
            : "r"(barriers_ + 8 * arrived_)
            : "memory");
      } while (!done);
    }
    __syncwarp();
  }

 private:
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kStageCount = kStageBytes / sizeof(T);
  static constexpr int kMaxStages = core::divide_up(kLargestOnChipSliceBytes, kStageBytes);

  static __device__ __forceinline__ uint32_t address_of(const void* shared) {
    return uint32_t(__cvta_generic_to_shared(shared));
  }

  static __device__ __forceinline__ void start_copy(uint32_t barrier, T* to, const T* from,
                                                    uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::
            "r"(barrier),
        "r"(address_of(to)), "l"(from), "r"(bytes)
        : "memory");
  }

  T* copy_;
  uint32_t barriers_;
  int head_;
  int stages_;
  int arrived_ = 0;
};
#endif

}  // namespace flashloss::cuda
