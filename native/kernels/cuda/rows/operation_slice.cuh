// Makes a Slice, which the kernels of this folder take, from a row operation.
#pragma once

#include "core/rows/row_operation.h"
#include "cuda/rows/staged_slice.cuh"
#include "cuda/rows/streams.cuh"
#include "cuda/rows/walk.cuh"

namespace flashloss::cuda {

// The streams of a lean kernel, whose types are fixed, and of a general one.
template <class In, class Out>
struct TypedStreams {
  static constexpr bool kAnyLayout = false;
  static constexpr int kSize = kPackBytes / core::smaller(sizeof(In), sizeof(Out));
  static constexpr int kPacks = kLeanPacksInFlight * kPackBytes / (kSize * sizeof(In));
  using Input = TypedStream<In, kSize>;
  using Written = TypedStream<Out, kSize>;
};

template <class Real>
struct AnyStreams {
  static constexpr bool kAnyLayout = true;
  static constexpr int kSize = kPackBytes / sizeof(Real), kPacks = kGeneralPacksInFlight;
  using Input = AnyStream<Real, kSize>;
  using Written = Input;
};

template <class Operation, class Math, class Kinds>
struct OperationSlice
    : RowWalk<typename Operation::Call, Kinds::kSize,
              std::max(Kinds::kPacks / Operation::kInputs, 1), Kinds::kAnyLayout> {
  using Walk = typename OperationSlice::RowWalk;
  using Walk::call, Walk::row, Walk::first, Walk::count, Walk::kSize, Walk::kBatch;

  using Call = typename Operation::Call;
  using Real = typename Math::Real;
  using Summary = typename Operation::Summary;
  using Row = Operation;  // made from a row's summary; it has store_outputs()
  using RowSums = decltype(Summary::sums);
  static constexpr int kInputs = Operation::kInputs, kSoftmaxes = Operation::kSoftmaxes,
                       kSums = Operation::kSums;
  using Inputs = Streams<typename Kinds::Input, kInputs>;

  static constexpr bool kHasOutputs = Operation::kHasOutputs, kMayLearn = Operation::kMayLearn;
  // Sums that need no softmax are taken in the first walk.
  static constexpr bool kSumsAgain = kSoftmaxes > 0 && kSums > 0;
  static constexpr int kResidentBlocks = sizeof(Real) == 8 ? kResidentWideBlocks
                                         : Kinds::kAnyLayout || kSumsAgain
                                             ? kResidentBlocksWithOptions
                                             : kResidentLeanBlocks;

  // ---- Where the inputs are: in global memory, or staged in shared memory.

  __device__ __forceinline__ Inputs inputs() const {
    Inputs streams;
    for (int k = 0; k < kInputs; ++k)
      streams.each[k] = stream<typename Kinds::Input>(call.inputs[k]);
    return streams;
  }

#if __CUDA_ARCH__ >= 900
  // Every element is a whole number of 16-bit units, so one kind of copy serves all types.
  struct Staged {
    StagedSlice<uint16_t> copies[kInputs];
    Inputs sources;

    __device__ __forceinline__ void await(int end) {
      for (int k = 0; k < kInputs; ++k)
        copies[k].await(end * (sources.each[k].element_bytes() / 2));
    }
  };

  __device__ __forceinline__ Staged stage(char* shared, int slice_classes,
                                          StageBarriers* barriers) const {
    const Inputs sources = inputs();
    const auto copy = [&](int k) {
      const int bytes = sources.each[k].element_bytes();
      char* const room = shared;
      shared += slice_classes * bytes + kStagingSlackBytes;
      return StagedSlice<uint16_t>(
          {static_cast<uint16_t*>(sources.each[k].address(0)), count * (bytes / 2)}, room,
          barriers[k]);
    };
    return [&]<int... k>(std::integer_sequence<int, k...>) {
      return Staged{{copy(k)...}, sources};
    }(std::make_integer_sequence<int, kInputs>());
  }

  __device__ __forceinline__ Inputs inputs(const Staged& staged) const {
    Inputs streams;
    for (int k = 0; k < kInputs; ++k)
      streams.each[k] = staged.sources.each[k].at(staged.copies[k].data(), count);
    return streams;
  }
#endif

  // An operation meets its target as it walks, and needs no read of its own for it.
  __device__ __forceinline__ int read_target(const Inputs&, const RowTarget&) const { return 0; }
  static __device__ __forceinline__ void note_target(Summary&, int) {}

  // ---- The first reduction: this thread's share, and how shares and parts merge.

  template <class Team, class BeforeBatch>
  __device__ __forceinline__ Summary summarize(const Team& team, const Inputs& inputs,
                                               BeforeBatch before_batch) const {
    Summary summary;
    if constexpr (kSoftmaxes == 0) {
      summary.sums = own_sums(team, inputs, {}, before_batch, terms_of({call, row, {}, summary}));
    } else {
      this->walk_to_sum(
          team, before_batch,
          [&](int begin, int step) {
            const Batch batch(inputs, begin, step);
            Real scores[kBatch][kSoftmaxes][kSize];
            // A pack beyond the end repeats the first, which changes no maximum.
            for (int b = 0; b < kBatch; ++b)
              Operation::template scores<Math>(call, batch.classes(b, -1), scores[b]);
            add_scores(scores, summary, [&](auto add) {
              this->for_each_pack(begin, step, [&](int b, int) { add(b); });
            });
          },
          [&](int index) {
            Real scores[1][kSoftmaxes][1];
            Operation::template scores<Math>(call, class_at(inputs, index, -1), scores[0]);
            add_scores(scores, summary, [](auto add) { add(0); });
          });
    }
    return summary;
  }

  template <class Team>
  static __device__ __forceinline__ void merge_in_team(const Call& call, const Team& team,
                                                       Summary& summary) {
    if constexpr (kSoftmaxes == 0) {
      add_sums_in_team(team, summary.sums);
    } else {
      core::Sums<Real, kSoftmaxes> max;
      for (int k = 0; k < kSoftmaxes; ++k) max[k] = summary.softmax[k].max;
      max = team.reduce(max, [](auto a, const auto& b) {
        for (int k = 0; k < kSoftmaxes; ++k) a[k] = fmax(a[k], b[k]);
        return a;
      });
      core::Sums<Real, 2 * kSoftmaxes> sums;
      for (int k = 0; k < kSoftmaxes; ++k) {
        summary.softmax[k].raise_max(max[k], Operation::rate(call, k));
        sums[2 * k] = summary.softmax[k].maxima;
        sums[2 * k + 1] = summary.softmax[k].below_max;
      }
      sums = team.reduce(sums, Add{});
      for (int k = 0; k < kSoftmaxes; ++k)
        summary.softmax[k] = {max[k], sums[2 * k], sums[2 * k + 1]};
    }
  }

  static __device__ __forceinline__ void merge(const Call& call, Summary& summary,
                                               const Summary& other) {
    if constexpr (kSoftmaxes > 0) {
      for (int k = 0; k < kSoftmaxes; ++k)
        summary.softmax[k].merge(other.softmax[k], Operation::rate(call, k));
    }
    summary.sums = summary.sums + other.sums;
  }

  static __device__ __forceinline__ void merge_parts_in_team(const Call& call, AdjacentTeam team,
                                                             Summary& summary) {
    merge_in_team(call, team, summary);
  }

  // ---- The second reduction, which only a Slice with kSumsAgain needs.

  template <class Team>
  __device__ __forceinline__ RowSums sum(const Team& team, const Inputs& inputs,
                                         const RowTarget& target, const Summary& summary) const {
    RowSums sums = own_sums(team, inputs, target, NoWait{}, terms_of({call, row, target, summary}));
    add_sums_in_team(team, sums);
    return sums;
  }

  // Returns false, having done nothing, unless the operation can write early.
  template <class Team>
  __device__ __forceinline__ bool sum_and_write(const Team& team, const Inputs& inputs,
                                                const RowTarget& target, Summary summary,
                                                Real upstream, RowSums& sums) const {
    if constexpr (Operation::kMayWriteEarly) {
      const auto written = stream<typename Kinds::Written>(call.written);
      // A sum's walk has packs from the slice's start, so they must be aligned there.
      if (!Operation::can_write_early(call) || !written.is_aligned()) return false;
      summary.sums = {};
      Operation operation(call, row, target, summary);
      operation.take_upstream(upstream);
      sums = own_sums(team, inputs, target, NoWait{},
                      [&]<int N>(int at, const Classes<N>& x, auto& own) {
                        Real result[N];
                        operation.template add_terms_and_write<Math>(x, own, result);
                        store<false>(written, at, result);
                      });
      add_sums_in_team(team, sums);
    }
    return Operation::kMayWriteEarly;
  }

  static __device__ __forceinline__ bool early_write_stands(const RowSums& sums) {
    if constexpr (Operation::kMayWriteEarly) {
      return Operation::early_write_stands(sums);
    } else {
      return false;
    }
  }

  template <class Team>
  static __device__ __forceinline__ void add_sums_in_team(const Team& team, RowSums& sums) {
    core::Sums<Real, kSums> used;
    for (int k = 0; k < kSums; ++k) used[k] = sums[k];
    used = team.reduce(used, Add{});
    for (int k = 0; k < kSums; ++k) sums[k] = used[k];
  }

  // ---- The results.

  static __device__ __forceinline__ core::Totals finish(const Call& call, int64_t row,
                                                        const RowTarget& target,
                                                        const Summary& summary) {
    if constexpr (!kHasOutputs) summary_of_part<Summary>(call, row, 0) = summary;
    return Operation(call, row, target, summary).store_outputs();
  }

  // With kRereads, other rows are waiting in L2 for their next walk.
  template <bool kRereads = false, class Team>
  __device__ __forceinline__ void write(const Team& team, const Inputs& inputs,
                                        const RowTarget& target, Operation operation,
                                        Real upstream) const {
    operation.take_upstream(upstream);
    const auto written = stream<typename Kinds::Written>(call.written);
    const auto write = [&]<int N>(int at, const Classes<N>& x) {
      Real result[N];
      operation.template write<Math>(x, result);
      store<kRereads>(written, at, result);
    };
    const int place = this->place_of(target);
    this->walk_to_write(
        team, Walk::head_of(team, written),
        [&](int begin, int step) {
          const Batch batch(inputs, begin, step);
          this->for_each_pack(begin, step,
                              [&](int b, int at) { write(at, batch.classes(b, place - at)); });
        },
        [&](int index) { write(index, class_at(inputs, index, place)); });
  }

  template <class Team>
  __device__ __forceinline__ void write_zeros(const Team& team) const {
    const auto written = stream<typename Kinds::Written>(call.written);
    this->walk_to_write(
        team, Walk::head_of(team, written),
        [&](int begin, int step) {
          this->for_each_pack(begin, step,
                              [&](int, int at) { written.template store_pack<false>(at, {}); });
        },
        [&](int index) { written.set(index, 0); });
  }

 private:
  template <int N>
  using Classes = core::Classes<Real, kInputs, N>;

  // A batch of packs from every input.
  struct Batch {
    typename Kinds::Input::template Batch<kBatch> loaded[kInputs];

    __device__ __forceinline__ Batch(const Inputs& inputs, int begin, int step) {
#pragma unroll
      for (int k = 0; k < kInputs; ++k) inputs.each[k].load_batch(begin, step, loaded[k]);
    }

    // `place` is the target's, counted from the pack's start.
    __device__ __forceinline__ auto classes(int b, int place) const {
      Classes<kSize> x;
      for (int k = 0; k < kInputs; ++k) loaded[k].unpack(b, x.input[k]);
      for (int i = 0; i < kSize; ++i) x.is_target[i] = i == place;
      return x;
    }
  };

  static __device__ __forceinline__ auto class_at(const Inputs& inputs, int index, int place) {
    Classes<1> x;
    for (int k = 0; k < kInputs; ++k) x.input[k][0] = inputs.each[k].get(index);
    x.is_target[0] = index == place;
    return x;
  }

  template <class Stream>
  __device__ __forceinline__ Stream stream(const core::Rows& rows) const {
    return Stream::of(rows, rows.offset(call.samples, row), first, count);
  }

  // for_each(add) calls add(b) for each pack that counts.
  template <int kPacks, int kCount, int N, class ForEach>
  __device__ __forceinline__ void add_scores(const Real (&scores)[kPacks][kCount][N],
                                             Summary& summary, ForEach for_each) const {
    Real maxima[kCount] = {}, below_max[kCount] = {};
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      Real max = scores[0][k][0];
      for (int i = 1; i < kPacks * N; ++i) max = fmax(max, scores[i / N][k][i % N]);
      summary.softmax[k].raise_max(max, Operation::rate(call, k));
    }
    for_each([&](int b) {
      for (int k = 0; k < kCount; ++k) {
        for (int i = 0; i < N; ++i) {
          core::add_exponential<Math>(scores[b][k][i] - summary.softmax[k].max,
                                      Operation::rate(call, k), maxima[k], below_max[k]);
        }
      }
    });
    for (int k = 0; k < kCount; ++k) {
      summary.softmax[k].maxima += maxima[k];
      summary.softmax[k].below_max += below_max[k];
    }
  }

