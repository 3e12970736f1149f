// A team's two walks over a row, or over a slice of one: to summarise it, and to write its
// gradient.
#pragma once

#include "core/cross_entropy.h"
#include "cuda/kernels/grid_size.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/reduce/block.cuh"

namespace flashloss::cuda {

using core::CrossEntropyCall;
using core::RowSummary;
using core::RowTarget;

// Calls visit(Type<T>, bool_constant<kPlain>). float64 is not worth a plain kernel of its own.
template <class Visit>
void visit_variant(const CrossEntropyCall& call, Visit visit) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T> type) {
    if constexpr (!std::is_same_v<T, double>) {
      if (call.is_plain()) return visit(type, std::true_type{});
    }
    visit(type, std::false_type{});
  });
}

// The blocks that share a multiprocessor, which sets each thread's registers.
template <class T, bool kPlain>
inline constexpr int kResidentBlocks = kPlain           ? 4
                                       : sizeof(T) == 8 ? 2
                                                        : 3;

template <class Real>
struct TiesAndRest {
  Real ties, rest;

  __device__ TiesAndRest operator+(const TiesAndRest& other) const {
    return {ties + other.ties, rest + other.rest};
  }
};

// Merges the summaries of a team's threads, but for the target's logit.
template <bool kPlain, class Real, class Team>
__device__ __forceinline__ void merge_in_team(const CrossEntropyCall& call, const Team& team,
                                              RowSummary<Real>& summary) {
  summary.template raise_max<kPlain>(team.reduce(summary.max, Max{}), call.rate.as<Real>());
  core::ClassSums<Real>& sums = summary.sums;
  if constexpr (kPlain) {
    const auto merged = team.reduce(TiesAndRest<Real>{sums.ties, sums.rest}, Add{});
    sums = {merged.ties, merged.rest};
  } else {
    sums = team.reduce(sums, Add{});
    if (call.tracks_stats) summary.leader = team.reduce(summary.leader, Add{});
  }
}

// The lanes that merge a row's parts. Clusters and kernels apart use the same, for the same bits.
FLASHLOSS_INLINE int merging_lanes(int parts) {
  int lanes = 1;
  while (lanes < parts && lanes < kWarpThreads) lanes *= 2;
  return lanes;
}

template <bool kPlain, class Real, class LoadPart>
__device__ __forceinline__ RowSummary<Real> merge_parts(const CrossEntropyCall& call,
                                                        AdjacentTeam team, int parts,
                                                        LoadPart load_part) {
  RowSummary<Real> summary;
  if (team.rank() < parts) summary = load_part(team.rank());
  for (int part = team.rank() + kWarpThreads; part < parts; part += kWarpThreads) {
    summary.merge(load_part(part), call.rate.as<Real>());
  }
  merge_in_team<kPlain>(call, team, summary);
  summary.target_logit = team.reduce(summary.target_logit, Add{});
  return summary;
}

// Classes first to first + count of one row. A team with no row has an empty slice.
template <class T, bool kPlain>
struct RowSlice {
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  using Row = core::CrossEntropyRow<Math, kPlain>;
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kBatch = kPlain ? 4 : 2;

  const CrossEntropyCall& call;
  int64_t row;
  int64_t first;
  int count;

  static __device__ __forceinline__ RowSlice at(const CrossEntropyCall& call, int64_t row,
                                                const RowCut& cut, int slice) {
    const int64_t first = int64_t(slice) * cut.slice_classes;
    return {call, row, first, int(core::smaller<int64_t>(cut.slice_classes, call.classes - first))};
  }

  template <class U = T>
  __device__ __forceinline__ Span<U> in(const core::Rows& rows) const {
    return {rows.row<U>(call.samples, row) + first * rows.class_stride, rows.class_stride, count};
  }

  // The target's place in the slice, or a number that no pack reaches.
  __device__ __forceinline__ int place_of(const RowTarget& target) const {
    return uint64_t(target.column - first) < uint64_t(count) ? int(target.column - first) : -1024;
  }

  __device__ __forceinline__ Real target_logit(Span<T> logits, const RowTarget& target) const {
    const int place = place_of(target);
    return place >= 0 ? Real(logits.data[place * logits.stride]) : 0;
  }

  // This thread's share. A class goes to the same thread wherever the row lies in memory.
  // `await(end)` returns once the elements before `end` can be read.
  template <class Team, class Await>
  __device__ __forceinline__ RowSummary<Real> summarize(const Team& team, Span<T> logits,
                                                        Await await) const {
    RowSummary<Real> summary;
    core::LeaderSearch<Real, int> search(call, team.rank() * kSize);
    const QSource q_source(*this);
    const auto before_batch = [&](int begin, int step) {
      q_source.prefetch(begin, step);
      await(begin + (kBatch - 1) * step + 2 * kSize);
    };
    for_each_pack(team, logits, 0, before_batch, [&](int begin, Real(&x)[kSize]) {
      core::Transformed<Math, kPlain, kSize> transformed(call, x);
      auto& u = transformed.u;
      const int valid = count - begin;
      if (valid < kSize) {
        for (int i = 1; i < kSize; ++i) u[i] = i < valid ? u[i] : Real(-core::kInfinity);
      }
      if (!kPlain && call.tracks_stats) {
        for (int i = 0; i < kSize; ++i) {
          if (i < valid) search.consider(x[i], begin + i);
        }
      }
      Real top = u[0];
      for (int i = 1; i < kSize; ++i) top = fmax(top, u[i]);
      summary.template raise_max<kPlain>(top, call.rate.as<Real>());
      core::ClassSums<Real> sums{};
      core::add_classes<Math, kPlain>(
          call, u, summary.max, [&](auto& q) { q_source.load(begin, q); }, sums);
      summary.sums = summary.sums + sums;
    });
    if (!kPlain && call.tracks_stats) summary.leader = search.leader(call.first_class + first);
    return summary;
  }

