// Where a slice of a row gets its soft targets: the weight that smoothing and probabilities
// put on each class.
#pragma once

#include "core/losses/class_terms.h"
#include "cuda/base/pack.cuh"

namespace flashloss::cuda {

// Stands for a SoftTargetSource where the LoadSoft is one of core's promises.
template <class Promise>
struct PromisedSoftTargets {
  __device__ PromisedSoftTargets(auto&&...) {}
  __device__ void prefetch(int, int, int) const {}
  __device__ void load_batch(int, int) {}
  __device__ Promise of_pack(int, int) const { return {}; }
  __device__ Promise of_element(int) const { return {}; }
};

// From probabilities and smoothing. Only kGeneral takes strides, class weights or no probabilities.
template <class T, int kBatch, bool kGeneral>
class SoftTargetSource {
  using Real = core::RealOf<T>;
  static constexpr int kSize = Pack<T>::kSize;

 public:
  __device__ __forceinline__ SoftTargetSource(const core::CrossEntropyCall& call, int64_t row,
                                              int64_t first, int count)
      : call_(call), first_(first), count_(count) {
    const core::Rows& rows = call.probabilities;
    offset_ = has_probabilities() ? rows.offset(call.samples, row) + first * rows.class_stride : 0;
  }

  __device__ __forceinline__ void prefetch(int first, int length, int rank) const {
    visit_probabilities([&](auto span) { span.prefetch(first, length, rank); });
  }

  __device__ __forceinline__ void load_batch(int begin, int step) {
    visit_probabilities([&]<class U>(Span<U, kGeneral> span) {
      constexpr int kParts = kSize / Pack<U>::kSize;
      Pack<U> packs[kParts][kBatch];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        span.load(begin + part * Pack<U>::kSize, step, packs[part]);
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
#pragma unroll
        for (int b = 0; b < kBatch; ++b) packs[part][b].unpack(batch_[b] + part * Pack<U>::kSize);
      }
    });
  }

  // These give a LoadSoft: for the batch's pack `b`, which starts at `begin`, or for one class.
  __device__ __forceinline__ auto of_pack(int b, int begin) const {
    return [=, this](Real(&soft)[kSize]) {
      for (int i = 0; i < kSize; ++i) soft[i] = smoothed(batch_[b][i]);
      if (kGeneral && call_.class_weight) {
        Real weights[kSize];
        for (int i = 0; i < kSize; i += Pack<Real>::kSize) {
          class_weights().load(begin + i).unpack(weights + i);
        }
        for (int i = 0; i < kSize; ++i) soft[i] *= weights[i];
      }
    };
  }

  __device__ __forceinline__ auto of_element(int index) const {
    return [=, this](Real(&soft)[1]) {
      Real probability = 0;
      visit_probabilities([&](auto span) { probability = Real(span[index]); });
      soft[0] = smoothed(probability);
      if (kGeneral && call_.class_weight) soft[0] *= class_weights()[index];
    };
  }

 private:
  __device__ __forceinline__ bool has_probabilities() const {
    return !kGeneral || call_.probabilities;
  }

  __device__ __forceinline__ Real smoothed(Real probability) const {
    return core::smoothed<core::MathFor<T>>(call_, probability);
  }

  __device__ __forceinline__ Span<Real> class_weights() const {
    Real* const all = static_cast<Real*>(const_cast<void*>(call_.class_weight));
    return {all + call_.first_class + first_, count_};
  }

  template <class Visit>
  __device__ __forceinline__ void visit_probabilities(Visit visit) const {
    if (!has_probabilities()) return;
    const core::Rows& rows = call_.probabilities;
    if (sizeof(T) == 2 && rows.dtype == core::Dtype::kFloat) {
      visit(
          Span<Real, kGeneral>{static_cast<Real*>(rows.data) + offset_, count_, rows.class_stride});
    } else {
      visit(Span<T, kGeneral>{static_cast<T*>(rows.data) + offset_, count_, rows.class_stride});
    }
  }

  const core::CrossEntropyCall& call_;
  int64_t first_, offset_;
  int count_;
  Real batch_[kBatch][kSize] = {};
};

}  // namespace flashloss::cuda
