// The backward of a cross entropy that holds its gradient: from the gradient for a guessed upstream
// value to that for the true one. Both are contiguous and aligned, and they may be the same.
#pragma once

#include <limits>

#include "core/base/guess.h"
#include "core/rows/samples.h"

namespace flashloss::core {

struct RescaleCall {
  int64_t count = 0;
  int64_t classes = 1, plane = 1;  // the shape is (any, classes, plane)
  Values from, to;
  Values upstream;  // one value, or one for each sample
  IndexTargets targets;
  Guess guess;  // its `guessed` is always set
};

template <class Real>
class Rescaler {
 public:
  FLASHLOSS_INLINE explicit Rescaler(const RescaleCall& call)
      : call_(call),
        shared_((is_per_sample() ? 1 : call.upstream.load<double>(0)) / call.guess.guessed->value) {
  }

  FLASHLOSS_INLINE bool changes_nothing() const {
    return !is_per_sample() && shared_.wide == 1 && call_.from.data == call_.to.data;
  }

  // Rescales the N values from element `first` on. Those past the end are left alone.
  template <int N>
  FLASHLOSS_INLINE void operator()(int64_t first, Real* values) const {
    if (!is_per_sample() && multiply<N>(0, values)) return;
    const int64_t line = call_.plane == 1 ? first : first / call_.plane;
    int64_t batch = line / call_.classes, column = line - batch * call_.classes;
    int64_t place = first - line * call_.plane;
    if (call_.plane == 1 && column + N <= call_.classes && multiply<N>(batch, values)) return;
    for (int i = 0; i < N; ++i) {
      const int64_t sample = batch * call_.plane + place;
      if (first + i < call_.count && !multiply<1>(sample, values + i)) {
        values[i] = widely_multiplied(sample, values[i]);
      }
      if (++place < call_.plane) continue;
      place = 0;
      if (++column < call_.classes) continue;
      column = 0;
      ++batch;
    }
  }

 private:
  FLASHLOSS_INLINE bool is_per_sample() const { return call_.upstream.stride != 0; }

  // Returns false, and changes nothing, if Real cannot hold the sample's factor.
  template <int N>
  FLASHLOSS_INLINE bool multiply(int64_t sample, Real* values) const {
    using Limits = std::numeric_limits<Real>;
    const Real own = is_per_sample() ? call_.upstream.load<Real>(sample) : 1;
    const Real factor = own * shared_.as<Real>(), size = std::fabs(factor);
    if (own != 0 && !(size >= Limits::min() && size <= Limits::max())) return false;
    for (int i = 0; i < N; ++i) values[i] *= factor;
    return true;
  }

  // An ignored sample's gradient is 0 even if its upstream value is not finite.
  FLASHLOSS_INLINE Real widely_multiplied(int64_t sample, Real value) const {
    if (call_.targets && !call_.targets.at(sample).kept) return 0;
    const double own = is_per_sample() ? call_.upstream.load<double>(sample) : 1;
    return Real(value * (own * shared_.wide));
  }

  const RescaleCall& call_;
  const Constant shared_;
};

}  // namespace flashloss::core
