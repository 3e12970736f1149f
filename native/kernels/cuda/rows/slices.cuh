// A row's work in steps, each of which streams: summarise slices of rows, merge the summaries into
// outputs, and write rows from the merged summaries. Only these kernels take a scale or a
// temperature that lies in the device's memory.
#pragma once

#include "cuda/reduce/grid.cuh"
#include "cuda/rows/learned_scaling.cuh"
#include "cuda/rows/walk.cuh"

namespace flashloss::cuda::rows {

inline int64_t count_pieces(const core::RowCall& call, const RowCut& cut) {
  return core::divide_up(call.samples.count, cut.team.per_block) * cut.slices;
}

// Calls visit(slice, its index) in every thread. Beyond the last row, the slice is empty.
template <class Slice, class Visit>
__device__ __forceinline__ void for_each_slice(const typename Slice::Call& call, const RowCut& cut,
                                               Visit visit) {
  for (int64_t piece = blockIdx.x;; piece += gridDim.x) {
    const int64_t group = piece / cut.slices;
    if (group * cut.team.per_block >= call.samples.count) return;
    const int index = int(piece - group * cut.slices);
    Slice slice = slice_at<Slice>(
        call, group * cut.team.per_block + Slice::team_of(cut.team).index(), cut, index);
    if (slice.row >= call.samples.count) slice.count = 0;
    visit(slice, index);
    // Spares a block that has only one piece the division.
    if (piece + gridDim.x >= call.samples.count * cut.slices) return;
  }
}

// A block takes a run of a row's slices, so that one's loads can start before the last one's
// reduction. `runs` cuts the rows into those.
template <class Slice>
__global__ void __launch_bounds__(kBlockThreads, Slice::kResidentBlocks)
    summarize_slices(const __grid_constant__ typename Slice::Call given, RowCut cut, RowCut runs,
                     int run_length) {
  const auto& call = with_scaling_loaded<Slice::kMayLearn>(given);
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, runs, [&](const Slice& run, int run_index) {
    const bool has_row = run.row < call.samples.count;  // which may be empty, in a shard
    const RowTarget target = has_row ? RowTarget(call, run.row) : RowTarget();
    const auto run_inputs = run.inputs();
    const int first = run_index * run_length, end = min(first + run_length, cut.slices);
#pragma unroll 1
    for (int index = first, done = 0; index < end; ++index, done += cut.slice_classes) {
      const Slice slice{{call, run.row, run.first + done,
                         target.label.kept ? min(cut.slice_classes, run.count - done) : 0}};
      const auto inputs = run_inputs.part(done, slice.count);
      const auto at_target = slice.read_target(inputs, target);
      auto summary = summarize_from_memory(slice, team, inputs);
      if (target.label.kept)
        run_inputs.prefetch(done + slice.count, Slice::kBatch * team.size * Slice::kSize,
                            team.rank());
      Slice::merge_in_team(call, team, summary);
      Slice::note_target(summary, at_target);
      if (has_row && team.rank() == 0)
        summary_of_part<typename Slice::Summary>(call, run.row, index) = summary;
    }
  });
}

// The second reduction, which adds its sums to the slices' summaries.
template <class Slice>
__global__ void __launch_bounds__(kBlockThreads, Slice::kResidentBlocks)
    sum_slices(const __grid_constant__ typename Slice::Call given, RowCut cut) {
  using Summary = typename Slice::Summary;
  const auto& call = with_scaling_loaded<Slice::kMayLearn>(given);
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, cut, [&](Slice slice, int index) {
    const RowTarget target = slice.count > 0 ? RowTarget(call, slice.row) : RowTarget();
    const bool is_kept = target.label.kept;
    if (!is_kept) slice.count = 0;
    const auto sums =
        slice.sum(team, slice.inputs(), target,
                  is_kept ? call.template known_summary<Summary>(slice.row) : Summary());
    if (is_kept && team.rank() == 0) summary_of_part<Summary>(call, slice.row, index).sums = sums;
  });
}

