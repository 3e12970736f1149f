// Chooses and launches a pointwise kernel. The generator writes a source file for each loss, which
// calls run_pointwise with its functor.
#pragma once

#include "cuda/pointwise/flat.cuh"
#include "cuda/pointwise/packed.cuh"

namespace flashloss::cuda {

template <class Loss>
void launch_pointwise(const Launch& launch, const PointwiseCall& call, const Loss& loss) {
  const auto run = [&](auto kernel, int64_t pieces, auto... arguments) {
    const bool writes = call.losses || call.grad_input || call.grad_target;
    const Waves waves = Waves::shrinking(launch, kernel, pieces, writes);
    kernel<<<waves.grid(), kBlockThreads, 0, launch.stream>>>(call, loss, launch, waves,
                                                              arguments...);
  };
  const auto run_general = [&]<class Real>(core::Type<Real>) {
    const int64_t groups = call.count ? call.count / call.size[0] * groups_per_line<Real>(call) : 0;
    run(pointwise_general<Loss, Real>, core::divide_up(groups, kBlockThreads), groups);
  };
  if (call.in_double) return run_general(core::Type<double>());
  if (!is_flat(call) && !is_packed(call)) return run_general(core::Type<float>());
  core::visit_floating(call.input.dtype, [&]<class T>(core::Type<T>) {
    if constexpr (!std::is_same_v<T, double>) {
      if (is_flat(call)) {
        run(pointwise_flat<Loss, T>, core::divide_up(call.count, kFlatPiece<T>));
      } else {
        run(pointwise_packed<Loss, T>, core::divide_up(call.count, kBlockThreads * Pack<T>::kSize),
            QuickDivisor(call.size[0]), QuickDivisor(call.size[1]));
      }
    }
  });
}

template <class Loss>
void run_pointwise(const Runtime& runtime, const PointwiseCall& call, const Loss& loss) {
  Launcher(runtime, bool(call.reduced_loss))(launch_pointwise<Loss>, call, loss);
}

}  // namespace flashloss::cuda
