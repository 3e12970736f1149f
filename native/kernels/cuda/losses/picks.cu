// A thread to each pick.
#include "core/losses/picks.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/rows/learned_scaling.cuh"

namespace flashloss::cuda {
namespace {

template <class Math>
__global__ void __launch_bounds__(kBlockThreads)
    each_pick(const __grid_constant__ core::PicksCall given) {
  const core::PicksCall& call = with_scaling_loaded<true>(given);
  for (int64_t place = grid_thread(); place < call.samples.count * call.picks;
       place += grid_threads()) {
    core::Pick<Math>(call, place).run();
  }
}

void launch_picks(const Launch& launch, const core::PicksCall& call) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    const int grid = full_grid(core::divide_up(call.samples.count * call.picks, kBlockThreads));
    each_pick<core::MathFor<T>><<<grid, kBlockThreads, 0, launch.stream>>>(call);
  });
}

}  // namespace

void picks(const Runtime& runtime, const core::PicksCall& call) {
  Launcher(runtime, false)(launch_picks, call);
}

}  // namespace flashloss::cuda
