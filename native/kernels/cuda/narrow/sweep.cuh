// The loop that both directions share. A block keeps some rows of one matrix, and the other's rows
// pass by in tiles. For each tile it makes the logits, has its Job turn them into shares, and adds
// the tile's rows times those shares to its sums.
//
// A Job has:
//   Arguments   with the `span` of columns that each blockIdx.y takes
//   kSums       whether there is a second product
//   start_loading_notes()   copies what it needs to know of a tile's columns
//   share()     turns a tile's logits into shares in place
//   rescale()   brings the sums so far to the scale of those shares
//   finish()    stores the sums
#pragma once

#include <algorithm>
#include <atomic>

#include "cuda/base/launch.h"
#include "cuda/gemm/tensor_map.h"
#include "cuda/narrow/products.cuh"
#include "cuda/narrow/tiling.h"

namespace flashloss::cuda::narrow {

using core::NarrowCall;

constexpr unsigned kWholeWarp = 0xffffffff;

// The greatest share is about this power of two. In float16 it lies at the top of the range.
template <class T>
constexpr int kShareExponent = std::is_same_v<T, core::Half> ? 14 : 0;

// The places in shared memory. A stage holds a tile and its notes. Each has a barrier, and the one
// after the last is for the rows.
template <int kWidth, int kColumns, int kStages>
struct Shared {
  Tile<rows_for(kWidth), kWidth> rows;

  __device__ Tile<kColumns, kWidth> tile(int stage) const {
    return {rows.base + rows.kBytes + stage * Tile<kColumns, kWidth>::kBytes};
  }
  __device__ uint32_t notes(int stage) const {
    return tile(kStages).base + stage * kColumns * kNoteBytes;
  }
  __device__ uint32_t filled(int stage) const { return notes(kStages) + stage * kBarrierBytes; }
};

template <class T, int kWidth, class Job>
__global__ void __launch_bounds__(2 * rows_for(kWidth), tiling_for(kWidth, kOnHopper).blocks)
    sweep(const __grid_constant__ Source rows, const __grid_constant__ Source columns,
          const __grid_constant__ typename Job::Arguments arguments) {
  constexpr Tiling kTiling = tiling_for(kWidth, kOnHopper);
  constexpr int kRows = rows_for(kWidth), kColumns = kTiling.columns, kStages = kTiling.stages;
  // A warpgroup adds the previous tile to its sums while it takes this one's exponentials.
  constexpr bool kLags = kOnHopper && Job::kSums;
  // Two warpgroups meet at different places in the loop, which keeps them half a tile apart. One
  // then has the tensor cores while the other takes its exponentials.
  constexpr bool kStaggers = kOnHopper && kRows > kGroupRows;
  constexpr int kAhead = kStages - 1 - kLags - kStaggers;
  static_assert(kAhead > 0);

  extern __shared__ __align__(kPackBytes) char memory[];
  const uint32_t start = uint32_t(__cvta_generic_to_shared(memory));
  const Shared<kWidth, kColumns, kStages> shared{(start + kSwizzleBytes - 1) &
                                                 ~uint32_t(kSwizzleBytes - 1)};
  if constexpr (kOnHopper) {
    if (threadIdx.x == 0) {
      for (int stage = 0; stage <= kStages; ++stage) hopper::init_barrier(shared.filled(stage), 1);
      hopper::publish_barriers();
    }
    __syncthreads();
  }

  const int begin = blockIdx.y * arguments.span;
  const int end = begin + min(arguments.span, columns.matrix.rows - begin);
  const auto after = [](int stage) { return stage + 1 == kStages ? 0 : stage + 1; };
  int loaded = begin, free_stage = 0;
  const auto load_next = [&] {
    if (loaded < end) {
      shared.tile(free_stage)
          .template start_loading<2 * kRows>(columns, loaded, shared.filled(free_stage));
      Job::template start_loading_notes<kColumns>(arguments, shared.notes(free_stage), loaded);
    }
    commit_copies();
    loaded += kColumns, free_stage = after(free_stage);
  };
  // Waits for the threads' copies of the next tile, and reuses the stage that every warp has left.
  const auto turn = [&] {
    await_copies<kAhead - 1>();
    asm volatile("barrier.sync 0;" ::: "memory");
    __syncwarp();
    load_next();
  };

  shared.rows.template start_loading<2 * kRows>(rows, blockIdx.x * kRows, shared.filled(kStages));
#pragma unroll 1
  for (int i = 0; i < kAhead; ++i) load_next();
  Job job(arguments, begin);
  turn();
  if constexpr (kOnHopper) hopper::await_barrier(shared.filled(kStages), 0);

  // The shuffle tells the compiler that the whole warp has one value.
  const int group = kStaggers ? __shfl_sync(kWholeWarp, threadIdx.x / (2 * kGroupRows), 0) : 0;
  float sums[Job::kSums ? kWidth / 2 : 1] = {};
  uint32_t shares[kColumns / 4] = {}, parity = 0;
  int first = begin, stage = 0, previous = 0;
  // No product outlasts a round, and the loop runs at least once, which ptxas needs to overlap
  // them.
#pragma unroll 1
  do {
    if constexpr (kOnHopper) hopper::await_barrier(shared.filled(stage), parity);
    float logits[kColumns / 2] = {};
    start_logits<T>(logits, shared.rows, shared.tile(stage), group);
    if constexpr (kLags) start_sums<T>(sums, shares, shared.tile(previous));
    if (group == 1) turn();
    finish_products<kLags>(logits);
    job.share(logits, memory + (shared.notes(stage) - start), first, first + kColumns >= end);
    if constexpr (Job::kSums) {
      finish_products<0>(sums);
      job.rescale(sums);
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i)
        shares[i] = round_pair<T>(logits[2 * i], logits[2 * i + 1]);
      if constexpr (!kLags) start_sums<T>(sums, shares, shared.tile(stage));
    }
    if (group != 1) turn();
    previous = stage, stage = after(stage), parity ^= stage == 0, first += kColumns;
  } while (first < end);
  if constexpr (kLags) {
    start_sums<T>(sums, shares, shared.tile(previous));
    finish_products<0>(sums);
  }
  job.finish(sums);
}

