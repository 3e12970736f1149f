// input @ weight.T in bfloat16, for compute capability 9.0. A block has one warpgroup that loads
// and two that multiply. Those two take turns: while one has the tensor cores for a tile, the other
// runs the epilogue of its last one. Clusters claim their tiles as they go, so the GEMM loses only
// its share when another kernel, such as a collective, holds a multiprocessor.
//
// It is written against the instructions themselves, since an epilogue may need each row's maximum
// first, and so it compiles in seconds with no library to fetch. The build fails if ptxas reports
// that it would serialise the products.
//
// An Epilogue has:
//   Call        with the operands (input, weight), their pitches, and tokens, classes and hidden
//   Workspace   with the counter `claimed_tiles`, which starts as 0
//   Constants   which a thread loads once, from the workspace
//   TokenFacts  which a lane loads for one token before the products, to hide the wait
//   a constructor and run(), for a warp's kBoxTokens by kTileClasses of finished products
#pragma once

#include <algorithm>
#include <atomic>

#include "core/base/portability.h"
#include "cuda/base/launch.h"
#include "cuda/gemm/instructions.cuh"
#include "cuda/gemm/tensor_map.h"

namespace flashloss::cuda::hopper {

constexpr int kTileTokens = 128, kTileClasses = 192;
constexpr int kClusterBlocks = 2;  // along the tokens, so that they share the weight's tile
constexpr int kClusterTokens = kTileTokens * kClusterBlocks;
constexpr int kStages = 5;                // steps of the operands in shared memory
constexpr int64_t kBandBytes = 16 << 20;  // of the input, which stay in L2

// An epilogue may store 16-bit results in boxes of this size, through its warp's buffer.
constexpr int kBoxTokens = 16, kBoxClasses = 64, kBoxBytes = kBoxTokens * kBoxClasses * 2;

constexpr int kGroupThreads = 128, kGroupWarps = 4, kThreads = 3 * kGroupThreads;
constexpr int kLoadingRegisters = 24, kMultiplyingRegisters = 240;
constexpr int kStepHidden = 64, kRowBytes = kStepHidden * 2;
constexpr int kInputBytes = kTileTokens * kRowBytes, kWeightBytes = kTileClasses * kRowBytes;
constexpr int kSwizzleAlignment = 1024;

// The loader is at most kStages tiles ahead of every reader in the cluster, and announces at
// most two more. So a slot has been read before it is used again, with no barrier to say so.
constexpr int kTileSlots = 8;
static_assert(kTileSlots >= kStages + 2 && kTileSlots % 2 == 0);

// The places in shared memory. A stage holds one step's operands.
struct Shared {
  static constexpr int kBuffers = kStages * (kInputBytes + kWeightBytes);
  static constexpr int kBarriers = kBuffers + 2 * kGroupWarps * kBoxBytes;
  static constexpr int kSlots = kBarriers + 8 * (2 * kStages + 2 + kTileSlots);
  static constexpr int kBytes = kSlots + 4 * kTileSlots + kSwizzleAlignment;

  uint32_t base;

  __device__ uint32_t input(int stage) const { return base + stage * (kInputBytes + kWeightBytes); }
  __device__ uint32_t weight(int stage) const { return input(stage) + kInputBytes; }
  __device__ uint32_t buffer(int warp) const { return base + kBuffers + warp * kBoxBytes; }
  __device__ uint32_t filled(int stage) const { return base + kBarriers + 8 * stage; }
  __device__ uint32_t emptied(int stage) const { return filled(kStages + stage); }
  __device__ uint32_t turn(int group) const { return filled(2 * kStages + group); }
  __device__ uint32_t announced(int slot) const { return turn(2 + slot); }
  __device__ uint32_t tile(int slot) const { return base + kSlots + 4 * slot; }
};

// Tells every block which tile is the cluster's `nth`.
__device__ __forceinline__ void announce_tile(Shared shared, unsigned nth, int tile) {
  for (int rank = 0; rank < kClusterBlocks; ++rank) {
    send_word(shared.tile(nth % kTileSlots), tile, shared.announced(nth % kTileSlots), rank);
  }
}

__device__ __forceinline__ int await_tile(Shared shared, unsigned nth) {
  return receive_word(shared.tile(nth % kTileSlots), shared.announced(nth % kTileSlots),
                      nth / kTileSlots % 2);
}

// A place in the ring of stages.
struct Ring {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int steps) {
    stage += steps;
    parity ^= stage / kStages & 1;
    stage %= kStages;
  }

