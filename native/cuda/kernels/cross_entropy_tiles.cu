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

// kByRows says which way the tile lies in shared memory; the other way is by planes.
template <class T, bool kByRows>
struct Tile {
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kClassStride = kByRows ? 1 : kTileRows;

  const CrossEntropyCall& call;
  T* shared;
  int64_t first_row;
  bool in_packs;

  __device__ __forceinline__ int classes() const { return int(call.classes); }
  __device__ __forceinline__ int64_t row() const { return first_row + threadIdx.x; }
  __device__ __forceinline__ T* own() const {
    return shared + threadIdx.x * (kByRows ? classes() : 1);
  }

  __device__ __forceinline__ void load() const {
    for_each_piece(
        call.logits, [](T* near, T* far) { __pipeline_memcpy_async(near, far, kPackBytes); },
        [](T* near, T* far) { *near = *far; });
    __pipeline_commit();
  }

  __device__ __forceinline__ void prefetch() const {
    if (!in_packs) return;
    constexpr int kLine = kLineBytes / sizeof(T), kLinesPerPlane = kTileRows / kLine;
    const int line = threadIdx.x;
    if (line >= kLinesPerPlane * classes()) return;
    const T* far = kByRows ? static_cast<T*>(call.logits.data) + first_row * classes() + line * kLine
                           : call.logits.row<T>(call.samples, first_row + line % kLinesPerPlane * kLine) + line / kLinesPerPlane * call.logits.class_stride;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(far));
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
      if (row() >= call.samples.count) return;
      T* far = rows.row<T>(call.samples, row());
#pragma unroll 4
      for (int c = 0; c < classes(); ++c) {
        move_element(own() + c * kClassStride, far + c * rows.class_stride);
      }
    } else if constexpr (kByRows) {
      T* far = static_cast<T*>(rows.data) + first_row * classes();
#pragma unroll 1
      for (int i = threadIdx.x * kSize; i < kTileRows * classes(); i += kTileRows * kSize) {
        move_pack(shared + i, far + i);
      }
    } else {
      constexpr int kPacksPerPlane = kTileRows / kSize;
      const int sample = threadIdx.x % kPacksPerPlane * kSize;
      T* far = rows.row<T>(call.samples, first_row + sample);
#pragma unroll 1
      for (int c = threadIdx.x / kPacksPerPlane; c < classes(); c += kSize) {
        move_pack(shared + c * kTileRows + sample, far + c * rows.class_stride);
      }
    }
  }
};

// One thread's row, in shared memory.
template <class T, bool kPlain, int kStride>
struct ShortRow {
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  using Transformed = core::Transformed<Math, kPlain, 1>;

  const CrossEntropyCall& call;
  int64_t row;
  T* values;

  __device__ __forceinline__ RowSummary<Real> summarize(const RowTarget& target) const {
    RowSummary<Real> summary;
    core::LeaderSearch<Real, int> search(call, 0);
    for_each_class([&](int c, Real(&x)[1]) {
      summary.max = fmax(summary.max, Transformed(call, x).u[0]);
      if (!kPlain && call.tracks_stats) search.consider(x[0], c);
    });
    for_each_class([&](int c, Real(&x)[1]) {
      core::add_classes<Math, kPlain>(call, Transformed(call, x).u, summary.max,
                                      core::unless_plain<kPlain>([&](auto& q) { q[0] = q_of(c); }),
                                      summary.sums);
    });
    if (!kPlain && call.tracks_stats) summary.leader = search.leader(call.first_class);
    if (target.column >= 0) summary.target_logit = Real(values[int(target.column) * kStride]);
    return summary;
  }

