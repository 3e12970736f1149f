// A team to each whole row. The first walk reads it from global memory, and the others from the
// caches.
#pragma once

#include "cuda/base/waves.cuh"
#include "cuda/reduce/grid.cuh"
#include "cuda/rows/walk.cuh"

namespace flashloss::cuda::rows {

template <class Slice>
__global__ void __launch_bounds__(kBlockThreads, Slice::kResidentBlocks)
    whole_rows(const __grid_constant__ typename Slice::Call call, TeamShape shape, Launch launch,
               Waves waves) {
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, launch.histories);
  const bool writes = call.writes_rows();
  if (!writes && !call.has_outputs()) return;
  const typename Slice::Real upstream = writes ? call.shared_upstream() : 0;

  // Registers are short, and one that spills is read back from L2, since the rows flush L1.
  __shared__ Words<core::Totals> totals_by_thread[kBlockThreads];
  Words<core::Totals>& totals = totals_by_thread[threadIdx.x];
  totals = core::Totals{};
  const auto team = Slice::team_of(shape);
  const Waves::Share share = waves.own_share();
  for (int64_t piece = share.first; piece < share.end; piece += waves.part_blocks) {
    const int64_t row = piece * shape.per_block + team.index();
    const bool has_row = row < call.samples.count;
    const RowTarget target = has_row ? RowTarget(call, row) : RowTarget();

    const Slice slice{{call, row, 0, target.label.kept ? int(call.classes) : 0}};
    const auto inputs = slice.inputs();
    const auto at_target = slice.read_target(inputs, target);
    auto summary = summarize_from_memory(slice, team, inputs);
    Slice::merge_in_team(call, team, summary);
    Slice::note_target(summary, at_target);
    if constexpr (Slice::kSumsAgain) summary.sums = slice.sum(team, inputs, target, summary);
    __syncwarp();  // every class has been read before a neighbour overwrites it
    if (!has_row) continue;

    const typename Slice::Row result(call, row, target, summary);
    if (team.rank() == 0) totals = totals.value() + result.store_outputs();
    if (!writes) continue;
    if (target.label.kept) {
      slice.template write<true>(team, inputs, target, result, upstream);
    } else {
      Slice{{call, row, 0, int(call.classes)}}.write_zeros(team);
    }
  }
  if (call.reduces_loss()) {
    grid_sum(totals.value(), launch.scratch,
             [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

// Does all that the call asks.
template <class Slice>
void launch_whole_rows(const Launch& launch, const typename Slice::Call& call, TeamShape team) {
  const auto kernel = whole_rows<Slice>;
  const int64_t pieces = core::divide_up(call.samples.count, team.per_block);
  const bool writes = bool(call.written);
  // With few blocks on a multiprocessor, nothing hides a block's start and end.
  const Waves waves = Slice::kResidentBlocks == kResidentWideBlocks
                          ? Waves::shrinking(launch, kernel, pieces, writes)
                          : Waves::even(launch, kernel, pieces, waves_for(writes, call.guess));
  kernel<<<waves.grid(), kBlockThreads, 0, launch.stream>>>(call, team, launch, waves);
}

}  // namespace flashloss::cuda::rows
