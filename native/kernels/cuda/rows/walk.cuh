// How a team walks over a row, or over a slice of one. It knows nothing of what the row holds.
//
// The kernels of this folder take a RowSlice, which extends RowWalk with the work on the classes.
// OperationSlice makes one from any row operation.
#pragma once

#include <concepts>

#include "core/rows/row_call.h"
#include "cuda/base/grid_size.cuh"
#include "cuda/base/pack.cuh"
#include "cuda/reduce/block.cuh"

namespace flashloss::cuda {

using core::RowCut;
using core::RowTarget;
using core::TeamShape;

// Classes first to first + count of one row. A team with no row has an empty slice. A thread takes
// kSize neighbouring classes, a pack, and has kBatch packs in flight.
template <class CallType, int kPackClasses, int kBatchPacks, bool kAnyLayout>
struct RowWalk {
  using Call = CallType;
  static constexpr int kSize = kPackClasses, kBatch = kBatchPacks;

  const Call& call;
  int64_t row;
  int64_t first;
  int count;

  static __device__ __forceinline__ auto team_of(TeamShape shape) {
    if constexpr (kAnyLayout) {
      return Team{shape};
    } else {
      return AdjacentTeam{shape.size};
    }
  }

  template <class T>
  __device__ __forceinline__ Span<T, kAnyLayout> in(const core::Rows& rows) const {
    const int64_t stride = kAnyLayout ? rows.class_stride : 1;
    return {rows.row<T>(call.samples, row) + first * stride, count, stride};
  }

  // The target's place in the slice, or a number that no pack reaches.
  __device__ __forceinline__ int place_of(const RowTarget& target) const {
    return uint64_t(target.column - first) < uint64_t(count) ? int(target.column - first) : -1;
  }

  // The walk of a reduction: a class goes to the same thread wherever the row lies in memory. The
  // whole team calls before_batch(end) before it reads up to `end`. A batch's packs start at begin,
  // begin + step and so on.
  template <class Team, class BeforeBatch, class VisitBatch, class VisitEdge>
  __device__ __forceinline__ void walk_to_sum(const Team& team, BeforeBatch before_batch,
                                              VisitBatch visit_batch, VisitEdge visit_edge) const {
    const int step = team.size * kSize;
#pragma unroll 1
    for (int start = 0; start < count; start += kBatch * step) {
      before_batch(start + kBatch * step);
      const int begin = start + team.rank() * kSize;
      if (begin + kSize > count) continue;
      visit_batch(begin, step);
    }
    for_each_edge(team, 0, visit_edge);
  }

  // The walk of a write, whose packs start after `head` classes so that they are aligned. A thread
  // reads only the classes that it writes, so the result may take an input's memory.
  template <class Team, class VisitBatch, class VisitEdge>
  __device__ __forceinline__ void walk_to_write(const Team& team, int head, VisitBatch visit_batch,
                                                VisitEdge visit_edge) const {
    const int step = team.size * kSize;
#pragma unroll 1
    for (int begin = head + team.rank() * kSize; begin + kSize <= count; begin += kBatch * step) {
      visit_batch(begin, step);
    }
    for_each_edge(team, head, visit_edge);
  }

  // Calls visit(b, its first class) for each pack of a batch that lies within the slice.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(int begin, int step, Visit visit) const {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (b > 0 && begin + b * step + kSize > count) break;
      visit(b, begin + b * step);
    }
  }

  // The slice is `head` classes, then whole packs, then a tail. This visits the head and the tail.
  template <class Team, class Visit>
  __device__ __forceinline__ void for_each_edge(const Team& team, int head, Visit visit) const {
    const int in_packs = (count - head) & -kSize;
#pragma unroll 1
    for (int i = team.rank(); i < count - in_packs; i += team.size) {
      visit(i < head ? i : i + in_packs);
    }
  }

  // A large team's warps write whole cache lines.
  template <class Team, class Written>
  static __device__ __forceinline__ int head_of(const Team& team, const Written& written) {
    return written.head(team.size >= kLineBytes / 2 ? kLineBytes : kPackBytes);
  }
};

// For a walk whose inputs are all there.
struct NoWait {
  __device__ void operator()(int) const {}
};

// What the kernels ask of a slice. With kSumsAgain, they also ask for OperationSlice's second
// reduction, and on chip for stage().
template <class S>
concept RowSlice =
    requires(const S slice, const typename S::Call call, AdjacentTeam team, RowTarget target,
             typename S::Summary summary, const typename S::Row row, typename S::Real upstream) {
      S::kInputs + S::kResidentBlocks + S::kMayLearn + S::kHasOutputs + S::kSumsAgain;
      // This thread's share of the summary, and how shares and slices merge.
      { slice.summarize(team, slice.inputs(), NoWait{}) } -> std::same_as<typename S::Summary>;
      S::note_target(summary, slice.read_target(slice.inputs(), target));
      S::merge_in_team(call, team, summary);
      S::merge(call, summary, summary);
      S::merge_parts_in_team(call, team, summary);
      // From a whole row's summary to its outputs, and to its written classes.
      { typename S::Row(call, 0, target, summary).store_outputs() } -> std::same_as<core::Totals>;
      { S::finish(call, 0, target, summary) } -> std::same_as<core::Totals>;
      slice.write(team, slice.inputs(), target, row, upstream);
      slice.write_zeros(team);
    };

template <class Slice>
__device__ __forceinline__ Slice slice_at(const typename Slice::Call& call, int64_t row,
                                          const RowCut& cut, int index) {
  const int64_t first = int64_t(index) * cut.slice_classes;
  return {{call, row, first, int(core::smaller<int64_t>(cut.slice_classes, call.classes - first))}};
}

// Summarises from global memory. Unaligned rows take longer over a batch, so their next one starts
// early.
template <class Slice, class Team, class Inputs>
__device__ __forceinline__ auto summarize_from_memory(const Slice& slice, const Team& team,
                                                      const Inputs& inputs) {
  return slice.summarize(team, inputs, [&](int end) {
    if (!inputs.is_aligned())
      inputs.prefetch(end, Slice::kBatch * team.size * Slice::kSize, team.rank());
  });
}

// The lanes that merge a row's parts. Clusters and kernels apart use the same, for the same bits.
FLASHLOSS_INLINE int merging_lanes(int parts) {
  int lanes = 1;
  while (lanes < parts && lanes < kWarpThreads) lanes *= 2;
  return lanes;
}

template <class Slice, class LoadPart>
__device__ __forceinline__ typename Slice::Summary merge_parts(const typename Slice::Call& call,
                                                               AdjacentTeam team, int parts,
                                                               LoadPart load_part) {
  typename Slice::Summary summary;
  if (team.rank() < parts) summary = load_part(team.rank());
  for (int part = team.rank() + kWarpThreads; part < parts; part += kWarpThreads) {
    Slice::merge(call, summary, load_part(part));
  }
  Slice::merge_parts_in_team(call, team, summary);
  return summary;
}

template <class Summary>
__device__ __forceinline__ Summary& summary_of_part(const core::RowCall& call, int64_t row,
                                                    int part) {
  return static_cast<Summary*>(call.summaries)[part * call.samples.count + row];
}

}  // namespace flashloss::cuda
