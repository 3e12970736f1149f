#include "cuda/launcher.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>
#include <unordered_map>

#include "generated/DeviceKernels.h"

namespace flashloss::cuda {
namespace {

class Device {
 public:
  explicit Device(int index) {
    // The first call may come during a graph's capture, and these load the kernels' module.
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    state = find_device_state();
    has_clusters = on_chip_kernel_was_compiled();
    cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, index);
    const cudaError_t error = cudaGetLastError();
    TORCH_CHECK(error != cudaErrorNoKernelImageForDevice,
                "flashloss was not built for this GPU: reinstall it on this machine, or name the "
                "GPU in TORCH_CUDA_ARCH_LIST");
    C10_CUDA_CHECK(error);
  }

  static Device& at(int index) {
    static std::mutex mutex;
    static std::unordered_map<int, Device> devices;
    const std::lock_guard lock(mutex);
    return devices.try_emplace(index, index).first->second;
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

  DeviceState* state = nullptr;
  bool has_clusters = false;
  int multiprocessors = 0;

 private:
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

}  // namespace

Launcher::Launcher(bool sums_over_grid) {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  Device& device = Device::at(stream.device_index());
  launch_ = {stream.stream(), device.multiprocessors, device.state->histories, {}};
  has_clusters_ = device.has_clusters;
  if (!sums_over_grid) return;

  const size_t bytes = size_t(device.multiprocessors) * GridScratch::kMaxBlocksPerMultiprocessor *
                       GridScratch::kBytesPerBlock;
  scratch_ = allocate(bytes + sizeof(unsigned));
  GridScratch& scratch = launch_.scratch;
  scratch.partials = scratch_.get();
  // A graph may be replayed on any stream, beside other work, so it needs a ticket of its own.
  scratch.ticket =
      current_capture_id(stream.device_index()) ? nullptr : device.ticket_of(launch_.stream);
  if (!scratch.ticket) {
    scratch.ticket = reinterpret_cast<unsigned*>(static_cast<char*>(scratch.partials) + bytes);
    C10_CUDA_CHECK(cudaMemsetAsync(scratch.ticket, 0, sizeof(unsigned), launch_.stream));
  }
}

void Launcher::check() { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

c10::DataPtr Launcher::allocate(size_t bytes) {
  return c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
}

void plan_gradient(const core::PlanCall& call) {
  Launcher(call.divisor.is_kept_weight)(launch_plan, call);
}

void nll_forward(const core::NllCall& call) { Launcher(true)(launch_nll_forward, call); }

void nll_backward(const core::NllCall& call) { Launcher(false)(launch_nll_backward, call); }

void pointwise(const core::PointwiseCall& call) {
  Launcher(bool(call.reduced_loss))(launch_pointwise, call);
}

void scale(const core::ScaleCall& call) { Launcher(false)(launch_scale, call); }

[[maybe_unused]] static const bool registered =
    (kernels::cuda_capture_id = current_capture_id, true);

}  // namespace flashloss::cuda
