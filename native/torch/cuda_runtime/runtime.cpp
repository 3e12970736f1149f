// Gives the kernels what they need from ATen, and tells the operators what they need of a GPU.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>
#include <unordered_map>

#include "cuda_runtime/runtime.h"
#include "ops/device_kernel.h"

namespace flashloss::cuda {
namespace {

class Device {
 public:
  explicit Device(int index) {
    const c10::cuda::CUDAGuard guard(index);
    // The first call may come during a graph's capture, and these load the kernels' module.
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index));
    has_clusters = has_code_for_clusters();
    const cudaError_t error = cudaGetLastError();
    why_unusable = explain(error);
    if (why_unusable) return;
    C10_CUDA_CHECK(error);
    state = find_device_state();
    C10_CUDA_CHECK(cudaGetLastError());
    has_own_gemm = has_clusters && can_run_logits_gemm();
  }

  static Device& at(int index) {
    static std::once_flag made[C10_COMPILE_TIME_MAX_GPUS];
    static Device* devices[C10_COMPILE_TIME_MAX_GPUS];
    std::call_once(made[index], [&] { devices[index] = new Device(index); });
    return *devices[index];
  }

  // A stream's kernels run one after another, so they can share a ticket. Null if none is left.
  unsigned* ticket_of(cudaStream_t stream) {
    unsigned long long id = 0;
    C10_CUDA_CHECK(cudaStreamGetId(stream, &id));
    const std::lock_guard lock(mutex_);
    if (tickets_.size() < DeviceState::kTickets) tickets_.try_emplace(id, tickets_.size());
    const auto found = tickets_.find(id);
    return found == tickets_.end() ? nullptr : state->tickets + found->second;
  }

  const char* why_unusable = nullptr;
  DeviceState* state = nullptr;
  bool has_clusters = false, has_own_gemm = false;
  int multiprocessors = 0;

 private:
  static const char* explain(cudaError_t error) {
    switch (error) {
      case cudaErrorNoKernelImageForDevice:
      case cudaErrorInvalidDeviceFunction:
        return "flashloss was not built for this GPU, which needs compute capability 8.0 or newer: "
               "reinstall it on this machine, or name the GPU in TORCH_CUDA_ARCH_LIST";
      case cudaErrorUnsupportedPtxVersion:
      case cudaErrorJitCompilerNotFound:
      case cudaErrorJitCompilationDisabled:
        return "flashloss has only PTX for this GPU, and the driver cannot compile it: reinstall "
               "it with the GPU named in TORCH_CUDA_ARCH_LIST, or upgrade the driver";
      default:
        return nullptr;
    }
  }

  std::mutex mutex_;
  std::unordered_map<unsigned long long, size_t> tickets_;
};

int64_t current_capture_id(c10::DeviceIndex device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  C10_CUDA_CHECK(cudaStreamGetCaptureInfo(c10::cuda::getCurrentCUDAStream(), &status, &id));
  return status == cudaStreamCaptureStatusNone ? 0 : int64_t(id) + 1;
}

unsigned* ticket_of(cudaStream_t stream) {
  const c10::DeviceIndex index = c10::cuda::current_device();
  // A graph may be replayed on any stream, beside other work, so it needs a ticket of its own.
  return current_capture_id(index) ? nullptr : Device::at(index).ticket_of(stream);
}

Scratch allocate(size_t bytes) {
  const auto owner =
      std::make_shared<c10::DataPtr>(c10::cuda::CUDACachingAllocator::get()->allocate(bytes));
  return Scratch(owner, owner->get());
}

}  // namespace

Runtime current_runtime() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const Device& device = Device::at(stream.device_index());
  return {stream.stream(),
          device.multiprocessors,
          device.has_clusters,
          device.state->histories,
          allocate,
          ticket_of,
          [] { C10_CUDA_KERNEL_LAUNCH_CHECK(); }};
}

[[maybe_unused]] static const bool registered = [] {
  cuda_queries = {[](c10::DeviceIndex index) { return Device::at(index).why_unusable; },
                  current_capture_id,
                  [](c10::DeviceIndex index) { return Device::at(index).has_own_gemm; }};
  return true;
}();

}  // namespace flashloss::cuda
