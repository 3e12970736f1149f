// Takes the place of this folder's GEMM in a build that leaves out compute capability 9.0.
#include <stdexcept>

#include "core/losses/logits_gemm.h"
#include "cuda/base/launch.h"

namespace flashloss::cuda {

bool can_run_logits_gemm() { return false; }

void logits_gemm(const Runtime&, const core::LogitsGemmCall&) {
  throw std::logic_error("flashloss: the head chose a GEMM that this build lacks");
}

}  // namespace flashloss::cuda
