// A short row of cross entropy in the registers of its team. All of it is in flight at once, and it
// is read only once. The arithmetic and its order are the Slice's, so the bits are too.
#pragma once

#include "cuda/losses/cross_entropy_slice.cuh"

namespace flashloss::cuda {

template <class T, Variant kVariant>
class HeldRow {
 public:
  using Slice = CrossEntropySlice<T, kVariant>;
  using Real = typename Slice::Real;
  using Summary = typename Slice::Summary;

  __device__ __forceinline__ HeldRow(const Slice& slice, AdjacentTeam team)
      : slice_(slice), begin_(team.rank() * kSize), step_(team.size * kSize) {
    for_each_batch([&](int batch, int begin) {
      load(slice.call.logits, begin, logits_[batch]);
      if constexpr (kHasProbabilities) load(slice.call.probabilities, begin, probabilities_[batch]);
    });
  }

  __device__ __forceinline__ T read_target(const RowTarget& target) const {
    return slice_.read_target({start_of(slice_.call.logits), slice_.count}, target);
  }

  // This thread's part.
  __device__ __forceinline__ Summary summarize() const {
    const CrossEntropyCall& call = slice_.call;
    Summary summary;
    for_each_batch([&](int batch, int begin) {
      summary.template raise_max<Slice::kBasic>(extreme_of<true>(logits_[batch]),
                                                call.rate.as<Real>());
      core::ClassSums<Real> sums{};
      slice_.for_each_pack(begin, step_, [&](int b, int) {
        Real x[kSize];
        logits_[batch][b].unpack(x);
        core::add_classes<Math, true>(call, x, summary.max, soft_targets(batch, b), sums);
      });
      summary.sums = summary.sums + sums;
    });
    return summary;
  }

  __device__ __forceinline__ void write(const core::RowGradient<Real>& terms,
                                        const RowTarget& target) {
    const int place = slice_.place_of(target);
    T* const gradient = start_of(slice_.call.written);
    for_each_batch([&](int batch, int begin) {
      slice_.for_each_pack(begin, step_, [&](int b, int at) {
        forget_unpacked(logits_[batch][b]);
        if constexpr (kHasProbabilities) forget_unpacked(probabilities_[batch][b]);
        Real x[kSize];
        logits_[batch][b].unpack(x);
        slice_.to_gradients(terms, place - at, soft_targets(batch, b), x);
        Pack<T>::of(x).store(gradient + at);
      });
    });
  }

 private:
  using Math = typename Slice::Math;
  static constexpr int kSize = Slice::kSize, kBatch = Slice::kBatch;
  static constexpr int kBatches = kPacksPerThread / kBatch;
  static constexpr bool kHasProbabilities = kVariant == Variant::kProbabilities;

  template <class Visit>
  __device__ __forceinline__ void for_each_batch(Visit visit) const {
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int begin = begin_ + batch * kBatch * step_;
      if (begin < slice_.count) visit(batch, begin);
    }
  }

  __device__ __forceinline__ T* start_of(const core::Rows& rows) const {
    return static_cast<T*>(rows.data) + slice_.row * rows.stride[0];
  }

  // Packs that would pass the end repeat the first, which leaves the maximum as it is.
  __device__ __forceinline__ void load(const core::Rows& rows, int begin,
                                       Pack<T> (&packs)[kBatch]) const {
    for (int b = 0; b < kBatch; ++b) {
      const int at = begin + b * step_;
      packs[b] = Pack<T>::load(start_of(rows) + (at < slice_.count ? at : begin));
    }
  }

  // Otherwise the compiler keeps the values that summarize() unpacked, in twice the registers.
  static __device__ __forceinline__ void forget_unpacked(Pack<T>& pack) {
    for (uint32_t& word : pack.word) asm volatile("" : "+r"(word));
  }

  __device__ __forceinline__ auto soft_targets(int batch, int b) const {
    if constexpr (kHasProbabilities) {
      return [=, this](Real(&soft)[kSize]) {
        probabilities_[batch][b].unpack(soft);
        for (Real& value : soft) value = core::smoothed<Math>(slice_.call, value);
      };
    } else {
      return typename Slice::SoftTargets().of_pack(b, 0);
    }
  }

  const Slice& slice_;
  const int begin_, step_;
  Pack<T> logits_[kBatches][kBatch], probabilities_[kBatches][kBatch];
};

}  // namespace flashloss::cuda
