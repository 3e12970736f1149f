#include "core/losses/nll.h"

#include <cstring>

#include "cpu/parallel_sum.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {

void nll_forward(const core::NllCall& call) {
  core::visit_floating(call.rows.dtype, [&]<class T>(core::Type<T>) {
    call.store_totals(parallel_sum_of_terms(
        call.samples.count, [&](int64_t sample) { return call.forward<T>(sample); }));
  });
}

void nll_backward(const core::NllCall& call) {
  core::visit_floating(call.rows.dtype, [&]<class T>(core::Type<T>) {
    const int64_t elements = call.samples.count * call.targets.classes;
    at::parallel_for(0, elements, kPieceElements, [&](int64_t begin, int64_t end) {
      std::memset(static_cast<char*>(call.rows.data) + begin * sizeof(T), 0,
                  (end - begin) * sizeof(T));
    });
    at::parallel_for(0, call.samples.count, kPieceElements, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin; sample < end; ++sample) {
        const core::Label label = call.targets.at(sample);
        if (!label.kept) continue;
        call.rows.row<T>(call.samples, sample)[label.value * call.rows.class_stride] =
            call.gradient<T>(sample, label);
      }
    });
  });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
