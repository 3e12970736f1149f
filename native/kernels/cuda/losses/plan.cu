// The kernel that plans a gradient, and the device memory that outlives calls.
#include "core/rows/plan.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

__device__ DeviceState device_state;

__global__ void __launch_bounds__(kBlockThreads) plan(core::PlanCall call, Launch launch) {
  const int64_t samples = call.reads_targets() ? call.samples : 0;
  core::KeptWeights weights;
  if (call.targets.dtype == core::Dtype::kInt64 && !call.class_weight) {
    // The usual case loads with no branch between, and from the back, which leaves the first
    // targets in L2 for the kernel that follows.
    const int64_t* const values = static_cast<const int64_t*>(call.targets.data);
    for (int64_t sample = samples - 1 - grid_thread(); sample >= 0;) {
      int64_t batch[kTargetsPerThread];
      for (int64_t& value : batch) {
        value = sample >= 0 ? values[sample] : -1;
        sample -= grid_threads();
      }
      int kept = 0;
      for (const int64_t value : batch) kept += call.targets.label_of(value).kept;
      weights.sum += kept;
    }
  } else {
    for (int64_t sample = grid_thread(); sample < samples; sample += grid_threads()) {
      weights = weights + call.weight_of(sample);
    }
  }
  grid_sum(weights, launch.scratch,
           [&](core::KeptWeights all) { call.finish(all, launch.histories); });
}

int64_t blocks_for(const core::PlanCall& call) {
  return call.reads_targets() ? call.samples / (kBlockThreads * kTargetsPerThread) : 0;
}

void launch_plan(const Launch& launch, const core::PlanCall& call) {
  const int grid = bounded_grid(launch, plan, blocks_for(call), 1);
  plan<<<grid, kBlockThreads, 0, launch.stream>>>(call, launch);
}

}  // namespace

DeviceState* find_device_state() {
  void* address = nullptr;
  cudaGetSymbolAddress(&address, device_state);
  return static_cast<DeviceState*>(address);
}

bool has_code_for_clusters() {
  cudaFuncAttributes attributes{};
  cudaFuncGetAttributes(&attributes, plan);
  return attributes.ptxVersion >= 90;
}

void plan_gradient(const Runtime& runtime, const core::PlanCall& call) {
  Launcher(runtime, blocks_for(call) > 1)(launch_plan, call);
}

}  // namespace flashloss::cuda
