// A sweep's two matrix products: by warpgroups on compute capability 9.0, and by warps elsewhere.
// Either way a warp has 16 rows of a result, and a thread's value i lies in row row_of(half_of(i))
// and column column_of(i). Rounded in pairs, one product's values are the next one's left operand
// as they lie.
#pragma once

#include "cuda/narrow/tile.cuh"

namespace flashloss::cuda::narrow {

constexpr int kWarpRows = 16, kGroupRows = 64, kStep = 16;  // a step is one instruction's depth
constexpr int kRowLanes = 4;                                // which share a row

// Which of its two rows a thread's value is in.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }

// In the whole matrix, of which each blockIdx.x keeps some rows.
__device__ __forceinline__ int row_of(int half) {
  const int warp = blockIdx.x * (blockDim.x / kWarpThreads) + threadIdx.x / kWarpThreads;
  return warp * kWarpRows + threadIdx.x % kWarpThreads / kRowLanes + 8 * half;
}

__device__ __forceinline__ int column_of(int i) {
  return i / 4 * 8 + i % 2 + int(threadIdx.x % kRowLanes) * 2;
}

template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, core::Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

#define FLASHLOSS_BY_TYPE(T, instruction, ...)   \
  if constexpr (std::is_same_v<T, core::Half>) { \
    instruction("f16.f16", __VA_ARGS__);         \
  } else {                                       \
    instruction("bf16.bf16", __VA_ARGS__);       \
  }
#define FLASHLOSS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

#define FLASHLOSS_16(i) FLASHLOSS_4(i), FLASHLOSS_4(i + 4), FLASHLOSS_4(i + 8), FLASHLOSS_4(i + 12)
#define FLASHLOSS_SUMS_64 FLASHLOSS_16(0), FLASHLOSS_16(16)
#define FLASHLOSS_SUMS_128 FLASHLOSS_SUMS_64, FLASHLOSS_16(32), FLASHLOSS_16(48)
#define FLASHLOSS_NAMES_64                                                                     \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24," \
  "%25,%26,%27,%28,%29,%30,%31"
#define FLASHLOSS_NAMES_128                                                                       \
  FLASHLOSS_NAMES_64                                                                              \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54," \
  "%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FLASHLOSS_PRODUCT(types, columns, adds, operands, ...)                    \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds                             \
               ", 0; wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types \
               " {" FLASHLOSS_NAMES_##columns "}, " operands "; }"                \
               : FLASHLOSS_SUMS_##columns                                         \
               : __VA_ARGS__)

// sums (64 x kColumns) = left (64 x 16) @ right.T, plus the sums so far if it `adds`
template <class T, int kColumns>
__device__ __forceinline__ void multiply(float* sums, uint64_t left, uint64_t right, int adds) {
  if constexpr (kColumns == 64) {
    FLASHLOSS_BY_TYPE(T, FLASHLOSS_PRODUCT, 64, "%34", "%32, %33, p, 1, 1, 0, 0", "l"(left),
                      "l"(right), "r"(adds))
  } else {
    FLASHLOSS_BY_TYPE(T, FLASHLOSS_PRODUCT, 128, "%66", "%64, %65, p, 1, 1, 0, 0", "l"(left),
                      "l"(right), "r"(adds))
  }
}

