#include "core/losses/rescale.h"

#include "cpu/histories.h"
#include "cpu/parallel_sum.h"
#include "cpu/vector_math.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {
namespace {

template <class Real>
void run(const core::RescaleCall& call) {
  constexpr int kRun = 32;
  const core::Rescaler<Real> rescaler(call);
  if (rescaler.changes_nothing()) return;
  at::parallel_for(0, call.count, kPieceElements, [&](int64_t first, int64_t end) {
    Block<Real> block{};
    for (; first < end; first += block.kSize) {
      const int count = int(std::min<int64_t>(block.kSize, end - first));
      block.load(call.from.data, call.from.dtype, first, 1, count);
      for (int i = 0; i < count; i += kRun) {
        rescaler.template operator()<kRun>(first + i, block.values + i);
      }
      block.store(call.to.data, call.to.dtype, first, 1, count);
    }
  });
}

}  // namespace

void rescale(const core::RescaleCall& call) {
  with_history(call.guess, [&](const core::Guess& guess, core::UpstreamHistory* history) {
    guess.learn(call.upstream, history);
  });
  call.to.dtype == core::Dtype::kDouble ? run<double>(call) : run<float>(call);
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