template <class Slice, bool kLearned>
__global__ void __launch_bounds__(kBlockThreads)
    finish_rows(const __grid_constant__ typename Slice::Call given, GridScratch scratch) {
  using Summary = typename Slice::Summary;
  const auto& call = with_scaling_loaded<kLearned>(given);
  const AdjacentTeam team{merging_lanes(call.known_parts)};
  const int per_block = kBlockThreads / team.size;
  core::Totals totals;
  for (int64_t first_row = int64_t(blockIdx.x) * per_block; first_row < call.samples.count;
       first_row += int64_t(gridDim.x) * per_block) {
    const int64_t row = first_row + team.index();
    const bool has_row = row < call.samples.count;
    const RowTarget target = has_row ? RowTarget(call, row) : RowTarget();
    Summary summary = merge_parts<Slice>(call, team, has_row ? call.known_parts : 0, [&](int part) {
      return call.template known_summary<Summary>(row, part);
    });
    if constexpr (Slice::kSumsAgain) Slice::add_sums_in_team(team, summary.sums);
    if (!has_row || team.rank() != 0) continue;
    totals = totals + Slice::finish(call, row, target, summary);
  }
  if (call.reduces_loss()) {
    grid_sum(totals, scratch, [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

template <class Slice>
__global__ void __launch_bounds__(kBlockThreads, Slice::kResidentBlocks)
    write_slices(const __grid_constant__ typename Slice::Call given, RowCut cut,
                 core::UpstreamHistory* histories) {
  const auto& call = with_scaling_loaded<Slice::kMayLearn>(given);
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, histories);
  if (!call.writes_rows()) return;
  const typename Slice::Real upstream = call.shared_upstream();
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, cut, [&](Slice slice, int) {
    if (slice.count == 0) return;
    slice.row = call.samples.count - 1 - slice.row;  // the last step left the last rows in L2
    const auto summary = call.template known_summary<typename Slice::Summary>(slice.row);
    const RowTarget target(call, slice.row);
    if (!target.label.kept) return slice.write_zeros(team);
    slice.write(team, slice.inputs(), target, typename Slice::Row(call, slice.row, target, summary),
                upstream);
  });
}

// Writes a summary of each slice into call.summaries.
template <RowSlice Slice>
void launch_summarize_slices(const Launch& launch, const typename Slice::Call& call, RowCut cut) {
  const bool plenty =
      count_pieces(call, cut) >= launch.multiprocessors * kFewestSlicesPerMultiprocessor;
  const int run_length = plenty ? kSlicesPerRun : 1;
  const RowCut runs{cut.team, int(core::divide_up(cut.slices, run_length)),
                    cut.slice_classes * run_length};
  summarize_slices<Slice><<<full_grid(count_pieces(call, runs)), kBlockThreads, 0, launch.stream>>>(
      call, cut, runs, run_length);
}

// Completes those, from call.known_summaries once they are merged into one part.
template <class Slice>
void launch_sum_slices(const Launch& launch, const typename Slice::Call& call, RowCut cut) {
  sum_slices<Slice>
      <<<full_grid(count_pieces(call, cut)), kBlockThreads, 0, launch.stream>>>(call, cut);
}

// Merges call.known_summaries, and writes the outputs.
template <class Slice>
void launch_finish_rows(const Launch& launch, const typename Slice::Call& call) {
  auto kernel = finish_rows<Slice, false>;
  if constexpr (Slice::kMayLearn) {
    if (call.scaling_options.is_learned()) kernel = finish_rows<Slice, true>;
  }
  const int64_t threads = call.samples.count * merging_lanes(call.known_parts);
  const int grid = bounded_grid(launch, kernel, core::divide_up(threads, kBlockThreads), 1);
  kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, launch.scratch);
}

// Writes call.written, from call.known_summaries once they are merged into one part.
template <RowSlice Slice>
void launch_write_slices(const Launch& launch, const typename Slice::Call& call, RowCut cut) {
  const auto kernel = write_slices<Slice>;
  const int64_t pieces = count_pieces(call, cut);
  const int grid =
      !call.guess ? full_grid(pieces)
                  : bounded_grid(launch, kernel, pieces, waves_for(bool(call.written), call.guess));
  kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, cut, launch.histories);
}

}  // namespace flashloss::cuda::rows
