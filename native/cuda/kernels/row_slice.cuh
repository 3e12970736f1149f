// A team's two walks over a row, or over a slice of one: to summarise it, and to write its
// gradient.
#pragma once

#include "core/cross_entropy.h"
#include "cuda/kernels/cross_entropy.h"
#include "cuda/kernels/grid_size.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/soft_target_source.cuh"
#include "cuda/reduce/block.cuh"

namespace flashloss::cuda {

using core::RowSummary;
using core::RowTarget;

// What a kernel is compiled to handle. Each option costs instructions even when it is off.
enum class Variant {
  kBasic,          // class indices, and scores that are the logits themselves
  kSmoothed,       // that, and label smoothing without class weights
  kProbabilities,  // probability targets without class weights, and such scores
  kTransformed,    // what kSmoothed does, with any transform and with statistics
  kGeneral,        // everything, and the only one for strided rows and learned scales
};

inline Variant variant_for(const CrossEntropyCall& call) {
  const bool contiguous = call.logits.class_stride == 1 && call.gradient.class_stride == 1 &&
                          call.probabilities.class_stride == 1;
  if (call.scaling_options.is_learned()) return Variant::kGeneral;
  if (!contiguous || (call.has_soft_targets() && call.class_weight)) return Variant::kGeneral;
  if (call.probabilities)
    return call.scores_are_logits() ? Variant::kProbabilities : Variant::kGeneral;
  if (!call.scores_are_logits()) return Variant::kTransformed;
  return call.has_soft_targets() ? Variant::kSmoothed : Variant::kBasic;
}

// Calls visit(Type<T>, integral_constant<Variant>). float64 is not worth kernels of its own.
template <class Visit>
void visit_variant(const CrossEntropyCall& call, Visit visit) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T> type) {
    const auto among = [&]<Variant... kVariants>() {
      const Variant wanted = sizeof...(kVariants) == 1 ? Variant::kGeneral : variant_for(call);
      ((wanted == kVariants ? visit(type, std::integral_constant<Variant, kVariants>{}) : void()),
       ...);
    };
    using enum Variant;
    if constexpr (std::is_same_v<T, double>) {
      among.template operator()<kGeneral>();
    } else {
      among.template operator()<kBasic, kSmoothed, kProbabilities, kTransformed, kGeneral>();
    }
  });
}

template <class T, Variant kVariant>
inline constexpr int kResidentBlocks =
    kVariant <= Variant::kSmoothed                          ? kResidentLeanBlocks
    : sizeof(T) == 8 || kVariant == Variant::kProbabilities ? kResidentWideBlocks
                                                            : kResidentBlocksWithOptions;

template <class Real>
struct ExponentialSums {
  Real maxima, below_max;

  __device__ ExponentialSums operator+(const ExponentialSums& other) const {
    return {maxima + other.maxima, below_max + other.below_max};
  }
};