  template <class Team>
  __device__ __forceinline__ RowSummary<Real> summarize(const Team& team, Span<T> logits) const {
    return summarize(team, logits, [](int) {});
  }

  // A thread reads only the elements that it writes when the gradient takes the logits' memory.
  template <class Team>
  __device__ __forceinline__ void write_gradient(const Team& team, Span<T> logits,
                                                 const RowTarget& target,
                                                 const core::RowGradient<Real>& terms) const {
    const Span<T> gradient = in(call.gradient);
    const int place = place_of(target);
    const QSource q_source(*this);
    const auto before_batch = [&](int begin, int step) { q_source.prefetch(begin, step); };
    for_each_pack(team, logits, origin_of(team, gradient), before_batch,
                  [&](int begin, Real(&x)[kSize]) {
                    core::to_gradients<Math, kPlain>(
                        call, terms, [&](auto& q) { q_source.load(begin, q); }, x);
                    if (unsigned(place - begin) < kSize) {
                      for (int i = 0; i < kSize; ++i) {
                        x[i] = place - begin == i ? terms.at_target : x[i];
                      }
                    }
                    gradient.store(begin, Pack<T>::of(x));
                  });
  }

  template <class Team>
  __device__ __forceinline__ void write_zeros(const Team& team) const {
    const Span<T> gradient = in(call.gradient);
    for (int begin = origin_of(team, gradient) + team.rank() * kSize; begin < count;
         begin += team.size * kSize) {
      gradient.store(begin, Pack<T>{});
    }
  }

 private:
  // The target's weight on each class, from smoothing, probabilities and class weights.
  class QSource {
   public:
    __device__ __forceinline__ explicit QSource(const RowSlice& slice) : slice_(slice) {
      const core::Rows& rows = slice.call.probabilities;
      if (kPlain || !rows) return;
      probabilities_ = is_wide() ? static_cast<void*>(slice.in<Real>(rows).data)
                                 : static_cast<void*>(slice.in<T>(rows).data);
    }

    __device__ __forceinline__ void prefetch(int begin, int step) const {
      if (kPlain || !probabilities_) return;
      const int64_t bytes = slice_.call.probabilities.class_stride * (is_wide() ? 4 : sizeof(T));
      for (int b = 0; b < kBatch; ++b, begin += step) {
        if (unsigned(begin) >= unsigned(slice_.count)) continue;
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(static_cast<char*>(probabilities_) + begin * bytes));
      }
    }

    __device__ __forceinline__ void load(int begin, Real (&q)[kSize]) const {
      const CrossEntropyCall& call = slice_.call;
      if (probabilities_) {
        const int64_t stride = call.probabilities.class_stride;
        if (is_wide()) {
          load_as<Real>(probabilities_, stride, begin, q);
        } else {
          load_as<T>(probabilities_, stride, begin, q);
        }
        for (Real& value : q) value = core::smoothed<Math>(call, value);
      } else {
        for (Real& value : q) value = call.smoothing_share.as<Real>();
      }
      if (call.class_weight) {
        Real weights[kSize];
        load_as<Real>(static_cast<const Real*>(call.class_weight) + call.first_class + slice_.first,
                      1, begin, weights);
        for (int i = 0; i < kSize; ++i) q[i] *= weights[i];
      }
      const int valid = slice_.count - begin;
      if (valid < kSize) {
        for (int i = 1; i < kSize; ++i) q[i] = i < valid ? q[i] : 0;
      }
    }

   private:
    __device__ __forceinline__ bool is_wide() const {
      return sizeof(T) == 2 && slice_.call.probabilities.dtype == core::Dtype::kFloat;
    }

    template <class U>
    __device__ __forceinline__ void load_as(const void* data, int64_t stride, int begin,
                                            Real (&values)[kSize]) const {
      const Span<U> span{static_cast<U*>(const_cast<void*>(data)), stride, slice_.count};
#pragma unroll
      for (int i = 0; i < kSize; i += Pack<U>::kSize) span.load(begin + i).unpack(values + i);
    }

    const RowSlice& slice_;
    void* probabilities_ = nullptr;
  };

  // A large team's warps write whole cache lines.
  template <class Team>
  static __device__ __forceinline__ int origin_of(const Team& team, Span<T> gradient) {
    return team.size == kBlockThreads ? gradient.template aligned_origin<128>()
                                      : gradient.template aligned_origin<kPackBytes>();
  }

  template <class Team, class BeforeBatch, class Visit>
  __device__ __forceinline__ void for_each_pack(const Team& team, Span<T> logits, int origin,
                                                BeforeBatch before_batch, Visit visit) const {
    const int step = team.size * kSize;
#pragma unroll 1
    for (int begin = origin + team.rank() * kSize; begin < count; begin += kBatch * step) {
      before_batch(begin, step);
      Pack<T> packs[kBatch];
      logits.load(begin, step, packs);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (begin + b * step >= count) break;
        Real x[kSize];
        packs[b].unpack(x);
        visit(begin + b * step, x);
      }
    }
  }
};

}  // namespace flashloss::cuda