  // This thread's share of the sums. It calls add(a pack's start, its classes, the sums).
  template <class Team, class BeforeBatch, class AddTerms>
  __device__ __forceinline__ RowSums own_sums(const Team& team, const Inputs& inputs,
                                              const RowTarget& target, BeforeBatch before_batch,
                                              AddTerms add) const {
    core::Sums<Real, kSums> sums = {};
    const int place = this->place_of(target);
    this->walk_to_sum(
        team, before_batch,
        [&](int begin, int step) {
          const Batch batch(inputs, begin, step);
          this->for_each_pack(begin, step,
                              [&](int b, int at) { add(at, batch.classes(b, place - at), sums); });
        },
        [&](int index) { add(index, class_at(inputs, index, place), sums); });
    RowSums all = {};
    for (int k = 0; k < kSums; ++k) all[k] = sums[k];
    return all;
  }

  static __device__ __forceinline__ auto terms_of(const Operation& operation) {
    return [&](int, const auto& x, auto& sums) { operation.template add_terms<Math>(x, sums); };
  }

  // Of a pack, or of one class.
  template <bool kStreams, int N>
  static __device__ __forceinline__ void store(const typename Kinds::Written& written, int at,
                                               const Real (&result)[N]) {
    if constexpr (N == 1) {
      written.set(at, result[0]);
    } else {
      written.template store_pack<kStreams>(at, result);
    }
  }
};

}  // namespace flashloss::cuda
