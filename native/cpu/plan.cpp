#include "core/plan.h"

#include "cpu/histories.h"
#include "cpu/parallel_sum.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {

void plan_gradient(const core::PlanCall& call) {
  if (call.kept_weight) {
    *call.kept_weight =
        parallel_sum_of_terms(call.samples, [&](int64_t sample) { return call.weight_of(sample); });
  }
  with_history(call.guess, [&](const core::Guess& guess, core::UpstreamHistory* history) {
    core::PlanCall own = call;
    own.guess = guess;
    own.make_guess(history);
  });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
