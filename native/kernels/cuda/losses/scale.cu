// Scales and rounds a gradient. ATen's kernel for mixed types takes twice as long.
#include "core/losses/scale.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"

namespace flashloss::cuda {
namespace {

template <class From, class To, class Factor>
__device__ __forceinline__ void multiply_pack(const From* from, To* to, int64_t left,
                                              Factor factor) {
  using Real = core::RealOf<From>;
  constexpr int kSize = Pack<To>::kSize;
  if (left < kSize) {
    for (int i = 0; i < left; ++i) to[i] = To(Real(Real(from[i]) * factor));
    return;
  }
  Real values[kSize];
  for (int i = 0; i < kSize; i += Pack<From>::kSize) Pack<From>::load(from + i).unpack(values + i);
  for (Real& value : values) value *= factor;
  Pack<To>::of(values).store(to);
}

template <class From, class To>
__global__ void __launch_bounds__(kBlockThreads)
    multiply(core::ScaleCall call, int64_t row_threads) {
  using Real = core::RealOf<From>;
  constexpr int kSize = Pack<To>::kSize;
  const int64_t row = call.rows > 1 ? grid_thread() / row_threads : 0;
  if (row >= call.rows) return;
  const double wide = call.factor.load<double>(row);
  const Real factor = Real(wide);
  if (factor == 1 && call.from.data == call.to.data) return;
  const bool is_in_range = fabs(factor) >= std::numeric_limits<Real>::min() && !isinf(factor);
  const From* const from = static_cast<const From*>(call.from.data) + row * call.pitch;
  To* const to = static_cast<To*>(call.to.data) + row * call.pitch;
#pragma unroll 1
  for (int64_t at = (grid_thread() - row * row_threads) * kSize; at < call.row_length;
       at += row_threads * kSize) {
    if (is_in_range || wide == 0) {
      multiply_pack(from + at, to + at, call.row_length - at, factor);
    } else {
      multiply_pack(from + at, to + at, call.row_length - at, wide);
    }
  }
}

void launch_scale(const Launch& launch, const core::ScaleCall& call) {
  core::visit_floating(call.to.dtype, [&]<class To>(core::Type<To>) {
    const auto kernel =
        call.from.dtype == call.to.dtype ? multiply<To, To> : multiply<core::RealOf<To>, To>;
    // Few threads to each of several rows, so that a row whose factor is 1 costs next to nothing.
    const int64_t packs = std::max<int64_t>(core::divide_up(call.row_length, Pack<To>::kSize), 1);
    const int64_t row_threads = call.rows > 1 ? std::min<int64_t>(packs, kBlockThreads) : packs;
    const int grid = full_grid(core::divide_up(call.rows * row_threads, kBlockThreads));
    kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, row_threads);
  });
}

}  // namespace

void scale(const Runtime& runtime, const core::ScaleCall& call) {
  Launcher(runtime, false)(launch_scale, call);
}

}  // namespace flashloss::cuda
