// Negative log likelihood: a gather forward, and a backward that writes zeros and values together.
#include "core/losses/nll.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

using core::NllCall;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    gather(const __grid_constant__ NllCall call, GridScratch scratch) {
  core::Totals totals;
  for (int64_t sample = grid_thread(); sample < call.samples.count; sample += grid_threads()) {
    totals = totals + call.forward<T>(sample);
  }
  grid_sum(totals, scratch, [&](core::Totals sum) { call.store_totals(sum); });
}

// The gradient is one flat run of rows. A block builds a piece of it in shared memory, so that each
// byte of it is written once.
template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    nll_backward_rows(const __grid_constant__ NllCall call) {
  constexpr int kPiece = kNllPieceBytes / sizeof(T), kSize = Pack<T>::kSize;
  __shared__ Pack<T> packs[kPiece / kSize];
  T* const elements = reinterpret_cast<T*>(packs);
  const int64_t classes = call.targets.classes, first = int64_t(blockIdx.x) * kPiece;
  const int count = int(core::smaller<int64_t>(kPiece, call.samples.count * classes - first));
  for (int i = threadIdx.x; i < kPiece / kSize; i += kBlockThreads) packs[i] = {};
  __syncthreads();
#pragma unroll 1
  for (int64_t sample = first / classes + threadIdx.x; sample * classes < first + count;
       sample += kBlockThreads) {
    const core::Label label = call.targets.at(sample);
    if (sample * classes >= first) call.targets.assert_in_range(label, sample);
    const int64_t place = sample * classes + label.value - first;
    if (label.kept && place >= 0 && place < count)
      elements[place] = call.gradient<T>(sample, label);
  }
  __syncthreads();
  T* const piece = static_cast<T*>(call.rows.data) + first;
  for (int i = threadIdx.x; i < count / kSize; i += kBlockThreads)
    packs[i].stream(piece + i * kSize);
  if (const int i = (count & -kSize) + threadIdx.x; i < count) piece[i] = elements[i];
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
    for (int64_t first = blockIdx.y * kNllPlanesPerThread; first < classes;
         first += gridDim.y * kNllPlanesPerThread) {
      const int64_t end = core::smaller(first + kNllPlanesPerThread, classes);
      for (int64_t c = first; c < end; ++c) {
        row[c * call.rows.class_stride] = c == label.value ? value : zero;
      }
    }
  }
}

void launch_forward(const Launch& launch, const NllCall& call) {
  core::visit_floating(call.rows.dtype, [&]<class T>(core::Type<T>) {
    const int grid =
        bounded_grid(launch, gather<T>, core::divide_up(call.samples.count, kBlockThreads), 1);
    gather<T><<<grid, kBlockThreads, 0, launch.stream>>>(call, launch.scratch);
  });
}

void launch_backward(const Launch& launch, const NllCall& call) {
  core::visit_floating(call.rows.dtype, [&]<class T>(core::Type<T>) {
    const int64_t samples = call.samples.count, classes = call.targets.classes;
    if (samples * classes == 0) return;
    if (call.rows.class_stride == 1) {
      const int grid = full_grid(core::divide_up(samples * classes * sizeof(T), kNllPieceBytes));
      nll_backward_rows<T><<<grid, kBlockThreads, 0, launch.stream>>>(call);
    } else {
      const dim3 grid(full_grid(core::divide_up(samples, kBlockThreads)),
                      std::min<int64_t>(core::divide_up(classes, kNllPlanesPerThread), 65535));
      nll_backward_planes<T><<<grid, kBlockThreads, 0, launch.stream>>>(call);
    }
  });
}

}  // namespace

void nll_forward(const Runtime& runtime, const NllCall& call) {
  Launcher(runtime, true)(launch_forward, call);
}

void nll_backward(const Runtime& runtime, const NllCall& call) {
  Launcher(runtime, false)(launch_backward, call);
}

}  // namespace flashloss::cuda
