// Where a slice of a row gets q, the target's weight on each class. `at(begin)` gives the LoadQ of
// core/class_terms.h.
#pragma once

#include "core/class_terms.h"
#include "cuda/kernels/pack.cuh"

namespace flashloss::cuda {

struct EvenQSource {
  __device__ void prefetch(int, int) const {}
  __device__ core::EvenQ at(int) const { return {}; }
};

// From smoothing, probabilities and class weights.
template <class T, int kBatch>
class QSource {
  using Real = core::RealOf<T>;

 public:
  __device__ __forceinline__ QSource(const core::CrossEntropyCall& call, int64_t row, int64_t first,
                                     int count)
      : call_(call), first_(first), count_(count) {
    const core::Rows& rows = call.probabilities;
    if (!rows) return;
    const int64_t offset = rows.offset(call.samples, row) + first * rows.class_stride;
    probabilities_ = static_cast<char*>(rows.data) + offset * element_bytes();
  }

  // The probabilities then travel together with the batch's logits.
  __device__ __forceinline__ void prefetch(int begin, int step) const {
    if (!call_.probabilities || call_.probabilities.class_stride != 1) return;
    for (int b = 0; b < kBatch && begin < count_; ++b, begin += step) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(probabilities_ + begin * element_bytes()));
    }
  }

  __device__ __forceinline__ auto at(int begin) const {
    return [this, begin](auto& q) { load(begin, q); };
  }

 private:
  __device__ __forceinline__ int element_bytes() const {
    return sizeof(T) == 2 && call_.probabilities.dtype == core::Dtype::kFloat ? 4 : sizeof(T);
  }

  template <int N>
  __device__ __forceinline__ void load(int begin, Real (&q)[N]) const {
    if (call_.probabilities) {
      const int64_t stride = call_.probabilities.class_stride;
      if (element_bytes() == sizeof(T)) {
        load_as<T>(probabilities_, stride, begin, q);
      } else {
        load_as<Real>(probabilities_, stride, begin, q);
      }
      for (Real& value : q) value = core::smoothed<core::MathFor<T>>(call_, value);
    } else {
      for (Real& value : q) value = call_.smoothing_share.as<Real>();
    }
    if (call_.class_weight) {
      Real weights[N];
      load_as<Real>(static_cast<const Real*>(call_.class_weight) + call_.first_class + first_, 1,
                    begin, weights);
      for (int i = 0; i < N; ++i) q[i] *= weights[i];
    }
  }

  template <class U, int N>
  __device__ __forceinline__ void load_as(const void* data, int64_t stride, int begin,
                                          Real (&values)[N]) const {
    const Span<U, true> span{static_cast<U*>(const_cast<void*>(data)), count_, stride};
    if constexpr (N == 1) {
      values[0] = Real(span[begin]);
    } else {
#pragma unroll
      for (int i = 0; i < N; i += Pack<U>::kSize) span.load(begin + i).unpack(values + i);
    }
  }

  const core::CrossEntropyCall& call_;
  int64_t first_;
  int count_;
  const char* probabilities_ = nullptr;
};

}  // namespace flashloss::cuda
