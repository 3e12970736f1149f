// Scales and rounds a gradient. ATen's kernel for mixed types takes twice as long.
#include "core/scale.h"
#include "cuda/kernels/grid_size.cuh"
#include "cuda/kernels/pack.cuh"

namespace flashloss::cuda {
namespace {

template <class From, class To>
__global__ void __launch_bounds__(kBlockThreads) multiply(core::ScaleCall call) {
  using Real = core::RealOf<From>;
  constexpr int kSize = Pack<To>::kSize;
  const int64_t first = grid_thread() * kSize;
  if (first >= call.count) return;
  const Real factor = call.factor.load<Real>(call.row_length ? first / call.row_length : 0);
  if (factor == 1 && call.from.data == call.to.data) return;
  const From* const from = static_cast<const From*>(call.from.data);
  To* const to = static_cast<To*>(call.to.data);
  if (first + kSize > call.count) {
    for (int64_t i = first; i < call.count; ++i) to[i] = To(Real(from[i]) * factor);
    return;
  }
  Real values[kSize];
  for (int i = 0; i < kSize; i += Pack<From>::kSize) {
    Pack<From>::load(from + first + i).unpack(values + i);
  }
  for (Real& value : values) value *= factor;
  Pack<To>::of(values).store(to + first);
}

void launch_scale(const Launch& launch, const core::ScaleCall& call) {
  core::visit_floating(call.to.dtype, [&]<class To>(core::Type<To>) {
    const auto kernel =
        call.from.dtype == call.to.dtype ? multiply<To, To> : multiply<core::RealOf<To>, To>;
    const int grid = full_grid(core::divide_up(call.count, kBlockThreads * Pack<To>::kSize));
    kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call);
  });
}

}  // namespace

void scale(const core::ScaleCall& call) { Launcher(false)(launch_scale, call); }

}  // namespace flashloss::cuda
