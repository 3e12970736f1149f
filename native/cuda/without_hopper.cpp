// Takes the place of cuda/hopper/ in a build that leaves out compute capability 9.0.
#include "cuda/kernels/launch.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cuda {

bool can_run_logits_gemm() { return false; }

void logits_gemm(const core::LogitsGemmCall&) {
  TORCH_INTERNAL_ASSERT(false, "the head chose a GEMM that this build lacks");
}

}  // namespace flashloss::cuda
