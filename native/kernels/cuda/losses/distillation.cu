#include "core/losses/distillation.h"
#include "cuda/rows/operation.cuh"

namespace flashloss::cuda {

// The last pair is a bfloat16 head's, with float32 logits.
void distillation(const Runtime& runtime, const core::DistillationCall& call) {
  using rows::Lean;
  rows::run_operation<core::Distillation>(runtime, call, Lean<core::BFloat16>{}, Lean<core::Half>{},
                                          Lean<float>{}, Lean<float, core::BFloat16>{});
}

}  // namespace flashloss::cuda
