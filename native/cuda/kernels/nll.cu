// Negative log likelihood: a gather forward, and a backward that writes zeros and values together.
#include "cuda/kernels/grid_size.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

using core::NllCall;

constexpr int kPieceBytes = 16 << 10;
constexpr int kClassesPerPiece = 32;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    nll_forward(const __grid_constant__ NllCall call, GridScratch scratch) {
  core::Totals totals;
  for (int64_t sample = grid_thread(); sample < call.samples.count; sample += grid_threads()) {
    totals = totals + call.forward<T>(sample);
  }
  grid_sum(totals, scratch, [&](core::Totals sum) { call.store_totals(sum); });
}

// The gradient is one flat run of rows. A block zeroes a piece of it and then sets the targets in
// that piece, which are still in L2, so DRAM sees one pass.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    nll_backward_rows(const __grid_constant__ NllCall call) {
  constexpr int kPiece = kPieceBytes / sizeof(T);
  const int64_t classes = call.targets.classes, total = call.samples.count * classes;
  T* const gradient = static_cast<T*>(call.rows.data);
  for (int64_t first = int64_t(blockIdx.x) * kPiece; first < total;
       first += int64_t(gridDim.x) * kPiece) {
    const Span<T> piece{gradient + first, 1, int(core::smaller<int64_t>(kPiece, total - first))};
    for (int i = threadIdx.x * piece.kSize; i < piece.count; i += kBlockThreads * piece.kSize) {
      piece.store(i, Pack<T>{});
    }
    __syncthreads();
    for (int64_t sample = first / classes + threadIdx.x; sample * classes < first + piece.count;
         sample += kBlockThreads) {
      const core::Label label = call.targets.at(sample);
      if (sample * classes >= first) call.targets.assert_in_range(label, sample);
      const int64_t place = sample * classes + label.value - first;
      if (label.kept && place >= 0 && place < piece.count) {
        piece.data[place] = call.gradient<T>(sample, label);
      }
    }
  }
}

// Each class is a plane. Threads run along the samples, and each writes a few classes.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    nll_backward_planes(const __grid_constant__ NllCall call) {
  const int64_t classes = call.targets.classes;
  for (int64_t sample = grid_thread(); sample < call.samples.count; sample += grid_threads()) {
    const core::Label label = call.targets.at(sample);
    if (blockIdx.y == 0) call.targets.assert_in_range(label, sample);
    const T zero = T(core::RealOf<T>(0));
    const T value = label.kept ? call.gradient<T>(sample, label) : zero;
    T* const row = call.rows.row<T>(call.samples, sample);
    for (int64_t first = blockIdx.y * kClassesPerPiece; first < classes;
         first += gridDim.y * kClassesPerPiece) {
      const int64_t end = core::smaller(first + kClassesPerPiece, classes);
      for (int64_t c = first; c < end; ++c) {
        row[c * call.rows.class_stride] = c == label.value ? value : zero;
      }
    }
  }
}

}  // namespace

void launch_nll_forward(const Launch& launch, const NllCall& call) {
  core::visit_floating(call.rows.dtype, [&]<class T>(core::Type<T>) {
    const int grid =
        resident_grid(launch, nll_forward<T>, core::divide_up(call.samples.count, kBlockThreads));
    nll_forward<T><<<grid, kBlockThreads, 0, launch.stream>>>(call, launch.scratch);
  });
}

void launch_nll_backward(const Launch& launch, const NllCall& call) {
  core::visit_floating(call.rows.dtype, [&]<class T>(core::Type<T>) {
    const int64_t samples = call.samples.count, classes = call.targets.classes;
    if (call.rows.class_stride == 1) {
      const int grid = full_grid(core::divide_up(samples * classes * sizeof(T), kPieceBytes));
      nll_backward_rows<T><<<grid, kBlockThreads, 0, launch.stream>>>(call);
    } else {
      const dim3 grid(full_grid(core::divide_up(samples, kBlockThreads)),
                      std::min<int64_t>(core::divide_up(classes, kClassesPerPiece), 65535));
      nll_backward_planes<T><<<grid, kBlockThreads, 0, launch.stream>>>(call);
    }
  });
}

}  // namespace flashloss::cuda