// sums (64 x kColumns) += left (64 x 16) @ right
template <class T, int kColumns>
__device__ __forceinline__ void multiply(float* sums, const uint32_t* left, uint64_t right) {
  if constexpr (kColumns == 64) {
    FLASHLOSS_BY_TYPE(T, FLASHLOSS_PRODUCT, 64, "1", "{%32,%33,%34,%35}, %36, p, 1, 1, 1",
                      "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
  } else {
    FLASHLOSS_BY_TYPE(T, FLASHLOSS_PRODUCT, 128, "1", "{%64,%65,%66,%67}, %68, p, 1, 1, 1",
                      "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))
  }
}

#undef FLASHLOSS_PRODUCT
#undef FLASHLOSS_NAMES_128
#undef FLASHLOSS_NAMES_64
#undef FLASHLOSS_SUMS_128
#undef FLASHLOSS_SUMS_64
#undef FLASHLOSS_16

// Describes a tile from one of its rows on. Only a transposed operand spans panels.
template <class Tile>
__device__ __forceinline__ uint64_t describe(Tile tile, int row = 0) {
  return hopper::describe_operand(tile.base + row * kLineBytes) +
         (uint64_t(Tile::kPanelBytes / kPackBytes - 1) << 16);
}

// How far a description moves to reach a pack of the first row.
template <class Tile>
__device__ constexpr int offset_in(Tile, int pack) {
  return pack / kLinePacks * (Tile::kPanelBytes / kPackBytes) + pack % kLinePacks;
}

// logits = rows @ tile.T. The rows stay in shared memory: given registers that no round of the loop
// changes, ptxas 13.0 reuses them after the first product.
template <class T, class Rows, int kColumns, int kWidth>
__device__ __forceinline__ void start_logits(float (&logits)[kColumns / 2], Rows rows,
                                             Tile<kColumns, kWidth> tile, int group) {
  const uint64_t left = describe(rows, group * kGroupRows), right = describe(tile);
  hopper::begin_products();
#pragma unroll
  for (int step = 0; step < kWidth / kStep; ++step) {
    multiply<T, kColumns>(logits, left + offset_in(rows, 2 * step),
                          right + offset_in(tile, 2 * step), step);
  }
  hopper::commit_products();
}

// sums += shares @ tile
template <class T, int kColumns, int kWidth>
__device__ __forceinline__ void start_sums(float (&sums)[kWidth / 2],
                                           const uint32_t (&shares)[kColumns / 4],
                                           Tile<kColumns, kWidth> tile) {
  constexpr int kAtOnce = kWidth % 128 ? 64 : 128;
  const uint64_t right = describe(tile);
  hopper::begin_products();
#pragma unroll
  for (int step = 0; step < kColumns / kStep; ++step) {
#pragma unroll
    for (int across = 0; across < kWidth; across += kAtOnce) {
      multiply<T, kAtOnce>(sums + across / 2, shares + 4 * step,
                           right + step * kStep * kLinePacks + offset_in(tile, across / 8));
    }
  }
  hopper::commit_products();
}

template <int kStillRunning, int kValues>
__device__ __forceinline__ void finish_products(float (&results)[kValues]) {
  hopper::await_products<kStillRunning>();
  hopper::pin(results);
}

#else

// A warp loads four 8 x 8 matrices. Each lane names one row's place.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(uint32_t* pairs, uint32_t row) {
#define FLASHLOSS_LOAD(how)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])       \
               : "r"(row)                                                             \
               : "memory")
  if constexpr (kTransposed) {
    FLASHLOSS_LOAD(".trans");
  } else {
    FLASHLOSS_LOAD("");
  }
#undef FLASHLOSS_LOAD
}

// sums (16 x 16) += left (16 x 16) @ right
template <class T>
__device__ __forceinline__ void multiply(float* sums, const uint32_t* left, const uint32_t* right) {
#define FLASHLOSS_PRODUCT(types, i)                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                 \
      : FLASHLOSS_4(4 * i)                                                         \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[2 * i]), \
        "r"(right[2 * i + 1]))
  FLASHLOSS_BY_TYPE(T, FLASHLOSS_PRODUCT, 0)
  FLASHLOSS_BY_TYPE(T, FLASHLOSS_PRODUCT, 1)
#undef FLASHLOSS_PRODUCT
}

template <class T, class Rows, int kColumns, int kWidth>
__device__ __forceinline__ void start_logits(float (&logits)[kColumns / 2], Rows rows,
                                             Tile<kColumns, kWidth> tile, int) {
  const int lane = threadIdx.x % kWarpThreads, first_row = threadIdx.x / kWarpThreads * kWarpRows;
#pragma unroll
  for (int step = 0; step < kWidth / kStep; ++step) {
    uint32_t left[4], right[4];
    load_matrices(left, rows.place(first_row + lane % kWarpRows, 2 * step + lane / kWarpRows));
#pragma unroll
    for (int column = 0; column < kColumns; column += kStep) {
      load_matrices(right, tile.place(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) +
                               column * kLineBytes);
      multiply<T>(logits + column / 2, left, right);
    }
  }
}

template <class T, int kColumns, int kWidth>
__device__ __forceinline__ void start_sums(float (&sums)[kWidth / 2],
                                           const uint32_t (&shares)[kColumns / 4],
                                           Tile<kColumns, kWidth> tile) {
  const int lane = threadIdx.x % kWarpThreads;
#pragma unroll
  for (int step = 0; step < kColumns / kStep; ++step) {
#pragma unroll
    for (int across = 0; across < kWidth; across += kStep) {
      uint32_t right[4];
      load_matrices<true>(
          right, tile.place(lane % kStep, across / 8 + lane / kStep) + step * kStep * kLineBytes);
      multiply<T>(sums + across / 2, shares + 4 * step, right);
    }
  }
}

// A warp's products are finished once they have started.
template <int kStillRunning>
__device__ __forceinline__ void finish_products(float*) {}

#endif

#undef FLASHLOSS_4
#undef FLASHLOSS_BY_TYPE

}  // namespace flashloss::cuda::narrow
