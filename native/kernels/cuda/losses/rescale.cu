// Corrects a held gradient for its true upstream value. After a right guess it exits at once.
#include "core/losses/rescale.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"

namespace flashloss::cuda {
namespace {

constexpr int kPacksInFlight = 2;
constexpr int kPiecePacks = kBlockThreads * kPacksInFlight;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    rescale_packs(const __grid_constant__ core::RescaleCall call, Launch launch) {
  using Real = core::RealOf<T>;
  constexpr int kSize = Pack<T>::kSize;
  if (grid_thread() == 0) call.guess.learn(call.upstream, launch.histories);
  const core::Rescaler<Real> rescaler(call);
  if (rescaler.changes_nothing()) return;
  const T* const from = static_cast<const T*>(call.from.data);
  T* const to = static_cast<T*>(call.to.data);
  const int64_t whole = call.count / kSize * kSize;

  for (int64_t first = (int64_t(blockIdx.x) * kPiecePacks + threadIdx.x) * kSize; first < whole;
       first += int64_t(gridDim.x) * kPiecePacks * kSize) {
    Pack<T> packs[kPacksInFlight];
#pragma unroll
    for (int b = 0; b < kPacksInFlight; ++b) {
      const int64_t at = first + b * kBlockThreads * kSize;
      if (at < whole) packs[b] = Pack<T>::load(from + at);
    }
#pragma unroll
    for (int b = 0; b < kPacksInFlight; ++b) {
      const int64_t at = first + b * kBlockThreads * kSize;
      if (at >= whole) break;
      Real values[kSize];
      packs[b].unpack(values);
      rescaler.template operator()<kSize>(at, values);
      Pack<T>::of(values).stream(to + at);
    }
  }
  if (const int64_t at = whole + grid_thread(); at < call.count) {
    Real value = Real(from[at]);
    rescaler.template operator()<1>(at, &value);
    to[at] = T(value);
  }
}

void launch_rescale(const Launch& launch, const core::RescaleCall& call) {
  core::visit_floating(call.to.dtype, [&]<class T>(core::Type<T>) {
    const int64_t pieces = core::divide_up(call.count, kPiecePacks * Pack<T>::kSize);
    // A block for each piece is fastest, but slow to exit after a right guess.
    const bool may_exit = call.upstream.stride == 0 && call.from.data == call.to.data &&
                          call.to.dtype != core::Dtype::kHalf;
    const int grid = may_exit ? bounded_grid(launch, rescale_packs<T>, pieces, kWritingWaves)
                              : full_grid(pieces);
    rescale_packs<T><<<grid, kBlockThreads, 0, launch.stream>>>(call, launch);
  });
}

}  // namespace

void rescale(const Runtime& runtime, const core::RescaleCall& call) {
  Launcher(runtime, false)(launch_rescale, call);
}

}  // namespace flashloss::cuda
