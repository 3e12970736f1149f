// A thread to each very short row. A block moves a tile of rows through shared memory, so that
// global accesses are wide and coalesced whichever way the classes run.
#include <cuda_pipeline_primitives.h>

#include "cuda/losses/cross_entropy_slice.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

// How a tensor's part of a tile lies in global memory.
enum class TileLayout : int8_t {
  kRows,       // rows follow one another without gaps
  kPlanes,     // each class is a plane in which samples are adjacent
  kScattered,  // anything else, or unaligned: each thread moves its own row
};

template <class T>
TileLayout layout_of(const CrossEntropyCall& call, const core::Rows& rows) {
  constexpr int kSize = Pack<T>::kSize;
  const core::SampleGrid& grid = call.samples;
  bool has_no_gaps = rows.class_stride == 1;
  bool planes = rows.stride[0] == 1 && grid.size[0] % kSize == 0 && rows.class_stride % kSize == 0;
  for (int64_t dim = 0, step = call.classes; dim < grid.dims; step *= grid.size[dim++]) {
    has_no_gaps &= rows.stride[dim] == step;
    planes &= dim == 0 || rows.stride[dim] % kSize == 0;
  }
  if (misalignment(rows.data)) return TileLayout::kScattered;
  return has_no_gaps ? TileLayout::kRows : planes ? TileLayout::kPlanes : TileLayout::kScattered;
}

// kByRows says which way the tile lies in shared memory; the other way is by planes.
template <class T, bool kByRows>
struct Tile {
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kClassStride = kByRows ? 1 : kTileRows;

  const CrossEntropyCall& call;
  T* shared;
  int64_t first_row;
  int rows;
  // Of the gradient. A tile by planes has its logits alike, and one by rows has them as kRows.
  TileLayout layout;
  // Of this thread's packs in every plane, for the logits and the gradient alike.
  int64_t plane_offset = kByRows || layout == TileLayout::kScattered
                             ? 0
                             : call.logits.offset(call.samples, first_row + plane_sample());

  static __device__ __forceinline__ int plane_sample() { return threadIdx.x * kSize % kTileRows; }
  __device__ __forceinline__ int classes() const { return int(call.classes); }
  __device__ __forceinline__ int64_t row() const { return first_row + threadIdx.x; }
  __device__ __forceinline__ bool has_row() const { return int(threadIdx.x) < rows; }
  __device__ __forceinline__ T* own() const {
    return shared + threadIdx.x * (kByRows ? classes() : 1);
  }

  __device__ __forceinline__ void load() const {
    for_each_piece(
        call.logits, !kByRows && layout == TileLayout::kScattered,
        [](T* near, T* far) { __pipeline_memcpy_async(near, far, kPackBytes); },
        [](T* near, T* far) { *near = *far; });
    __pipeline_commit();
  }

  __device__ __forceinline__ void store() const {
    if (kByRows && layout == TileLayout::kPlanes) return store_as_planes();
    for_each_piece(
        call.written, layout == TileLayout::kScattered,
        [](T* near, T* far) { Pack<T>::load(near).stream(far); },
        [](T* near, T* far) { *far = *near; });
  }

 private:
  // As for channels_last logits under the override, whose gradient is contiguous.
  __device__ __forceinline__ void store_as_planes() const {
    const int sample = plane_sample();
    if (sample >= rows) return;
    const int64_t stride = call.written.class_stride;
    int c = threadIdx.x * kSize / kTileRows;
    T* far = call.written.row<T>(call.samples, first_row + sample) + c * stride;
#pragma unroll 1
    for (; c < classes(); c += kSize, far += kSize * stride) {
      Span<T, true>{shared + sample * classes() + c, kSize, classes()}.load(0).stream(far);
    }
  }

  template <class MovePack, class MoveElement>
  __device__ __forceinline__ void for_each_piece(const core::Rows& tensor, bool by_own_row,
                                                 MovePack move_pack,
                                                 MoveElement move_element) const {
    if (by_own_row) {
      if (!has_row()) return;
      T* const far = tensor.row<T>(call.samples, row());
#pragma unroll 4
      for (int c = 0; c < classes(); ++c) {
        move_element(own() + c * kClassStride, far + c * tensor.class_stride);
      }
    } else if constexpr (kByRows) {
      T* const far = static_cast<T*>(tensor.data) + first_row * classes();
      const int count = rows * classes(), in_packs = count & -kSize;
#pragma unroll 1
      for (int i = threadIdx.x * kSize; i < in_packs; i += kTileRows * kSize) {
        move_pack(shared + i, far + i);
      }
      if (const int i = in_packs + threadIdx.x; i < count) move_element(shared + i, far + i);
    } else {
      const int sample = plane_sample();
      if (sample >= rows) return;
      int c = threadIdx.x * kSize / kTileRows;
      T* far = static_cast<T*>(tensor.data) + plane_offset + c * tensor.class_stride;
#pragma unroll 1
      for (; c < classes(); c += kSize, far += kSize * tensor.class_stride) {
        move_pack(shared + c * kTileRows + sample, far);
      }
    }
  }
};

