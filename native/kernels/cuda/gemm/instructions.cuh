// The instructions of compute capability 9.0a that the head's GEMM is made of. Shared memory goes
// by 32-bit addresses here, since the kernel has no registers to spare for cuda::ptx's pointers.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace flashloss::cuda::hopper {

// ---- Barriers in shared memory, each of which flips its phase when all have arrived

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Returns once the phase of this parity is over. A new barrier counts parity 1 as over.
__device__ __forceinline__ void await_barrier(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!done);
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At the same barrier of the cluster's block `rank`.
__device__ __forceinline__ void arrive_in_block(uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Stores a word in the cluster's block `rank`, as the one arrival at that block's `barrier`.
__device__ __forceinline__ void send_word(uint32_t to, int word, uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .b32 to, far; mapa.shared::cluster.u32 to, %0, %3;"
      "mapa.shared::cluster.u32 far, %2, %3;"
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [far], 4;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [far]; }" ::"r"(to),
      "r"(word), "r"(barrier), "r"(rank)
      : "memory");
}

// The word that send_word delivers in the phase of this parity.
__device__ __forceinline__ int receive_word(uint32_t from, uint32_t barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!done);
  int word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// ---- Copies of a matrix's boxes. What lies outside the matrix loads as zero, and is not stored.

__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int column, int row,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// To the same place, and the same barrier, in every block that has its bit in `blocks`.
__device__ __forceinline__ void broadcast_box(uint32_t to, const CUtensorMap& map, int column,
                                              int row, uint32_t barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
      : "memory");
}

// Marked as the first to leave L2, which keeps the operands there.
__device__ __forceinline__ void store_box(uint32_t from, const CUtensorMap& map, int column,
                                          int row) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%1, {%2, %3}], [%0], policy; cp.async.bulk.commit_group; }" ::"r"(from),
      "l"(&map), "r"(column), "r"(row)
      : "memory");
}

// Returns once this thread's stores have read their shared memory.
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Lets the copy engine see what this thread wrote to shared memory.
__device__ __forceinline__ void publish_to_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A warp stores four 8 x 8 matrices of 16-bit values. Each lane names one row's place.
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// ---- Matrix products by a warpgroup, which is four warps

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes rows of 128 bytes, swizzled as the copies leave them, in groups of eight.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kGroupStride = uint64_t(8 * 128 / 16) << 32;
  return kSwizzle128 | kGroupStride | 1 << 16 | (address & 0x3ffff) >> 4;
}

__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from reading the sums before this point: it does not know that a product is
// still running after its instruction.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

#define FLASHLOSS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define FLASHLOSS_16(i) FLASHLOSS_4(i), FLASHLOSS_4(i + 4), FLASHLOSS_4(i + 8), FLASHLOSS_4(i + 12)

// sums (64 x 192) = a (64 x 16) @ b (192 x 16).T, plus the sums so far if it `accumulates`.
__device__ __forceinline__ void multiply(float (&sums)[96], uint64_t a, uint64_t b,
                                         int accumulates) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %98, 0;"
      "wgmma.mma_async.sync.aligned.m64n192k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
      "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
      "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
      "}, %96, %97, p, 1, 1, 0, 0; }"
      : FLASHLOSS_16(0), FLASHLOSS_16(16), FLASHLOSS_16(32), FLASHLOSS_16(48), FLASHLOSS_16(64),
        FLASHLOSS_16(80)
      : "l"(a), "l"(b), "r"(accumulates));
}

#undef FLASHLOSS_16
#undef FLASHLOSS_4

}  // namespace flashloss::cuda::hopper
