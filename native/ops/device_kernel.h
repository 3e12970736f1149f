// How an operator reaches the kernel for its tensors' device. The CUDA library, if there is one,
// fills in its half when it is loaded.
#pragma once

#include <ATen/Version.h>
#include <c10/core/DeviceGuard.h>

namespace flashloss {

template <class Call>
struct DeviceKernel {
  using Function = void (*)(const Call&);

  Function cpu;
  Function cuda = nullptr;

  void operator()(c10::Device device, const Call& call) const {
    if (device.is_cpu()) return cpu(call);
    TORCH_CHECK(device.is_cuda(), "flashloss runs on CUDA and the CPU, but got ", device);
    TORCH_CHECK(cuda, "flashloss was built without CUDA: reinstall it with a CUDA build of torch");
    const c10::DeviceGuard guard(device);
    cuda(call);
  }
};

#if FLASHLOSS_HAVE_AVX
#define FLASHLOSS_BEST_CPU_KERNEL(name)                     \
  (at::get_cpu_capability() == "AVX512" ? cpu::AVX512::name \
   : at::get_cpu_capability() == "AVX2" ? cpu::AVX2::name   \
                                        : cpu::DEFAULT::name)
#else
#define FLASHLOSS_BEST_CPU_KERNEL(name) cpu::DEFAULT::name
#endif

namespace kernels {
extern int64_t (*cuda_capture_id)(c10::DeviceIndex);
}

// Which CUDA graph the device's current stream is being captured into, or 0.
inline int64_t capture_id(c10::Device device) {
  return device.is_cuda() && kernels::cuda_capture_id ? kernels::cuda_capture_id(device.index())
                                                      : 0;
}

}  // namespace flashloss