// A sweep's kernel on the current device.
template <class T, int kWidth, class Job>
class Sweep {
 public:
  Sweep(const Launch& launch, core::NarrowMatrix rows, core::NarrowMatrix columns, int width)
      : launch_(launch), rows_{{}, rows, width}, columns_{{}, columns, width} {
    static std::atomic<int> known_blocks[hopper::kMostDevices];
    int device = 0, major = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    // Code for an older GPU may run on this one, and then needs less.
    static_assert(tiling_for(kWidth, true).shared_bytes(kWidth) >=
                  tiling_for(kWidth, false).shared_bytes(kWidth));
    shared_bytes_ = tiling_for(kWidth, major == 9).shared_bytes(kWidth);
    if (major == 9) {
      rows_.map = hopper::map_matrix(rows.data, rows.rows, width, rows.pitch, kRows);
      columns_.map = hopper::map_matrix(columns.data, columns.rows, width, columns.pitch,
                                        tiling_for(kWidth, true).columns);
    }
    int blocks = known_blocks[device];
    if (blocks == 0) {
      cudaFuncSetAttribute(sweep<T, kWidth, Job>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_bytes_);
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, sweep<T, kWidth, Job>, 2 * kRows,
                                                    shared_bytes_);
      launch.check();
      known_blocks[device] = blocks;
    }
    resident_ = std::max(blocks, 1) * launch.multiprocessors;
  }

  // How many columns a block should take, in whole `pieces`. Parts fill the last wave of blocks,
  // but each costs its start and a trip of its sums through memory.
  int span_for(int piece) const {
    constexpr int kPartCost = 512, kMostWaves = 8;
    int64_t best = piece, least = std::numeric_limits<int64_t>::max();
    for (int64_t parts = 1; parts == 1 || parts * blocks() <= kMostWaves * resident_; ++parts) {
      const int64_t span = core::divide_up(columns_.matrix.rows, parts * piece) * piece;
      const int64_t cost = core::divide_up(parts * blocks(), resident_) * (span + kPartCost);
      if (cost < least) best = span, least = cost;
      if (span == piece) break;
    }
    return int(best);
  }

  void operator()(const typename Job::Arguments& arguments) const {
    const dim3 grid(blocks(), core::divide_up(columns_.matrix.rows, arguments.span));
    sweep<T, kWidth, Job>
        <<<grid, 2 * kRows, shared_bytes_, launch_.stream>>>(rows_, columns_, arguments);
    launch_.check();
  }

 private:
  static constexpr int kRows = rows_for(kWidth);

  int64_t blocks() const { return core::divide_up(rows_.matrix.rows, kRows); }

  const Launch& launch_;
  Source rows_, columns_;
  int shared_bytes_, resident_;
};

// Calls visit.operator()<T, kWidth>() for the call's dtype and the least width that holds its rows.
template <class Visit>
void visit_kind(const NarrowCall& call, Visit visit) {
  const auto by_width = [&]<class T>(core::Type<T>) {
    if (call.hidden <= 64) return visit.template operator()<T, 64>();
    if (call.hidden <= 128) return visit.template operator()<T, 128>();
    visit.template operator()<T, core::kWidestNarrowHead>();
  };
  if (call.dtype == core::Dtype::kHalf) return by_width(core::Type<core::Half>{});
  by_width(core::Type<core::BFloat16>{});
}

}  // namespace flashloss::cuda::narrow
