// A thread to each very short row. A block moves a tile of rows through shared memory, so that
// global accesses are wide and coalesced whichever way the classes run.
#include <cuda_pipeline_primitives.h>

#include "cuda/kernels/row_pass.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

enum class TileLayout {
  kRows,       // rows follow one another without gaps
  kPlanes,     // each class is a plane in which samples are adjacent
  kScattered,  // anything else, or unaligned: each thread moves its own row
};

template <class T>
TileLayout layout_of(const core::Rows& rows, const CrossEntropyCall& call) {
  constexpr int kSize = Pack<T>::kSize;
  const core::SampleGrid& grid = call.samples;
  if (misalignment(rows.data) != 0) return TileLayout::kScattered;
  if (rows.class_stride == 1 && grid.dims == 1 && rows.stride[0] == call.classes) {
    return TileLayout::kRows;
  }
  bool planes = rows.stride[0] == 1 && grid.size[0] % kSize == 0 && rows.class_stride % kSize == 0;
  for (int dim = 1; dim < grid.dims; ++dim) planes &= rows.stride[dim] % kSize == 0;
  return planes ? TileLayout::kPlanes : TileLayout::kScattered;
}

// kByRows says which way the tile lies in shared memory; the other way is by planes. A thread owns
// kRows of its rows.
template <class T, bool kByRows, int kRows>
struct Tile {
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kTileRows = kTileThreads * kRows;
  static constexpr int kClassStride = kByRows ? 1 : kTileRows;

  const CrossEntropyCall& call;
  T* shared;
  int64_t first_row;
  bool in_packs;

  __device__ __forceinline__ int classes() const { return int(call.classes); }
  __device__ __forceinline__ int64_t row(int r) const {
    return first_row + (threadIdx.x + r * kTileThreads);
  }
  __device__ __forceinline__ bool has_row(int r) const { return row(r) < call.samples.count; }
  __device__ __forceinline__ T& at(int r, int c) const {
    return shared[(threadIdx.x + r * kTileThreads) * (kByRows ? classes() : 1) + c * kClassStride];
  }

  __device__ __forceinline__ void load() const {
    for_each_piece(
        call.logits, [](T* near, T* far) { __pipeline_memcpy_async(near, far, kPackBytes); },
        [](T* near, T* far) { *near = *far; });
    __pipeline_commit();
  }

  __device__ __forceinline__ void store() const {
    for_each_piece(
        call.gradient, [](T* near, T* far) { Pack<T>::load(near).store(far); },
        [](T* near, T* far) { *far = *near; });
  }

 private:
  template <class MovePack, class MoveElement>
  __device__ __forceinline__ void for_each_piece(const core::Rows& rows, MovePack move_pack,
                                                 MoveElement move_element) const {
    if (!in_packs) {
#pragma unroll 1
      for (int r = 0; r < kRows && has_row(r); ++r) {
        T* far = rows.row<T>(call.samples, row(r));
#pragma unroll 8
        for (int c = 0; c < classes(); ++c) move_element(&at(r, c), far + c * rows.class_stride);
      }
    } else if constexpr (kByRows) {
      T* far = static_cast<T*>(rows.data) + first_row * classes();
#pragma unroll 1
      for (int i = threadIdx.x * kSize; i < kTileRows * classes(); i += kTileThreads * kSize) {
        move_pack(shared + i, far + i);
      }
    } else {
      constexpr int kPacksPerPlane = kTileRows / kSize, kPlanes = kTileThreads / kPacksPerPlane;
      const int sample = threadIdx.x % kPacksPerPlane * kSize;
      int c = threadIdx.x / kPacksPerPlane;
      T* far = rows.row<T>(call.samples, first_row + sample) + c * rows.class_stride;
#pragma unroll 1
      for (; c < classes(); c += kPlanes, far += kPlanes * rows.class_stride) {
        move_pack(shared + c * kTileRows + sample, far);
      }
    }
  }
};

