// What the kernels are given by the program that calls them: a stream, and scratch memory that is
// ordered on it.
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

// Device memory, which may be released as soon as its kernels are queued.
using Scratch = std::shared_ptr<void>;

// The caller's side of one call, on the current device.
struct Runtime {
  cudaStream_t stream;
  int multiprocessors;
  bool has_clusters;
  core::UpstreamHistory* histories;

  Scratch (*allocate)(size_t bytes);
  // A ticket that only this stream's kernels use, or null if there is none.
  unsigned* (*ticket_of)(cudaStream_t stream);
  // Raises if a launch failed.
  void (*check)();
};

struct Launch : Runtime {
  GridScratch scratch;
};

// Lives for one call.
class Launcher {
 public:
  Launcher(const Runtime& runtime, bool sums_over_grid) : launch_{runtime} {
    if (!sums_over_grid) return;
    const size_t bytes =
        size_t(runtime.multiprocessors) * kMaxBlocksPerMultiprocessor * GridScratch::kBytesPerBlock;
    scratch_ = runtime.allocate(bytes + sizeof(unsigned));
    auto& [partials, ticket] =
        launch_.scratch = {scratch_.get(), runtime.ticket_of(runtime.stream)};
    if (ticket) return;
    ticket = reinterpret_cast<unsigned*>(static_cast<char*>(partials) + bytes);
    cudaMemsetAsync(ticket, 0, sizeof(unsigned), runtime.stream);
    runtime.check();
  }

  // Runs a function that launches kernels, and raises if that failed.
  template <class Function, class... Arguments>
  void operator()(Function function, const Arguments&... arguments) const {
    function(launch_, arguments...);
    launch_.check();
  }

  const Launch& launch() const { return launch_; }

 private:
  Launch launch_;
  Scratch scratch_;
};

}  // namespace flashloss::cuda
