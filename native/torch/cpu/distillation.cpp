#include "core/losses/distillation.h"
#include "cpu/row_operation.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {

void distillation(const core::DistillationCall& given) {
  core::DistillationCall call = given;
  call.load_scaling();
  run_operation<core::Distillation>(call);
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