// A thread's rows. They go through each loop together, and so share its overhead. A row that is
// ignored, or beyond the last, is computed from whatever lies there and then discarded.
template <class T, bool kPlain, bool kByRows, int kRows>
class ShortRows {
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  using Transformed = core::Transformed<Math, kPlain, 1>;

 public:
  __device__ __forceinline__ explicit ShortRows(const Tile<T, kByRows, kRows>& tile)
      : call_(tile.call), tile_(tile) {
    for (int r = 0; r < kRows; ++r) {
      if (tile.has_row(r)) targets_[r] = RowTarget(call_, tile.row(r));
    }
  }

  __device__ __forceinline__ void run(bool writes_gradient, Real upstream, core::Totals& totals) {
    summarize();
    core::RowGradient<Real> terms[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const RowTarget& target = targets_[r];
      if (target.column >= 0) summaries_[r].target_logit = Real(tile_.at(r, int(target.column)));
      const core::CrossEntropyRow<Math, kPlain> result(call_, tile_.row(r), target, summaries_[r]);
      if (tile_.has_row(r)) totals = totals + result.store_outputs();
      terms[r] = writes_gradient && target.label.kept ? result.gradient(upstream)
                                                      : core::RowGradient<Real>{};
    }
    if (!writes_gradient) return;
    for_each_class([&](int r, int c, Real(&x)[1]) {
      core::to_gradients<Math, kPlain>(call_, terms[r], q_of(r, c), x);
      tile_.at(r, c) = T(targets_[r].label.kept ? x[0] : 0);
    });
    for (int r = 0; r < kRows; ++r) {
      if (targets_[r].column >= 0) tile_.at(r, int(targets_[r].column)) = T(terms[r].at_target);
    }
  }

