// Cross entropy as a Slice of the row kernels. It is written out, not made from a row operation,
// because its summaries also merge across ranks and its variants are tuned to the instruction.
#pragma once

#include "core/losses/cross_entropy.h"
#include "cuda/losses/cross_entropy.h"
#include "cuda/losses/soft_target_source.cuh"
#include "cuda/rows/staged_slice.cuh"
#include "cuda/rows/walk.cuh"

namespace flashloss::cuda {

using core::RowSummary;

// What a kernel is compiled to handle. Each option costs instructions even when it is off.
enum class Variant {
  kBasic,          // class indices, and scores that are the logits themselves
  kSmoothed,       // that, and label smoothing without class weights
  kProbabilities,  // probability targets without class weights, and such scores
  kTransformed,    // what kSmoothed does, with any transform and with statistics
  kGeneral,        // everything, and the only one for strided rows and learned scales
};

inline Variant variant_for(const CrossEntropyCall& call) {
  const bool contiguous = call.logits.class_stride == 1 && call.written.class_stride == 1 &&
                          call.probabilities.class_stride == 1;
  if (call.scaling_options.is_learned()) return Variant::kGeneral;
  if (!contiguous || (call.has_soft_targets() && call.class_weight)) return Variant::kGeneral;
  if (call.probabilities)
    return call.scores_are_logits() ? Variant::kProbabilities : Variant::kGeneral;
  if (!call.scores_are_logits()) return Variant::kTransformed;
  return call.has_soft_targets() ? Variant::kSmoothed : Variant::kBasic;
}

// The first N of ClassSums.
template <class Real, int N>
struct FirstSums {
  Real sum[N];

  __device__ FirstSums operator+(FirstSums other) const {
    for (int i = 0; i < N; ++i) other.sum[i] += sum[i];
    return other;
  }
};

template <class T, Variant kVariant>
struct CrossEntropySlice
    : RowWalk<CrossEntropyCall, Pack<T>::kSize, kVariant == Variant::kGeneral ? 2 : 4,
              kVariant == Variant::kGeneral> {
  using Walk = typename CrossEntropySlice::RowWalk;
  using Walk::call, Walk::row, Walk::first, Walk::count, Walk::kSize, Walk::kBatch;

  static constexpr bool kBasic = kVariant == Variant::kBasic;
  static constexpr bool kScoresAreLogits = kVariant < Variant::kTransformed;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kLoadsSoftTargets = kGeneral || kVariant == Variant::kProbabilities;
  static constexpr bool kMayLearn = kGeneral, kHasOutputs = true, kSumsAgain = false;
  static constexpr int kInputs = 1;  // probabilities are not staged
  static constexpr int kResidentBlocks = kVariant <= Variant::kSmoothed ? kResidentLeanBlocks
                                         : sizeof(T) == 8 || kVariant == Variant::kProbabilities
                                             ? kResidentWideBlocks
                                             : kResidentBlocksWithOptions;
  using Real = core::RealOf<T>;
  using Math = core::MathFor<T>;
  using Summary = RowSummary<Real>;
  using Row = core::CrossEntropyRow<Math, kBasic>;
  using Elements = Span<T, kGeneral>;
  using SoftTargets = std::conditional_t<
      kLoadsSoftTargets, SoftTargetSource<T, kBatch, kGeneral>,
      PromisedSoftTargets<std::conditional_t<kBasic, core::NoSoftTargets, core::EvenSoftTargets>>>;

  __device__ __forceinline__ Elements inputs() const { return this->template in<T>(call.logits); }

#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ StagedSlice<T> stage(char* shared, int,
                                                  StageBarriers* barriers) const {
    return {{inputs().data, count}, shared, *barriers};
  }

  __device__ __forceinline__ Elements inputs(const StagedSlice<T>& staged) const {
    return {staged.data(), count};
  }
#endif

  // Unconverted, so that its load is not waited for until it is needed.
  __device__ __forceinline__ T read_target(Elements logits, const RowTarget& target) const {
    const int place = this->place_of(target);
    return place >= 0 ? logits[place] : T{};
  }

  static __device__ __forceinline__ void note_target(Summary& summary, T logit) {
    summary.target_logit = Real(logit);
  }