// One thread's row, in shared memory. If kHeld is not 0, it is the number of classes rounded up to
// kHeldStep, and the row is read once into registers and walked without loops.
template <class T, bool kBasic, int kHeld, int kStride>
class ShortRow {
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  using Transformed = core::Transformed<Math, kBasic, 1>;

 public:
  __device__ __forceinline__ ShortRow(const CrossEntropyCall& call, int64_t row, T* values)
      : call_(call), row_(row), values_(values) {
#pragma unroll
    for (int c = 0; c < kHeld; ++c) {
      held_[c] = exists(c) ? Real(values[c * kStride]) : Real(-core::kInfinity);
    }
  }

  __device__ __forceinline__ RowSummary<Real> summarize(const RowTarget& target) const {
    RowSummary<Real> summary;
    core::LeaderSearch<Real, int> search(call_, 0);
    for_each_class([&](int c, Real(&x)[1]) {
      summary.max = fmax(summary.max, Transformed(call_, x).score[0]);
      if (!kBasic && call_.tracks_stats) search.consider(x[0], c);
    });
    for_each_class([&](int c, Real(&x)[1]) {
      core::add_classes<Math, kBasic>(call_, Transformed(call_, x).score, summary.max,
                                      soft_target_of(c), summary.sums);
    });
    if (!kBasic && call_.tracks_stats) summary.leader = search.leader(call_.first_class);
    if (target.column >= 0) summary.target_logit = Real(values_[int(target.column) * kStride]);
    return summary;
  }

  __device__ __forceinline__ void replace_by_gradient(const RowTarget& target,
                                                      const core::RowGradient<Real>& terms) const {
    for_each_class([&](int c, Real(&x)[1]) {
      core::to_gradients<Math, kBasic>(call_, terms, soft_target_of(c), x);
      if (exists(c)) values_[c * kStride] = T(x[0]);
    });
    if (target.column >= 0) values_[int(target.column) * kStride] = T(terms.at_target);
  }

  __device__ __forceinline__ void replace_by_zeros() const {
    for_each_class([&](int c, Real(&)[1]) {
      if (exists(c)) values_[c * kStride] = T(Real(0));
    });
  }

 private:
  __device__ __forceinline__ bool exists(int c) const {
    return kHeld == 0 || c <= kHeld - kHeldStep || c < int(call_.classes);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_class(Visit visit) const {
    constexpr int kUnroll = kHeld ? kHeld : kBasic ? 4 : 1;
#pragma unroll kUnroll
    for (int c = 0; c < (kHeld ? kHeld : int(call_.classes)); ++c) {
      Real x[1] = {kHeld ? held_[c] : Real(values_[c * kStride])};
      visit(c, x);
    }
  }

  __device__ __forceinline__ auto soft_target_of(int c) const {
    return core::unless_basic<kBasic>([=, this](Real(&soft)[1]) {
      soft[0] = call_.smoothing_share.as<Real>();
      if (const core::Rows& rows = call_.probabilities) {
        const int64_t at = rows.offset(call_.samples, row_) + c * rows.class_stride;
        soft[0] = core::smoothed<Math>(call_, rows.dtype == call_.logits.dtype
                                                  ? Real(static_cast<const T*>(rows.data)[at])
                                                  : static_cast<const Real*>(rows.data)[at]);
      }
      const Real* weights = static_cast<const Real*>(call_.class_weight);
      if (weights) soft[0] *= weights[call_.first_class + c];
    });
  }

  const CrossEntropyCall& call_;
  int64_t row_;
  T* values_;
  Real held_[kHeld + 1];
};

// A row's fixed costs weigh most where it is shortest, so those kernels leave out the rarer
// options.
FLASHLOSS_INLINE bool suits_held_rows(const CrossEntropyCall& call) {
  return !call.known_lse & !call.sample_weight & !call.summaries & !call.lse &
         (call.first_class == 0) & (call.z_loss.wide == 0) & bool(call.targets) &
         (call.targets.dtype == core::Dtype::kInt64);
}

template <class T, bool kBasic, int kHeld, bool kByRows>
__global__ void __launch_bounds__(kTileRows, resident_tile_blocks(sizeof(T), kHeld, kByRows))
    tiles(const __grid_constant__ CrossEntropyCall call, TileLayout layout, Launch launch) {
  using Real = core::RealOf<T>;
  extern __shared__ __align__(kPackBytes) char shared[];
  if constexpr (kHeld > 0) {
    if (!suits_held_rows(call)) return;  // never, but it tells the compiler so
  }
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, launch.histories);
  const bool writes_gradient = call.writes_rows();
  if (!writes_gradient && !call.has_outputs()) return;
  const Real upstream = writes_gradient ? call.shared_upstream() : 0;