 private:
  __device__ __forceinline__ void summarize() {
    static_assert(kPlain || kRows == 1, "there is one search for the leader");
    core::LeaderSearch<Real, int> search(call_, 0);
    for_each_class([&](int r, int c, Real(&x)[1]) {
      summaries_[r].max = fmax(summaries_[r].max, Transformed(call_, x).u[0]);
      if (!kPlain && call_.tracks_stats) search.consider(x[0], c);
    });
    for_each_class([&](int r, int c, Real(&x)[1]) {
      core::add_classes<Math, kPlain>(call_, Transformed(call_, x).u, summaries_[r].max, q_of(r, c),
                                      summaries_[r].sums);
    });
    if (!kPlain && call_.tracks_stats) summaries_[0].leader = search.leader(call_.first_class);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_class(Visit visit) const {
    constexpr int kUnroll = kPlain ? 4 / kRows : 1;
#pragma unroll kUnroll
    for (int c = 0; c < tile_.classes(); ++c) {
      Real x[kRows][1];
      for (int r = 0; r < kRows; ++r) x[r][0] = Real(tile_.at(r, c));
      for (int r = 0; r < kRows; ++r) visit(r, c, x[r]);
    }
  }

  __device__ __forceinline__ auto q_of(int r, int c) const {
    return core::unless_plain<kPlain>([=, this](Real(&q)[1]) {
      q[0] = call_.smoothing_share.as<Real>();
      if (const core::Rows& rows = call_.probabilities; rows && tile_.has_row(r)) {
        const int64_t at = rows.offset(call_.samples, tile_.row(r)) + c * rows.class_stride;
        q[0] = core::smoothed<Math>(call_, rows.dtype == call_.logits.dtype
                                               ? Real(static_cast<const T*>(rows.data)[at])
                                               : static_cast<const Real*>(rows.data)[at]);
      }
      const Real* weights = static_cast<const Real*>(call_.class_weight);
      if (weights) q[0] *= weights[call_.first_class + c];
    });
  }

  const CrossEntropyCall& call_;
  const Tile<T, kByRows, kRows>& tile_;
  RowTarget targets_[kRows];
  RowSummary<Real> summaries_[kRows];
};

template <class T, bool kPlain, bool kByRows, int kRows>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 8 ? 4
                                                : kRows <= 2   ? 8
                                                               : 6)
    tiles(const __grid_constant__ CrossEntropyCall call, bool in_packs, bool double_buffered,
          Launch launch) {
  using Real = core::RealOf<T>;
  constexpr int kTileRows = kTileThreads * kRows;
  extern __shared__ __align__(kPackBytes) char shared[];
  if (grid_thread() == 0) call.record_upstream(launch.histories);
  const bool writes_gradient = call.writes_gradient();
  if (!writes_gradient && !call.has_outputs()) return;
  const Real upstream = writes_gradient ? call.shared_upstream() : 0;

  const int64_t step = int64_t(gridDim.x) * kTileRows;
  const auto tile_at = [&](int64_t first_row, int buffer) {
    return Tile<T, kByRows, kRows>{
        call, reinterpret_cast<T*>(shared) + buffer * kTileRows * int(call.classes), first_row,
        in_packs && first_row + kTileRows <= call.samples.count};
  };
  core::Totals totals;
  int buffer = 0;
  int64_t first_row = int64_t(blockIdx.x) * kTileRows;
  if (double_buffered) tile_at(first_row, 0).load();
#pragma unroll 1
  for (; first_row < call.samples.count; first_row += step) {
    const auto tile = tile_at(first_row, buffer);
    buffer ^= double_buffered;
    const auto fetched = tile_at(first_row + (double_buffered ? step : 0), buffer);
    fetched.load();
    if (double_buffered && fetched.in_packs && call.targets.dtype == core::Dtype::kInt64 &&
        call.targets && threadIdx.x < kTileRows / 16) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const int64_t*>(call.targets.data) +
                                                    fetched.first_row + threadIdx.x * 16));
    }
    ShortRows<T, kPlain, kByRows, kRows> rows(tile);
    double_buffered ? __pipeline_wait_prior(1) : __pipeline_wait_prior(0);
    __syncthreads();
    rows.run(writes_gradient, upstream, totals);
    __syncthreads();
    if (writes_gradient) {
      tile.store();
      __syncthreads();
    }
  }
  if (call.reduces_loss()) {
    grid_sum(totals, launch.scratch, [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

template <class T, bool kPlain, int kRows>
void launch_variant(const Launch& launch, const CrossEntropyCall& call) {
  TileLayout layout = layout_of<T>(call.logits, call);
  if (call.gradient && layout_of<T>(call.gradient, call) != layout) layout = TileLayout::kScattered;
  const auto kernel =
      layout == TileLayout::kRows ? tiles<T, kPlain, true, kRows> : tiles<T, kPlain, false, kRows>;
  const size_t tile_bytes = kTileThreads * kRows * call.classes * sizeof(T);
  const bool double_buffered = tile_bytes <= 20480 && tune("T_DB", 1);
  const size_t shared_bytes = tile_bytes * (1 + double_buffered);
  const int grid =
      bounded_grid(launch, kernel, core::divide_up(call.samples.count, kTileThreads * kRows),
                   tune("T_TW", 1), kTileThreads, shared_bytes);
  kernel<<<grid, kTileThreads, shared_bytes, launch.stream>>>(
      call, layout != TileLayout::kScattered, double_buffered, launch);
}

}  // namespace

void launch_tiles(const Launch& launch, const CrossEntropyCall& call) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    if constexpr (!std::is_same_v<T, double>) {
      if (call.is_plain()) {
        const bool several = call.classes * sizeof(T) <= kSeveralRowsMaxBytes &&
                             call.samples.count >= kSeveralRowsMinSamples;
        if (several && tune("T_R", 4) == 2) return launch_variant<T, true, 2>(launch, call);
        return several && tune("T_R", 4) == 4 ? launch_variant<T, true, kSeveralRows>(launch, call)
                                              : launch_variant<T, true, 1>(launch, call);
      }
    }
    launch_variant<T, false, 1>(launch, call);
  });
}

}  // namespace flashloss::cuda
