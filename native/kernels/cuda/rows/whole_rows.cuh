// The simplest row kernel, and the place to start reading.
//
// A loss over a softmax needs two walks over each row. The first reduces the row to a summary: its
// maximum, and the sum of the exponentials below that. The loss follows from the summary. The
// second walk writes each class's gradient, which follows from that class's logit and the same
// summary.
//
// The arithmetic is slight, so the time goes into trips to DRAM, of which a loss with its gradient
// needs two: one read and one write. The whole art is to keep the row near between the walks. Here
// a team of 1 to 256 threads takes a row so short that the caches still hold it. on_chip.cuh keeps
// a longer row in the shared memory of a cluster, and slices.cuh reads the longest twice.
//
// The kernel knows no loss. The Slice says what to do with a class, and walk.cuh which thread gets
// which class. That depends on the row's length alone, so a row has the same bits in any batch.
#pragma once

#include "cuda/base/waves.cuh"
#include "cuda/reduce/grid.cuh"
#include "cuda/rows/walk.cuh"

namespace flashloss::cuda::rows {

template <class Slice>
__global__ void __launch_bounds__(kBlockThreads, Slice::kResidentBlocks)
    whole_rows(const __grid_constant__ typename Slice::Call call, TeamShape shape, Launch launch,
               Waves waves) {
  // A forward may have written the gradient already, for a guessed upstream value. If it guessed
  // right, the backward ends here, and the host never has to learn the value.
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, launch.histories);
  const bool writes = call.writes_rows();
  if (!writes && !call.has_outputs()) return;
  const typename Slice::Real upstream = writes ? call.shared_upstream() : 0;

  // Registers are short, and one that spills is read back from L2, since the rows flush L1.
  __shared__ Words<core::Totals> totals_by_thread[kBlockThreads];
  Words<core::Totals>& totals = totals_by_thread[threadIdx.x];
  totals = core::Totals{};
  const auto team = Slice::team_of(shape);
  // A block takes many rows, so that the grid's sum at the end has few terms.
  const Waves::Share share = waves.own_share();
  for (int64_t piece = share.first; piece < share.end; piece += waves.part_blocks) {
    const int64_t row = piece * shape.per_block + team.index();
    const bool has_row = row < call.samples.count;
    const RowTarget target = has_row ? RowTarget(call, row) : RowTarget();

    // The first walk. An ignored row is given no classes, so NaN in it is never read. A team with
    // no row walks too, since its warp reduces together.
    const Slice slice{{call, row, 0, target.label.kept ? int(call.classes) : 0}};
    const auto inputs = slice.inputs();
    const auto at_target = slice.read_target(inputs, target);
    auto summary = summarize_from_memory(slice, team, inputs);
    Slice::merge_in_team(call, team, summary);
    Slice::note_target(summary, at_target);
    if constexpr (Slice::kSumsAgain) summary.sums = slice.sum(team, inputs, target, summary);
    __syncwarp();  // every class has been read before a neighbour overwrites it
    if (!has_row) continue;

    // Every thread of the team now has the row's summary. One stores the outputs, and all write.
    const typename Slice::Row result(call, row, target, summary);
    if (team.rank() == 0) totals = totals.value() + result.store_outputs();
    if (!writes) continue;
    if (target.label.kept) {
      slice.template write<true>(team, inputs, target, result, upstream);
    } else {
      Slice{{call, row, 0, int(call.classes)}}.write_zeros(team);
    }
  }
  // The last block to finish adds up the blocks' sums in a fixed order, with no atomic addition.
  if (call.reduces_loss()) {
    grid_sum(totals.value(), launch.scratch,
             [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

// Does all that the call asks.
template <RowSlice Slice>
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
