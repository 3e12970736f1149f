#include "ops/device_kernel.h"

#include <ATen/Version.h>

#include "generated/Operators.h"

namespace flashloss {

CudaQueries cuda_queries = {};

const char* why_unusable(c10::Device gpu) {
  if (cuda_queries.why_unusable) return cuda_queries.why_unusable(gpu.index());
  return "flashloss was built without CUDA: reinstall it with a CUDA build of torch, and without "
         "FLASHLOSS_CUDA=0";
}

int64_t capture_id(c10::Device device) {
  return device.is_cuda() && cuda_queries.capture_id ? cuda_queries.capture_id(device.index()) : 0;
}

std::string ops::why_device_is_unusable(c10::Device device) {
  if (device.is_cpu()) return "";
  if (!device.is_cuda()) return "flashloss runs on CUDA and the CPU";
  const c10::DeviceGuard guard(device);
  const char* const reason = why_unusable(guard.current_device());
  return reason ? reason : "";
}

int cpu_capability() {
  const std::string name = at::get_cpu_capability();
  return name == "AVX512" ? 2 : name == "AVX2" ? 1 : 0;
}

}  // namespace flashloss
