// The row operations on the CPU. They share a file, since its headers take most of the compile
// time.
#include "core/losses/distillation.h"
#include "core/losses/log_softmax.h"
#include "cpu/row_operation.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {

void distillation(const core::DistillationCall& given) {
  core::DistillationCall call = given;
  call.load_scaling();
  run_operation<core::Distillation>(call);
}

void log_softmax(const core::LogSoftmaxCall& call) { run_operation<core::LogSoftmax>(call); }

void log_softmax_backward(const core::LogSoftmaxBackwardCall& call) {
  run_operation<core::LogSoftmaxBackward>(call);
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