  template <class Team, class BeforeBatch>
  __device__ __forceinline__ Summary summarize(const Team& team, Elements logits,
                                               BeforeBatch before_batch) const {
    Summary summary;
    core::LeaderSearch<Real, int> search(call, team.rank() * kSize);
    SoftTargets soft(call, row, first, count);
    const auto raise_max = [&](Real x) {
      const Real score = core::Transformed<Math, kScoresAreLogits, 1>(call, {x}).score[0];
      summary.template raise_max<kBasic>(score, call.rate.template as<Real>());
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
    this->walk_to_sum(
        team,
        [&](int end) {
          before_batch(end);
          if (team.size == kBlockThreads)
            soft.prefetch(end, kBatch * team.size * kSize, team.rank());
        },
        [&](int begin, int step) {
          Pack<T> packs[kBatch];
          logits.load(begin, step, packs);
          soft.load_batch(begin, step);
          raise_max(kScoresAreLogits || call.slope.narrow >= 0 ? extreme_of<true>(packs)
                                                               : extreme_of<false>(packs));
          core::ClassSums<Real> sums{};
          this->for_each_pack(begin, step, [&](int b, int at) {
            Real x[kSize];
            packs[b].unpack(x);
            add(at, x, soft.of_pack(b, at), sums);
          });
          summary.sums = summary.sums + sums;
        },
        [&](int index) {
          const Real x[1] = {Real(logits[index])};
          raise_max(x[0]);
          add(index, x, soft.of_element(index), summary.sums);
        });
    if (!kScoresAreLogits && call.tracks_stats)
      summary.leader = search.leader(call.first_class + first);
    return summary;
  }

  // All but the target's logit, which every thread of the team has.
  template <class Team>
  static __device__ __forceinline__ void merge_in_team(const CrossEntropyCall& call,
                                                       const Team& team, Summary& summary) {
    summary.template raise_max<kBasic>(team.reduce(summary.max, Max{}), call.rate.as<Real>());
    FirstSums<Real, kBasic ? 2 : kScoresAreLogits ? 4 : 5> used;
    memcpy(&used, &summary.sums, sizeof(used));
    used = team.reduce(used, Add{});
    summary.sums = {};
    memcpy(&summary.sums, &used, sizeof(used));
    if (!kScoresAreLogits && call.tracks_stats) summary.leader = team.reduce(summary.leader, Add{});
  }

  static __device__ __forceinline__ void merge(const CrossEntropyCall& call, Summary& summary,
                                               const Summary& other) {
    summary.merge(other, call.rate.as<Real>());
  }

  static __device__ __forceinline__ void merge_parts_in_team(const CrossEntropyCall& call,
                                                             AdjacentTeam team, Summary& summary) {
    merge_in_team(call, team, summary);
    summary.target_logit = team.reduce(summary.target_logit, Add{});
  }

  static __device__ __forceinline__ core::Totals finish(const CrossEntropyCall& call, int64_t row,
                                                        const RowTarget& target, Summary summary) {
    if (call.known_parts == 0 && target.column >= 0) {  // the row was not read
      summary.target_logit =
          Real(call.logits.row<T>(call.samples, row)[target.column * call.logits.class_stride]);
    }
    return Row(call, row, target, summary).store_outputs();
  }

  // Turns N logits into their gradients. The target is at `place`, if that is among them.
  template <int N, class LoadSoft>
  __device__ __forceinline__ void to_gradients(const core::RowGradient<Real>& terms, int place,
                                               const LoadSoft& load_soft, Real (&x)[N]) const {
    core::to_gradients<Math, kScoresAreLogits>(call, terms, load_soft, x);
    if (unsigned(place) < N) [[unlikely]] {
      asm volatile("");  // a branch, where the compiler would select for every element
      for (int i = 0; i < N; ++i) x[i] = place == i ? terms.at_target : x[i];
    }
  }

  // Probabilities, like the rows of kRereads, are always waiting in L2 for their second walk.
  template <bool kRereads = false, class Team>
  __device__ __forceinline__ void write(const Team& team, Elements logits, const RowTarget& target,
                                        const Row& result, Real upstream) const {
    const core::RowGradient<Real> terms = result.gradient(upstream);
    const Elements gradient = this->template in<T>(call.written);
    const int place = this->place_of(target), head = Walk::head_of(team, gradient);
    SoftTargets soft(call, row, first, count);
    this->walk_to_write(
        team, head,
        [&](int begin, int step) {
          Pack<T> packs[kBatch];
          logits.load(begin, step, packs);
          soft.load_batch(begin, step);
          this->for_each_pack(begin, step, [&](int b, int at) {
            Real x[kSize];
            packs[b].unpack(x);
            to_gradients(terms, place - at, soft.of_pack(b, at), x);
            gradient.template store<kRereads || kLoadsSoftTargets>(at, Pack<T>::of(x));
          });
        },
        [&](int index) {
          Real x[1] = {Real(logits[index])};
          to_gradients(terms, place - index, soft.of_element(index), x);
          gradient[index] = T(x[0]);
        });
  }

  template <class Team>
  __device__ __forceinline__ void write_zeros(const Team& team) const {
    const Elements gradient = this->template in<T>(call.written);
    const int head = Walk::head_of(team, gradient);
#pragma unroll 2
    for (int at = head + team.rank() * kSize; at + kSize <= count; at += team.size * kSize) {
      gradient.store(at, Pack<T>{});
    }
    this->for_each_edge(team, head, [&](int index) { gradient[index] = T(Real(0)); });
  }
};

// Calls visit(Type<the call's CrossEntropySlice>). float64 is not worth kernels of its own.
template <class Visit>
void visit_variant(const CrossEntropyCall& call, Visit visit) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    const auto among = [&]<Variant... kVariants>() {
      const Variant wanted = sizeof...(kVariants) == 1 ? Variant::kGeneral : variant_for(call);
      ((wanted == kVariants ? visit(core::Type<CrossEntropySlice<T, kVariants>>{}) : void()), ...);
    };
    using enum Variant;
    if constexpr (std::is_same_v<T, double>) {
      among.template operator()<kGeneral>();
    } else {
      among.template operator()<kBasic, kSmoothed, kProbabilities, kTransformed, kGeneral>();
    }
  });
}

}  // namespace flashloss::cuda