// Merges the summaries of a team's threads, but for the target's logit.
template <bool kBasic, class Real, class Team>
__device__ __forceinline__ void merge_in_team(const CrossEntropyCall& call, const Team& team,
                                              RowSummary<Real>& summary) {
  summary.template raise_max<kBasic>(team.reduce(summary.max, Max{}), call.rate.as<Real>());
  core::ClassSums<Real>& sums = summary.sums;
  if constexpr (kBasic) {
    const auto merged = team.reduce(ExponentialSums<Real>{sums.maxima, sums.below_max}, Add{});
    sums = {merged.maxima, merged.below_max};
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

template <bool kBasic, class Real, class LoadPart>
__device__ __forceinline__ RowSummary<Real> merge_parts(const CrossEntropyCall& call,
                                                        AdjacentTeam team, int parts,
                                                        LoadPart load_part) {
  RowSummary<Real> summary;
  if (team.rank() < parts) summary = load_part(team.rank());
  for (int part = team.rank() + kWarpThreads; part < parts; part += kWarpThreads) {
    summary.merge(load_part(part), call.rate.as<Real>());
  }
  merge_in_team<kBasic>(call, team, summary);
  summary.target_logit = team.reduce(summary.target_logit, Add{});
  return summary;
}

// Classes first to first + count of one row. A team with no row has an empty slice.
template <class T, Variant kVariant>
struct RowSlice {
  static constexpr bool kBasic = kVariant == Variant::kBasic;
  static constexpr bool kScoresAreLogits = kVariant < Variant::kTransformed;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  using Row = core::CrossEntropyRow<Math, kBasic>;
  using Elements = Span<T, kGeneral>;
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr bool kLoadsSoftTargets = kGeneral || kVariant == Variant::kProbabilities;
  static constexpr int kBatch = kGeneral ? 2 : 4;
  using SoftTargets = std::conditional_t<
      kLoadsSoftTargets, SoftTargetSource<T, kBatch, kGeneral>,
      PromisedSoftTargets<std::conditional_t<kBasic, core::NoSoftTargets, core::EvenSoftTargets>>>;

  const CrossEntropyCall& call;
  int64_t row;
  int64_t first;
  int count;

  static __device__ __forceinline__ auto team_of(TeamShape shape) {
    if constexpr (kGeneral) {
      return Team{shape};
    } else {
      return AdjacentTeam{shape.size};
    }
  }

  static __device__ __forceinline__ RowSlice at(const CrossEntropyCall& call, int64_t row,
                                                const RowCut& cut, int slice) {
    const int64_t first = int64_t(slice) * cut.slice_classes;
    return {call, row, first, int(core::smaller<int64_t>(cut.slice_classes, call.classes - first))};
  }

  template <class U = T>
  __device__ __forceinline__ Span<U, kGeneral> in(const core::Rows& rows) const {
    const int64_t stride = kGeneral ? rows.class_stride : 1;
    return {rows.row<U>(call.samples, row) + first * stride, count, stride};
  }

  // Unconverted, so that its load is not waited for until it is needed.
  __device__ __forceinline__ T target_logit(Elements logits, const RowTarget& target) const {
    const int place = place_of(target);
    return place >= 0 ? logits[place] : T{};
  }

  // This thread's share. A class goes to the same thread wherever the row lies in memory.
  // The whole team calls `before_batch(end)` before it reads up to `end`.
  template <class Team, class BeforeBatch>
  __device__ __forceinline__ RowSummary<Real> summarize(const Team& team, Elements logits,
                                                        BeforeBatch before_batch) const {
    RowSummary<Real> summary;
    core::LeaderSearch<Real, int> search(call, team.rank() * kSize);
    SoftTargets soft(call, row, first, count);
    const auto raise_max = [&](Real x) {
      const Real score = core::Transformed<Math, kScoresAreLogits, 1>(call, {x}).score[0];
      summary.template raise_max<kBasic>(score, call.rate.as<Real>());
    };
    const auto add = [&]<int N>(int begin, const Real(&x)[N], const auto& load_soft,
                                core::ClassSums<Real>& sums) {
      if (!kScoresAreLogits && call.tracks_stats) {
        for (int i = 0; i < N; ++i) search.consider(x[i], begin + i);
      }
      core::add_classes<Math, kScoresAreLogits>(
          call, core::Transformed<Math, kScoresAreLogits, N>(call, x).score, summary.max, load_soft,
          sums);
    };
    const int step = team.size * kSize;
#pragma unroll 1
    for (int start = 0; start < count; start += kBatch * step) {
      before_batch(start + kBatch * step);
      if (team.size == kBlockThreads)
        soft.prefetch(start + kBatch * step, kBatch * step, team.rank());
      const int begin = start + team.rank() * kSize;
      if (begin + kSize > count) continue;
      Pack<T> packs[kBatch];
      logits.load(begin, step, packs);
      soft.load_batch(begin, step);
      raise_max(kScoresAreLogits || call.slope.narrow >= 0 ? extreme_of<true>(packs)
                                                           : extreme_of<false>(packs));
      core::ClassSums<Real> sums{};
      for_each_pack(begin, step, packs,
                    [&](int b, int at, Real(&x)[kSize]) { add(at, x, soft.of_pack(b, at), sums); });
      summary.sums = summary.sums + sums;
    }
    for_each_edge(team, 0, [&](int index) {
      const Real x[1] = {Real(logits[index])};
      raise_max(x[0]);
      add(index, x, soft.of_element(index), summary.sums);
    });
    if (!kScoresAreLogits && call.tracks_stats)
      summary.leader = search.leader(call.first_class + first);
    return summary;
  }

  // From global memory. Unaligned rows take longer over a batch, so their next one starts early.
  template <class Team>
  __device__ __forceinline__ RowSummary<Real> summarize(const Team& team, Elements logits) const {
    return summarize(team, logits, [&](int end) {
      if (misalignment(logits.data)) logits.prefetch(end, kBatch * team.size * kSize, team.rank());
    });
  }

  // A thread reads only the elements that it writes when the gradient takes the logits' memory.
  // With kRereads, other rows are waiting in L2 for their second walk, as probabilities always are.
  template <bool kRereads = false, class Team>
  __device__ __forceinline__ void write_gradient(const Team& team, Elements logits,
                                                 const RowTarget& target,
                                                 const core::RowGradient<Real>& terms) const {
    const Elements gradient = in(call.gradient);
    const int place = place_of(target), head = head_of(team, gradient);
    SoftTargets soft(call, row, first, count);
    const auto convert = [&]<int N>(int begin, Real(&x)[N], const auto& load_soft) {
      core::to_gradients<Math, kScoresAreLogits>(call, terms, load_soft, x);
      if (unsigned(place - begin) < N) [[unlikely]] {
        asm volatile("");  // a branch, where the compiler would select for every element
        for (int i = 0; i < N; ++i) x[i] = place - begin == i ? terms.at_target : x[i];
      }
    };
    const int step = team.size * kSize;
#pragma unroll 1
    for (int begin = head + team.rank() * kSize; begin + kSize <= count; begin += kBatch * step) {
      Pack<T> packs[kBatch];
      logits.load(begin, step, packs);
      soft.load_batch(begin, step);
      for_each_pack(begin, step, packs, [&](int b, int at, Real(&x)[kSize]) {
        convert(at, x, soft.of_pack(b, at));
        gradient.template store<kRereads || kLoadsSoftTargets>(at, Pack<T>::of(x));
      });
    }
    for_each_edge(team, head, [&](int index) {
      Real x[1] = {Real(logits[index])};
      convert(index, x, soft.of_element(index));
      gradient[index] = T(x[0]);
    });
  }

  template <class Team>
  __device__ __forceinline__ void write_zeros(const Team& team) const {
    const Elements gradient = in(call.gradient);
    const int head = head_of(team, gradient);
#pragma unroll 2
    for (int at = head + team.rank() * kSize; at + kSize <= count; at += team.size * kSize) {
      gradient.store(at, Pack<T>{});
    }
    for_each_edge(team, head, [&](int index) { gradient[index] = T(Real(0)); });
  }

 private:
  // The target's place in the slice, or a number that no pack reaches.
  __device__ __forceinline__ int place_of(const RowTarget& target) const {
    return uint64_t(target.column - first) < uint64_t(count) ? int(target.column - first) : -1;
  }

  // A large team's warps write whole cache lines.
  template <class Team>
  static __device__ __forceinline__ int head_of(const Team& team, Elements gradient) {
    return gradient.head(team.size >= kLineBytes / 2 ? kLineBytes : kPackBytes);
  }

  // The slice is `head` elements, then whole packs, then a tail. This walks a batch of the packs.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(int begin, int step, const Pack<T> (&packs)[kBatch],
                                                Visit visit) const {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (b > 0 && begin + b * step + kSize > count) break;
      Real x[kSize];
      packs[b].unpack(x);
      visit(b, begin + b * step, x);
    }
  }

  // The head and the tail, an element at a time.
  template <class Team, class Visit>
  __device__ __forceinline__ void for_each_edge(const Team& team, int head, Visit visit) const {
    const int in_packs = (count - head) & -kSize;
#pragma unroll 1
    for (int i = team.rank(); i < count - in_packs; i += team.size) {
      visit(i < head ? i : i + in_packs);
    }
  }
};

}  // namespace flashloss::cuda
