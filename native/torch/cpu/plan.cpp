#include "core/rows/plan.h"

#include "cpu/histories.h"
#include "cpu/parallel_sum.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {

void plan_gradient(const core::PlanCall& call) {
  const core::KeptWeights kept =
      parallel_sum_of_terms(call.reads_targets() ? call.samples : 0,
                            [&](int64_t sample) { return call.weight_of(sample); });
  with_history(call.guess, [&](const core::Guess& guess, core::UpstreamHistory* history) {
    core::PlanCall own = call;
    own.guess = guess;
    own.finish(kept, history);
  });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
