// What every launch needs: the current stream, and scratch memory that is ordered on it.
// cuda_runtime/launcher.cpp gets them from ATen, so that no kernel includes a torch header.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "core/base/guess.h"
#include "core/base/tuning.h"

namespace flashloss::cuda {

// What grid_sum needs.
struct GridScratch {
  static constexpr int kBytesPerBlock = 16;

  void* partials = nullptr;
  unsigned* ticket = nullptr;  // zero between kernels
};

// The little that outlives a call. It is static device memory, which starts as zeros and which no
// allocator or CUDA graph pool has to account for.
struct DeviceState {
  static constexpr int kTickets = 1024;

  core::UpstreamHistory histories[core::kHistorySlots];
  unsigned tickets[kTickets];  // one for each stream
};

// These describe the current device, and leave a failure in cudaGetLastError().
DeviceState* find_device_state();
bool has_code_for_clusters();
bool can_run_logits_gemm();

struct Launch {
  cudaStream_t stream;
  int multiprocessors;
  bool has_clusters;
  core::UpstreamHistory* histories;
  GridScratch scratch;
};

// Device memory from torch's allocator, which may be released as soon as its kernels are queued.
using Scratch = std::shared_ptr<void>;
Scratch allocate_scratch(size_t bytes);

// Raises if a launch failed.
void check_launch();

// Lives for one call on the current device.
class Launcher {
 public:
  explicit Launcher(bool sums_over_grid);

  // Runs a function that launches kernels, and raises if that failed.
  template <class Function, class... Arguments>
  void operator()(Function function, const Arguments&... arguments) const {
    function(launch_, arguments...);
    check_launch();
  }

  const Launch& launch() const { return launch_; }

 private:
  Launch launch_;
  Scratch scratch_;
};

}  // namespace flashloss::cuda