  __device__ void next() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// Clusters sweep all the classes for one band of tokens, which stays in L2, and then for the next.
struct Schedule {
  int token_tiles, class_tiles, band_tiles;  // the tokens' are a cluster's

  __device__ int tiles() const { return token_tiles * class_tiles; }

  // This block's first token, and its tile of classes.
  __device__ int2 place(int tile) const {
    const int first = tile / (band_tiles * class_tiles) * band_tiles;
    const int within = tile - first * class_tiles, height = min(band_tiles, token_tiles - first);
    const int rank = blockIdx.x % kClusterBlocks;
    return {(first + within % height) * kClusterTokens + rank * kTileTokens, within / height};
  }
};

template <class Epilogue>
struct Parameters {
  CUtensorMap input, weight, boxes;
  typename Epilogue::Call call;
  typename Epilogue::Workspace workspace;
  Schedule schedule;
  int steps;
};

// By one thread. Each block of the cluster fetches a part of the weight's tile for all of them.
// The first block claims the tiles. No result depends on which cluster takes one.
template <class Epilogue>
__device__ __forceinline__ void load_tiles(const Parameters<Epilogue>& parameters, Shared shared) {
  constexpr int kOwnClasses = kTileClasses / kClusterBlocks;
  const int own_class = blockIdx.x % kClusterBlocks * kOwnClasses;
  const bool claims = own_class == 0;
  if (claims) announce_tile(shared, 0, blockIdx.x / kClusterBlocks);
  Ring ring;
  for (unsigned nth = 0;; ++nth) {
    const int tile = await_tile(shared, nth);
    if (tile >= parameters.schedule.tiles()) {
      if (claims) announce_tile(shared, nth + 1, tile);  // which ends the other group too
      return;
    }
    // The answer arrives while this tile loads.
    const unsigned claimed = claims ? atomicInc(parameters.workspace.claimed_tiles, ~0u) : 0;
    const int2 place = parameters.schedule.place(tile);
#pragma unroll 1
    for (int step = 0; step < parameters.steps; ++step, ring.next()) {
      await_barrier(shared.emptied(ring.stage), ring.parity ^ 1);
      const uint32_t filled = shared.filled(ring.stage);
      arrive_expecting(filled, kInputBytes + kWeightBytes);
      load_box(shared.input(ring.stage), parameters.input, step * kStepHidden, place.x, filled);
      broadcast_box(shared.weight(ring.stage) + own_class * kRowBytes, parameters.weight,
                    step * kStepHidden, place.y * kTileClasses + own_class, filled,
                    (1 << kClusterBlocks) - 1);
    }
    if (claims) announce_tile(shared, nth + 1, gridDim.x / kClusterBlocks + claimed);
  }
}

template <class Epilogue>
__device__ __forceinline__ void multiply_tiles(const Parameters<Epilogue>& parameters,
                                               Shared shared, int warp) {
  const int group = warp / kGroupWarps, lane = threadIdx.x % kWarpThreads;
  // A stage is loaded again once every warp that reads it, in any block, has let it go.
  const auto release = [&](int stage) {
    if (lane < kClusterBlocks) arrive_in_block(shared.emptied(stage), lane);
  };
  Ring ring;
  ring.advance(group * parameters.steps);
  const typename Epilogue::Constants constants = Epilogue::constants(parameters.workspace);
  for (unsigned nth = group;; nth += 2) {
    const int tile = __shfl_sync(0xffffffff, await_tile(shared, nth), 0);
    if (tile >= parameters.schedule.tiles()) break;
    const int2 place = parameters.schedule.place(tile);
    const int first_token = place.x + warp % kGroupWarps * kBoxTokens;
    const int own_token = first_token + lane / kBoxTokens * (kTileTokens / 2) + lane % kBoxTokens;
    const auto facts = Epilogue::facts(parameters.call, parameters.workspace, own_token);
    // 64 tokens each. The first product ignores the zeros, but without them ptxas 12 runs the
    // products one at a time.
    float upper[kTileClasses / 2] = {}, lower[kTileClasses / 2] = {};
    await_barrier(shared.turn(group), (nth - 1) / 2 % 2);
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < parameters.steps; ++step, ring.next()) {
      await_barrier(shared.filled(ring.stage), ring.parity);
      const uint64_t input = describe_operand(shared.input(ring.stage));
      const uint64_t weight = describe_operand(shared.weight(ring.stage));
      begin_products();
#pragma unroll
      for (int pack = 0; pack < kRowBytes / kPackBytes; pack += 2) {
        multiply(upper, input + pack, weight + pack, step | pack);
        multiply(lower, input + pack + kInputBytes / 2 / kPackBytes, weight + pack, step | pack);
      }
      commit_products();
      await_products<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    if (lane == 0) arrive(shared.turn(1 - group));
    await_products<0>();
    pin(upper);
    pin(lower);
    release(previous);
    ring.advance(parameters.steps);  // past the other group's tile

    // One copy of the code serves both halves, which saves registers.
#pragma unroll 1
    for (int half = 0;; ++half) {
      Epilogue(parameters.call, parameters.workspace, upper, first_token + half * kTileTokens / 2,
               place.y)
          .run(constants, facts, half * kBoxTokens, parameters.boxes, shared.buffer(warp));
      if (half == 1) break;
      memcpy(upper, lower, sizeof(upper));
    }
  }
  if (lane == 0) await_stores();
}

template <class Epilogue>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    gemm(const __grid_constant__ Parameters<Epilogue> parameters) {
  extern __shared__ char memory[];
  const Shared shared{(uint32_t(__cvta_generic_to_shared(memory)) + kSwizzleAlignment - 1) &
                      ~uint32_t(kSwizzleAlignment - 1)};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      init_barrier(shared.filled(stage), 1);
      init_barrier(shared.emptied(stage), kClusterBlocks * kGroupWarps);
    }
    for (int group = 0; group < 2; ++group) init_barrier(shared.turn(group), kGroupWarps);
    for (int slot = 0; slot < kTileSlots; ++slot) init_barrier(shared.announced(slot), 1);
    publish_barriers();
  }
  __syncwarp();
  sync_cluster();
  // The shuffle tells the compiler that the whole warp has one value.
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / kWarpThreads, 0);
  if (warp < kGroupWarps) {
    give_up_registers<kLoadingRegisters>();
    if (threadIdx.x == 0) load_tiles(parameters, shared);
  } else {
    take_registers<kMultiplyingRegisters>();
    multiply_tiles(parameters, shared, warp - kGroupWarps);
  }
  // No block may exit while another can still write to its shared memory.
  __syncwarp();
  sync_cluster();
}

