// The boundary between the launchers, which know ATen, and the kernels, which do not.
#pragma once

#include <cuda_runtime_api.h>

#include "core/cross_entropy_call.h"
#include "core/nll.h"
#include "core/pointwise_call.h"
#include "core/scale.h"
#include "cuda/kernels/tuning.h"

namespace flashloss::cuda {

// What grid_sum needs.
struct GridScratch {
  static constexpr int kBytesPerBlock = 16;
  static constexpr int kMaxBlocksPerMultiprocessor = 40;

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

struct Launch {
  cudaStream_t stream;
  int multiprocessors;
  core::UpstreamHistory* histories;
  GridScratch scratch;
};

// These describe the current device.
DeviceState* find_device_state();
bool on_chip_kernel_was_compiled();

// A failed launch is left in cudaGetLastError().
void launch_plan(const Launch& launch, const core::PlanCall& call);
void launch_nll_forward(const Launch& launch, const core::NllCall& call);
void launch_nll_backward(const Launch& launch, const core::NllCall& call);
void launch_pointwise(const Launch& launch, const core::PointwiseCall& call);
void launch_scale(const Launch& launch, const core::ScaleCall& call);

// Each does all that the call asks.
void launch_tiles(const Launch& launch, const core::CrossEntropyCall& call);
void launch_whole_rows(const Launch& launch, const core::CrossEntropyCall& call, TeamShape team);

// Writes call.gradient, and each slice's summary into call.summaries. Returns false if the device
// cannot hold such a cluster.
bool launch_on_chip(const Launch& launch, const core::CrossEntropyCall& call, RowCut cut);

// The three steps apart: a summary of each slice into call.summaries; the outputs from
// call.known_summaries; and the gradients from those, once they are merged into one part.
void launch_summarize_slices(const Launch& launch, const core::CrossEntropyCall& call, RowCut cut);
void launch_finish_rows(const Launch& launch, const core::CrossEntropyCall& call);
void launch_gradient_slices(const Launch& launch, const core::CrossEntropyCall& call, RowCut cut);
void launch_target_gradient(const Launch& launch, const core::CrossEntropyCall& call, RowCut cut);

}  // namespace flashloss::cuda
