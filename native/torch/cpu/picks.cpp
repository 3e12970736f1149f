#include "core/losses/picks.h"

#include "cpu/parallel_sum.h"
#include "cpu/vector_math.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {

void picks(const core::PicksCall& given) {
  core::PicksCall call = given;
  call.load_scaling();
  const auto run = [&]<class Real>(core::Type<Real>) {
    const int64_t piece = core::divide_up(kPieceElements, call.picks + 16);
    at::parallel_for(0, call.turns(), piece, [&](int64_t place, int64_t end) {
      for (; place < end; ++place) core::Pick<LaneMath<Real>>(call, place).run();
    });
  };
  call.logits.dtype == core::Dtype::kDouble ? run(core::Type<double>()) : run(core::Type<float>());
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
