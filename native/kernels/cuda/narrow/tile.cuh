// Rows of a 16-bit matrix in shared memory, and the copies that bring them there.
#pragma once

#include "core/base/tuning.h"
#include "core/losses/narrow_head.h"
#include "cuda/gemm/instructions.cuh"

namespace flashloss::cuda::narrow {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kOnHopper = true;
#else
constexpr bool kOnHopper = false;
#endif

constexpr int kPanelWidth = kLineBytes / 2, kLinePacks = kLineBytes / kPackBytes;

// Writes zeros, and reads nothing, unless the source `exists`.
template <int kBytes>
__device__ __forceinline__ void start_copy(uint32_t to, const void* from, bool exists = true) {
  const int bytes = exists ? kBytes : 0;
  if constexpr (kBytes == kPackBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(bytes),
                 "n"(kBytes)
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kStillRunning>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

struct Source {
  CUtensorMap map;  // for the copy engine of compute capability 9.0, with a tile's panel as its box
  core::NarrowMatrix matrix;
  int width;
};

// A tile is cut into panels whose rows are one line long. A line's packs are swizzled by its row,
// as a warpgroup's products require, which also spares ldmatrix any bank conflict.
template <int kRows, int kWidth>
struct Tile {
  static constexpr int kPanelBytes = kRows * kLineBytes, kBytes = kRows * kWidth * 2;

  uint32_t base;  // a multiple of eight lines

  __device__ __forceinline__ uint32_t place(int row, int pack) const {
    return base + pack / kLinePacks * kPanelBytes + row * kLineBytes +
           (pack ^ row) % unsigned(kLinePacks) * kPackBytes;
  }

  // The whole block calls it. What lies outside the matrix becomes zero. The copy engine reports to
  // the barrier, and without one each thread has to await its own copies.
  template <int kThreads>
  __device__ __forceinline__ void start_loading(const Source& source, int first_row,
                                                uint32_t barrier) const {
    if constexpr (!kOnHopper) {
      copy_by_threads<kThreads>(source.matrix, source.width, first_row);
    } else if (threadIdx.x == 0) {
      hopper::arrive_expecting(barrier, kBytes);
#pragma unroll
      for (int panel = 0; panel < kWidth / kPanelWidth; ++panel)
        hopper::load_box(base + panel * kPanelBytes, source.map, panel * kPanelWidth, first_row,
                         barrier);
    }
  }

  template <int kThreads>
  __device__ __forceinline__ void copy_by_threads(const core::NarrowMatrix& matrix, int width,
                                                  int first_row) const {
    constexpr int kRowsAtOnce = kThreads / kLinePacks;
    static_assert(kRows % kRowsAtOnce == 0);
    const int row = threadIdx.x / kLinePacks, pack = threadIdx.x % kLinePacks;
    const int column = pack * kPackBytes / 2, rows_left = matrix.rows - first_row - row;
    const uint32_t to = place(row, pack);
    const auto* from =
        static_cast<const uint16_t*>(matrix.data) + (first_row + row) * matrix.pitch + column;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce, from += kRowsAtOnce * matrix.pitch) {
#pragma unroll
      for (int across = 0; across < kWidth; across += kPanelWidth) {
        start_copy<kPackBytes>(to + across / kPanelWidth * kPanelBytes + down * kLineBytes,
                               from + across, down < rows_left && column + across < width);
      }
    }
  }
};

}  // namespace flashloss::cuda::narrow
