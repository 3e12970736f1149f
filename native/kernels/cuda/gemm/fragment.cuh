// A warp's 16 tokens by 192 classes of finished products, on which every epilogue works.
#pragma once

#include "cuda/gemm/workspace.cuh"
#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda::hopper {

// As the tensor cores leave them, a thread holds two tokens, eight apart. Of each it has two
// neighbouring classes in every eight, and the three lanes beside it have the others.
class Fragment {
 public:
  static constexpr int kValues = kTileClasses / 2;
  using Call = LogitsGemmCall;
  using Workspace = hopper::Workspace;
  using Constants = OrientedScaling;

  static __device__ __forceinline__ Constants constants(const Workspace& workspace) {
    return *workspace.scaling;
  }

  __device__ __forceinline__ Fragment(const LogitsGemmCall& call, const Workspace& workspace,
                                      float (&logits)[kValues], int first_token, int tile)
      : call_(call),
        workspace_(workspace),
        x_(logits),
        first_token_(first_token),
        tile_(tile),
        first_class_(tile * kTileClasses + lane() % 4 * 2) {}

 protected:
  static constexpr int kBoxes = kTileClasses / kBoxClasses, kBoxValues = kValues / kBoxes;

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpThreads; }
  static __device__ constexpr int row_of(int i) { return i / 2 % 2; }
  // Counted from this thread's first class.
  static __device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  __device__ __forceinline__ int token(int row) const {
    return first_token_ + lane() / 4 + 8 * row;
  }

  // The facts of these 16 tokens are in the lanes from `first_lane` on.
  template <class T>
  static __device__ __forceinline__ T fact_of(int row, T fact, int first_lane) {
    return __shfl_sync(0xffffffff, fact, first_lane + lane() / 4 + 8 * row);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) visit(row_of(i), column_of(i), x_[i]);
  }

  // The entry of a padded array for the class of value i. Four values share one load.
  __device__ __forceinline__ float of_class(const float* by_class, int i) const {
    const float2 two =
        __ldg(reinterpret_cast<const float2*>(by_class + first_class_ + column_of(i / 4 * 4)));
    return i % 2 ? two.y : two.x;
  }

  __device__ __forceinline__ void add_bias() const {
    if (!call_.bias) return;
#pragma unroll
    for (int i = 0; i < kValues; ++i) x_[i] += of_class(call_.bias, i);
  }

  __device__ __forceinline__ void orient(const OrientedScaling& scaling) const {
    if (scaling.direction != 1) for_each([&](int, int, float& x) { x *= scaling.direction; });
  }

  // Stores pair_at(i) for each even i of a box: value i and its neighbour.
  template <class PairAt>
  __device__ __forceinline__ void store(int box, const CUtensorMap& matrix, uint32_t buffer,
                                        PairAt pair_at) const {
    uint32_t pairs[kBoxValues / 2];
#pragma unroll
    for (int pair = 0; pair < kBoxValues / 2; ++pair) {
      const __nv_bfloat162 both = pair_at(box * kBoxValues + 2 * pair);
      memcpy(&pairs[pair], &both, 4);
    }
    if (lane() == 0) await_stores();
    __syncwarp();
    // The copy expects each row's 16-byte packs swizzled by the row's number.
    const int row = lane() % kBoxTokens;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int pack = (2 * step + lane() / kBoxTokens) ^ (row % 8);
      store_matrices(buffer + row * kBoxClasses * 2 + pack * kPackBytes, pairs + 4 * step);
    }
    publish_to_copies();
    __syncwarp();
    if (lane() == 0)
      store_box(buffer, matrix, tile_ * kTileClasses + box * kBoxClasses, first_token_);
  }

  const LogitsGemmCall& call_;
  const Workspace& workspace_;
  float (&x_)[kValues];
  const int first_token_, tile_, first_class_;
};

}  // namespace flashloss::cuda::hopper
