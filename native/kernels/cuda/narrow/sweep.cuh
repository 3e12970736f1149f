// The loop that both directions share. A block keeps some rows of one matrix, and the other's rows
// pass by in tiles. For each tile it makes the logits, has its Job turn them into shares, and adds
// the tile's rows times those shares to its sums.
//
// A Job has:
//   Arguments   with the `call`, and the `span` of columns that each blockIdx.y takes
//   kSums       whether there is a second product
//   rows(), columns()       the two matrices
//   start_loading_notes()   copies what it needs to know of a tile's columns
//   share()     turns a tile's logits into shares in place
//   rescale()   brings the sums so far to the scale of those shares
//   finish()    stores the sums
#pragma once

#include <algorithm>
#include <atomic>

#include "cuda/base/launch.h"
#include "cuda/narrow/products.cuh"
#include "cuda/narrow/tiling.h"

namespace flashloss::cuda::narrow {

using core::NarrowCall;

constexpr unsigned kWholeWarp = 0xffffffff;

// The greatest share is about this power of two. In float16 it lies at the top of the range.
template <class T>
constexpr int kShareExponent = std::is_same_v<T, core::Half> ? 14 : 0;

template <class T, int kWidth, class Job>
__global__ void __launch_bounds__(kThreads, tiling_for(kWidth, kByWarpgroups).blocks)
    sweep(const __grid_constant__ typename Job::Arguments arguments) {
  constexpr Tiling kTiling = tiling_for(kWidth, kByWarpgroups);
  constexpr int kColumns = kTiling.columns, kStages = kTiling.stages;
  // A warpgroup adds the previous tile to its sums while it takes this one's exponentials.
  constexpr bool kLags = kTiling.lags && Job::kSums;
  constexpr int kAhead = kStages - 1 - kLags - (kTiling.staggers > 0);
  static_assert(kAhead > 0);
  using Rows = Tile<kBlockRows, kWidth>;
  using Columns = Tile<kColumns, kWidth>;

  extern __shared__ __align__(kPackBytes) char memory[];
  const uint32_t start = uint32_t(__cvta_generic_to_shared(memory));
  const Rows rows{(start + kSwizzleBytes - 1) & ~uint32_t(kSwizzleBytes - 1)};
  const auto tile_at = [&](int stage) {
    return Columns{rows.base + Rows::kBytes + stage * Columns::kBytes};
  };
  const auto after = [](int stage) { return stage + 1 == kStages ? 0 : stage + 1; };
  const auto notes_at = [&](int stage) {
    return tile_at(kStages).base + stage * kColumns * kNoteBytes;
  };

  const NarrowCall& call = arguments.call;
  const int begin = blockIdx.y * arguments.span;
  const int end = begin + min(arguments.span, Job::columns(call).rows - begin);
  int loaded = begin, free_stage = 0;
  const auto load_next = [&] {
    if (loaded < end) {
      tile_at(free_stage).template start_loading<kThreads>(Job::columns(call), call.hidden, loaded);
      Job::template start_loading_notes<kColumns>(arguments, notes_at(free_stage), loaded);
    }
    commit_copies();
    loaded += kColumns;
    free_stage = after(free_stage);
  };
  // Waits for the next tile, and reuses the stage that every warp has left.
  const auto turn = [&] {
    await_copies<kAhead - 1>();
    publish_copies();
    asm volatile("barrier.sync 0;" ::: "memory");
    __syncwarp();
    load_next();
  };

  rows.template start_loading<kThreads>(Job::rows(call), call.hidden, blockIdx.x * kBlockRows);
#pragma unroll 1
  for (int i = 0; i < kAhead; ++i) load_next();
  Job job(arguments, begin);
  turn();

  // The shuffle tells the compiler that the whole warp has one value.
  const int group = __shfl_sync(kWholeWarp, threadIdx.x / (2 * kGroupRows), 0);
  // The groups meet at different places in the loop, which keeps them half a tile apart.
  const bool turns_early = kTiling.staggers == 2 || (kTiling.staggers && group % 2);
  float sums[Job::kSums ? kWidth / 2 : 1] = {};
  uint32_t shares[kColumns / 4] = {};
  // With a way around the loop, or a product that outlasts a round, ptxas would run the products
  // one at a time.
  int first = begin, stage = 0, previous = 0;
#pragma unroll 1
  do {
    float logits[kColumns / 2] = {};
    start_logits<T>(logits, rows, tile_at(stage), group);
    if constexpr (kLags) start_sums<T>(sums, shares, tile_at(previous));
    if (turns_early) turn();
    finish_products<kLags>(logits);
    job.share(logits, memory + (notes_at(stage) - start), first, first + kColumns >= end);
    if constexpr (Job::kSums) {
      if constexpr (kLags) finish_products<0>(sums);
      job.rescale(sums);
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i)
        shares[i] = round_pair<T>(logits[2 * i], logits[2 * i + 1]);
      if constexpr (!kLags) {
        start_sums<T>(sums, shares, tile_at(stage));
        finish_products<0>(sums);
      }
    }
    if (!turns_early) turn();
    previous = stage, stage = after(stage), first += kColumns;
  } while (first < end);
  if constexpr (kLags) {
    start_sums<T>(sums, shares, tile_at(previous));
    finish_products<0>(sums);
  }
  job.finish(sums);
}

// A sweep's kernel on the current device.
template <class T, int kWidth, class Job>
class Sweep {
 public:
  explicit Sweep(const Launch& launch) : launch_(launch) {
    constexpr int kMostDevices = 128;  // torch numbers them with a signed byte
    static std::atomic<int> known_blocks[kMostDevices];
    int device = 0, major = 0;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    // Code for an older GPU may run on this one, and then needs less.
    static_assert(tiling_for(kWidth, true).shared_bytes(kWidth) >=
                  tiling_for(kWidth, false).shared_bytes(kWidth));
    shared_bytes_ = tiling_for(kWidth, major == 9).shared_bytes(kWidth);
    int blocks = known_blocks[device];
    if (blocks == 0) {
      cudaFuncSetAttribute(sweep<T, kWidth, Job>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           shared_bytes_);
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, sweep<T, kWidth, Job>, kThreads,
                                                    shared_bytes_);
      launch.check();
      known_blocks[device] = blocks;
    }
    resident_ = std::max(blocks, 1) * launch.multiprocessors;
  }

  // How many columns a block should take, in whole `pieces`. Parts fill the last wave of blocks,
  // but each costs its start and a trip of its sums through memory.
  int span_for(int rows, int columns, int piece) const {
    constexpr int kPartCost = 512, kMostWaves = 8;
    const int64_t blocks = core::divide_up(rows, kBlockRows);
    int64_t best = piece, least = std::numeric_limits<int64_t>::max();
    for (int64_t parts = 1; parts == 1 || parts * blocks <= kMostWaves * resident_; ++parts) {
      const int64_t span = core::divide_up(columns, parts * piece) * piece;
      const int64_t cost = core::divide_up(parts * blocks, resident_) * (span + kPartCost);
      if (cost < least) best = span, least = cost;
      if (span == piece) break;
    }
    return int(best);
  }

  void operator()(const typename Job::Arguments& arguments) const {
    const dim3 grid(core::divide_up(Job::rows(arguments.call).rows, kBlockRows),
                    core::divide_up(Job::columns(arguments.call).rows, arguments.span));
    sweep<T, kWidth, Job><<<grid, kThreads, shared_bytes_, launch_.stream>>>(arguments);
    launch_.check();
  }

 private:
  const Launch& launch_;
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