  __device__ __forceinline__ void replace_by_gradient(const core::RowGradient<Real>& terms) const {
    for_each_class([&](int c, Real(&x)[1]) {
      core::to_gradients<Math, kPlain>(
          call, terms, core::unless_plain<kPlain>([&](auto& q) { q[0] = q_of(c); }), x);
      values[c * kStride] = T(x[0]);
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_class(Visit visit) const {
    constexpr int kUnroll = kPlain ? 4 : 1;
#pragma unroll kUnroll
    for (int c = 0; c < int(call.classes); ++c) {
      Real x[1] = {Real(values[c * kStride])};
      visit(c, x);
    }
  }

  __device__ __forceinline__ Real q_of(int c) const {
    Real q = call.smoothing_share.as<Real>();
    if (const core::Rows& rows = call.probabilities) {
      const int64_t offset = c * rows.class_stride;
      q = core::smoothed<Math>(call, rows.dtype == call.logits.dtype
                                         ? Real(rows.row<T>(call.samples, row)[offset])
                                         : rows.row<Real>(call.samples, row)[offset]);
    }
    const Real* weights = static_cast<const Real*>(call.class_weight);
    return weights ? q * weights[call.first_class + c] : q;
  }
};

// The same for a plain row that fits in registers, which is read from shared memory only once.
template <class T, int kStride>
struct HeldRow {
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  static constexpr int kGroup = 4;

  const CrossEntropyCall& call;
  int64_t row;
  T* values;
  Real groups[kHeldClasses / kGroup][kGroup];

  __device__ __forceinline__ RowSummary<Real> summarize(const RowTarget& target) {
    RowSummary<Real> summary;
    for_each_group([&](Real(&x)[kGroup], T* own, int count) {
      for (int i = 0; i < kGroup; ++i) {
        x[i] = i < count ? Real(own[i * kStride]) : Real(-core::kInfinity);
        summary.max = fmax(summary.max, x[i]);
      }
    });
    for_each_group([&](Real(&x)[kGroup], T*, int) {
      core::add_classes<Math, true>(call, x, summary.max, core::NoQ{}, summary.sums);
    });
    if (target.column >= 0) summary.target_logit = Real(values[int(target.column) * kStride]);
    return summary;
  }

  __device__ __forceinline__ void replace_by_gradient(const core::RowGradient<Real>& terms) {
    for_each_group([&](Real(&x)[kGroup], T* own, int count) {
      core::to_gradients<Math, true>(call, terms, core::NoQ{}, x);
      for (int i = 0; i < kGroup; ++i) {
        if (i < count) own[i * kStride] = T(x[i]);
      }
    });
  }

 private:
  // A recursion, since the compiler would index a loop's last group at run time and so move the
  // row to memory. Whole groups get code of their own, in which `count` is a constant.
  template <int kFirst = 0, class Visit>
  __device__ __forceinline__ void for_each_group(Visit visit) {
    if constexpr (kFirst < kHeldClasses) {
      const int left = int(call.classes) - kFirst;
      if (left <= kGroup) {
        visit(groups[kFirst / kGroup], values + kFirst * kStride, left);
        asm volatile("// group %0" ::"n"(kFirst));  // nor may it merge these branches' tails
      } else {
        visit(groups[kFirst / kGroup], values + kFirst * kStride, kGroup);
        for_each_group<kFirst + kGroup>(visit);
      }
    }
  }
};

template <class T, bool kPlain, bool kHeld, bool kByRows>
__global__ void __launch_bounds__(kTileRows, sizeof(T) == 8 ? 4 : 8)
    tiles(const __grid_constant__ CrossEntropyCall call, bool in_packs, Launch launch) {
  using Real = core::RealOf<T>;
  extern __shared__ __align__(kPackBytes) char shared[];
  if (grid_thread() == 0) call.record_upstream(launch.histories);
  const bool writes_gradient = call.writes_gradient();
  if (!writes_gradient && !call.has_outputs()) return;
  const Real upstream = writes_gradient ? call.shared_upstream() : 0;

  core::Totals totals;
  for (int64_t first_row = int64_t(blockIdx.x) * kTileRows; first_row < call.samples.count;
       first_row += grid_threads()) {
    const Tile<T, kByRows> tile{call, reinterpret_cast<T*>(shared), first_row,
                                in_packs && first_row + kTileRows <= call.samples.count};
    tile.load();
    const bool has_row = tile.row() < call.samples.count;
    const RowTarget target = has_row ? RowTarget(call, tile.row()) : RowTarget();
    if (call.tune & 4) call.targets.prefetch(tile.row() + grid_threads(), call.samples.count);
    if (call.tune & 8) Tile<T, kByRows>{call, nullptr, first_row + grid_threads(), in_packs && first_row + grid_threads() + kTileRows <= call.samples.count}.prefetch();
    __pipeline_wait_prior(0);
    __syncthreads();

    if (has_row) {
      constexpr int kStride = Tile<T, kByRows>::kClassStride;
      std::conditional_t<kHeld, HeldRow<T, kStride>, ShortRow<T, kPlain, kStride>> row{
          call, tile.row(), tile.own()};
      const RowSummary<Real> summary =
          target.label.kept ? row.summarize(target) : RowSummary<Real>{};
      const core::CrossEntropyRow<core::MathFor<T>, kPlain> result(call, tile.row(), target,
                                                                   summary);
      totals = totals + result.store_outputs();
      if (writes_gradient && target.label.kept) {
        const core::RowGradient<Real> terms = result.gradient(upstream);
        row.replace_by_gradient(terms);
        if (target.column >= 0) tile.own()[int(target.column) * kStride] = T(terms.at_target);
      } else if (writes_gradient) {
        for (int c = 0; c < tile.classes(); ++c) tile.own()[c * kStride] = T(Real(0));
      }
    }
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

template <class T, bool kByRows>
auto kernel_for(const CrossEntropyCall& call) {
  if constexpr (!std::is_same_v<T, double>) {
    if (call.is_plain() && call.classes <= kHeldClasses) return tiles<T, true, true, kByRows>;
    if (call.is_plain()) return tiles<T, true, false, kByRows>;
  }
  return tiles<T, false, false, kByRows>;
}

}  // namespace

void launch_tiles(const Launch& launch, const CrossEntropyCall& call) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    TileLayout layout = layout_of<T>(call.logits, call);
    if (call.gradient && layout_of<T>(call.gradient, call) != layout) {
      layout = TileLayout::kScattered;
    }
    const auto kernel =
        layout == TileLayout::kRows ? kernel_for<T, true>(call) : kernel_for<T, false>(call);
    const size_t shared_bytes = kTileRows * call.classes * sizeof(T);
    const int grid = bounded_grid(launch, kernel, core::divide_up(call.samples.count, kTileRows),
                                  tune("T_TW", 1), kTileRows, shared_bytes);
    kernel<<<grid, kTileRows, shared_bytes, launch.stream>>>(call, layout != TileLayout::kScattered,
                                                             launch);
  });
}

}  // namespace flashloss::cuda
