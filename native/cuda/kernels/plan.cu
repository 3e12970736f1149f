// The kernel that fills a Plan, and the device memory that outlives calls.
#include "cuda/kernels/grid_size.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

__device__ DeviceState device_state;

constexpr int kTargetsPerThread = 8;

__global__ void __launch_bounds__(kBlockThreads) plan(core::PlanCall call, Launch launch) {
  const int64_t samples = call.samples_to_weigh();
  double weight = 0;
  int64_t sample = grid_thread();
  // Whole batches have no branch between their loads, which are thus in flight together.
  if (call.targets.dtype == core::Dtype::kInt64 && !call.class_weight) {
    for (; sample + (kTargetsPerThread - 1) * grid_threads() < samples;) {
      int kept = 0;
      for (int i = 0; i < kTargetsPerThread; ++i, sample += grid_threads()) {
        kept += call.targets.at(sample).kept;
      }
      weight += kept;
    }
  }
  for (; sample < samples; sample += grid_threads()) weight += call.weight_of(sample);
  grid_sum(weight, launch.scratch, [&](double sum) { call.finish(sum, launch.histories); });
}

}  // namespace

DeviceState* find_device_state() {
  void* address = nullptr;
  cudaGetSymbolAddress(&address, device_state);
  return static_cast<DeviceState*>(address);
}

void launch_plan(const Launch& launch, const core::PlanCall& call) {
  const int64_t blocks = call.samples_to_weigh() / (kBlockThreads * kTargetsPerThread);
  plan<<<resident_grid(launch, plan, blocks), kBlockThreads, 0, launch.stream>>>(call, launch);
}

}  // namespace flashloss::cuda