  core::Totals totals;
  for (int64_t first_row = int64_t(blockIdx.x) * kTileRows; first_row < call.samples.count;
       first_row += int64_t(gridDim.x) * kTileRows) {
    const int rows = int(core::smaller<int64_t>(kTileRows, call.samples.count - first_row));
    const Tile<T, kByRows> tile{call, reinterpret_cast<T*>(shared), first_row, rows, layout};
    tile.load();
    const RowTarget target = tile.has_row() ? RowTarget(call, tile.row()) : RowTarget();
    __pipeline_wait_prior(0);
    __syncthreads();

    if (tile.has_row()) {
      const ShortRow<T, kBasic, kHeld, Tile<T, kByRows>::kClassStride> row(call, tile.row(),
                                                                           tile.own());
      const RowSummary<Real> summary =
          target.label.kept ? row.summarize(target) : RowSummary<Real>{};
      const core::CrossEntropyRow<core::MathFor<T>, kBasic> result(call, tile.row(), target,
                                                                   summary);
      totals = totals + result.store_outputs();
      if (writes_gradient && target.label.kept) {
        row.replace_by_gradient(target, result.gradient(upstream));
      } else if (writes_gradient) {
        row.replace_by_zeros();
      }
    }
    __syncthreads();
    // No barrier follows: a thread loads the next tile into just the places that it stores from,
    // unless that tile is a short last one, or the two layouts differ.
    if (writes_gradient) tile.store();
    if ((kByRows && layout != TileLayout::kRows) ||
        first_row + int64_t(gridDim.x + 1) * kTileRows > call.samples.count) {
      __syncthreads();
    }
  }
  if (call.reduces_loss()) {
    grid_sum(totals, launch.scratch, [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

template <class T, bool kByRows, int kHeld = kHeldStep>
auto kernel_for(const CrossEntropyCall& call, int held_classes) {
  if constexpr (std::is_same_v<T, double>) {
    return tiles<T, false, 0, kByRows>;
  } else if constexpr (kHeld > kMaxHeldClasses) {
    return call.is_basic() ? tiles<T, true, 0, kByRows> : tiles<T, false, 0, kByRows>;
  } else {
    const bool fits = call.is_basic() && suits_held_rows(call) && held_classes == kHeld;
    return fits ? tiles<T, true, kHeld, kByRows>
                : kernel_for<T, kByRows, kHeld + kHeldStep>(call, held_classes);
  }
}

}  // namespace

void launch_tiles(const Launch& launch, const CrossEntropyCall& call, int held_classes) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    const core::Rows &logits = call.logits, &gradient = call.written ? call.written : logits;
    const bool by_rows = layout_of<T>(call, logits) == TileLayout::kRows;
    const bool alike = gradient.class_stride == logits.class_stride &&
                       std::ranges::equal(gradient.stride, logits.stride) &&
                       !misalignment(logits.data);
    const TileLayout layout =
        by_rows || alike ? layout_of<T>(call, gradient) : TileLayout::kScattered;
    const auto kernel = by_rows ? kernel_for<T, true>(call, held_classes)
                                : kernel_for<T, false>(call, held_classes);
    const size_t shared_bytes = kTileRows * call.classes * sizeof(T);
    const int grid = bounded_grid(launch, kernel, core::divide_up(call.samples.count, kTileRows), 1,
                                  kTileRows, shared_bytes);
    kernel<<<grid, kTileRows, shared_bytes, launch.stream>>>(call, layout, launch);
  });
}

}  // namespace flashloss::cuda