// How many clusters of a kernel run at once on the current device. Asking takes microseconds,
// during which the GPU would be idle.
template <class Epilogue>
int resident_clusters() {
  static std::atomic<int> known[kMostDevices];
  int device = 0, clusters = 0;
  cudaGetDevice(&device);
  if (known[device]) return known[device];
  cudaFuncSetAttribute(gemm<Epilogue>, cudaFuncAttributeMaxDynamicSharedMemorySize, Shared::kBytes);
  const cudaLaunchConfig_t config{dim3(kClusterBlocks), dim3(kThreads), Shared::kBytes};
  cudaOccupancyMaxActiveClusters(&clusters, gemm<Epilogue>, &config);
  return known[device] = clusters;
}

// `boxes` is the matrix in which the epilogue stores its boxes, if it does.
template <class Epilogue>
void launch_gemm(cudaStream_t stream, const typename Epilogue::Call& call,
                 const typename Epilogue::Workspace& workspace, void* boxes, int64_t boxes_pitch) {
  const int token_tiles = int(core::divide_up(call.tokens, kClusterTokens));
  const int class_tiles = int(core::divide_up(call.classes, kTileClasses));
  const int64_t bands =
      core::divide_up(2 * int64_t(token_tiles) * kClusterTokens * call.hidden, kBandBytes);
  Parameters<Epilogue> parameters{
      .input = map_matrix(call.input, call.tokens, call.hidden, call.input_pitch, kTileTokens),
      .weight = map_matrix(call.weight, call.classes, call.hidden, call.weight_pitch,
                           kTileClasses / kClusterBlocks),
      .call = call,
      .workspace = workspace,
      .schedule = {token_tiles, class_tiles, int(core::divide_up(token_tiles, bands))},
      .steps = int(core::divide_up(call.hidden, kStepHidden))};
  if (boxes)
    parameters.boxes = map_matrix(boxes, call.tokens, call.classes, boxes_pitch, kBoxTokens);
  const int clusters = std::min(resident_clusters<Epilogue>(), token_tiles * class_tiles);
  gemm<Epilogue><<<clusters * kClusterBlocks, kThreads, Shared::kBytes, stream>>>(parameters);
}

}  // namespace flashloss::cuda::hopper
