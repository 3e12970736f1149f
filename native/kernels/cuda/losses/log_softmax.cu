#include "core/losses/log_softmax.h"
#include "cuda/rows/operation.cuh"

namespace flashloss::cuda {

using core::BFloat16;
using core::Half;
using rows::Lean;

// The last pairs are aten's half_to_float.
void log_softmax(const Runtime& runtime, const core::LogSoftmaxCall& call) {
  rows::run_operation<core::LogSoftmax>(runtime, call, Lean<BFloat16>{}, Lean<Half>{},
                                        Lean<float>{}, Lean<Half, float>{});
}

void log_softmax_backward(const Runtime& runtime, const core::LogSoftmaxBackwardCall& call) {
  rows::run_operation<core::LogSoftmaxBackward>(runtime, call, Lean<BFloat16>{}, Lean<Half>{},
                                                Lean<float>{}, Lean<float, Half>{});
}

}  // namespace flashloss::cuda
