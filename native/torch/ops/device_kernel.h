// How an operator reaches the kernel for its tensors' device. The CUDA library, if there is one,
// fills in its half when it is loaded.
#pragma once

#include <c10/core/DeviceGuard.h>

namespace flashloss {

// What the CUDA library tells of a GPU. All are null without that library.
struct CudaQueries {
  const char* (*why_unusable)(c10::DeviceIndex);
  int64_t (*capture_id)(c10::DeviceIndex);
  bool (*has_own_gemm)(c10::DeviceIndex);
};
extern CudaQueries cuda_queries;

// Why this build has no kernels for a GPU, with the cure; or null if it has them.
const char* why_unusable(c10::Device gpu);

// Which CUDA graph the device's current stream is being captured into, or 0.
int64_t capture_id(c10::Device device);

// The best instruction set of this CPU: 0 is the default, 1 is AVX2, and 2 is AVX-512.
int cpu_capability();

template <class Call>
struct DeviceKernel {
  using Function = void (*)(const Call&);

  const char* name;
  Function cpu;
  Function cuda = nullptr;

  void operator()(c10::Device device, const Call& call) const {
    if (device.is_cuda()) {
      const char* const reason = why_unusable(device);
      TORCH_CHECK(!reason, reason);
    }
    const Function function = device.is_cpu() ? cpu : device.is_cuda() ? cuda : nullptr;
    TORCH_CHECK(function, "flashloss has no ", name, " kernel for ", device);
    if (device.is_cpu()) return function(call);
    const c10::DeviceGuard guard(device);
    function(call);
  }
};

#if FLASHLOSS_HAVE_AVX
#define FLASHLOSS_BEST_CPU_KERNEL(name)        \
  (cpu_capability() == 2   ? cpu::AVX512::name \
   : cpu_capability() == 1 ? cpu::AVX2::name   \
                           : cpu::DEFAULT::name)
#else
#define FLASHLOSS_BEST_CPU_KERNEL(name) cpu::DEFAULT::name
#endif

}  // namespace flashloss
