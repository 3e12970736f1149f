// A team to each short, aligned row, which stays in registers.
#include "cuda/base/waves.cuh"
#include "cuda/losses/held_row.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

// The work that a row needs once is spread over the lanes. A team takes its rows in rounds, with a
// turn for each lane. A lane reads its row's target before the round, and stores its outputs after.
template <class T, Variant kVariant, bool kMayWrite>
__global__ void __launch_bounds__(kBlockThreads, kMayWrite || kVariant == Variant::kProbabilities
                                                     ? kResidentHoldingBlocks
                                                     : kResidentLeanHoldingBlocks)
    held_rows(const __grid_constant__ CrossEntropyCall call, TeamShape shape, Launch launch,
              Waves waves) {
  using Slice = CrossEntropySlice<T, kVariant>;
  using Row = typename Slice::Row;
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, launch.histories);
  const bool writes = kMayWrite && call.writes_rows();
  if (!writes && !call.has_outputs()) return;
  const typename Slice::Real upstream = writes ? call.shared_upstream() : 0;

  // The registers are for the row.
  __shared__ Words<core::Totals> totals[kBlockThreads];
  __shared__ Words<RowTarget> targets[kBlockThreads];
  __shared__ Words<typename Slice::Summary> summaries[kBlockThreads];
  totals[threadIdx.x] = core::Totals{};

  const AdjacentTeam team{shape.size};
  // Every warp of a larger team does the same, and the first one stores.
  const int turns = min(team.size, kWarpThreads), own_turn = threadIdx.x & (turns - 1);
  const Waves::Share share = waves.own_share();
  const int64_t end = min(share.end * shape.per_block, call.samples.count);
  const int stride = waves.part_blocks * shape.per_block;
  for (int64_t first = share.first * shape.per_block; first < end; first += turns * stride) {
    const auto row_at = [&](int turn) { return first + (team.index() + turn * stride); };
    targets[threadIdx.x] = row_at(own_turn) < end ? RowTarget(call, row_at(own_turn)) : RowTarget();
    __syncwarp();
#pragma unroll 1
    for (int turn = 0; turn < turns && first + turn * stride < end; ++turn) {
      const int64_t row = row_at(turn);
      const RowTarget target = targets[threadIdx.x - own_turn + turn].value();
      const Slice slice{{call, row, 0, target.label.kept ? int(call.classes) : 0}};
      HeldRow<T, kVariant> held(slice, team);
      const T at_target = held.read_target(target);
      auto summary = held.summarize();
      Slice::merge_in_team(call, team, summary);
      Slice::note_target(summary, at_target);
      if (turn == own_turn) summaries[threadIdx.x] = summary;
      if (!writes) continue;
      __syncwarp();  // the target has been read before a neighbour overwrites it
      if (target.label.kept) {
        held.write(Row(call, row, target, summary).gradient(upstream), target);
      } else if (row < end) {
        Slice{{call, row, 0, int(call.classes)}}.write_zeros(team);
      }
    }
    if (team.rank() < turns && row_at(own_turn) < end) {
      const Row result(call, row_at(own_turn), targets[threadIdx.x].value(),
                       summaries[threadIdx.x].value());
      totals[threadIdx.x] = totals[threadIdx.x].value() + result.store_outputs();
    }
    __syncwarp();
  }
  if (call.reduces_loss()) {
    grid_sum(totals[threadIdx.x].value(), launch.scratch,
             [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

}  // namespace

bool can_hold_rows(const CrossEntropyCall& call) {
  const auto is_aligned = [&](const core::Rows& rows) {
    return !rows || (rows.dtype == call.logits.dtype && misalignment(rows.data) == 0 &&
                     rows.stride[0] * core::size_of(rows.dtype) % kPackBytes == 0);
  };
  return variant_for(call) < Variant::kTransformed && call.samples.dims == 1 &&
         is_aligned(call.logits) && is_aligned(call.probabilities) && is_aligned(call.written);
}

void launch_held_rows(const Launch& launch, const CrossEntropyCall& call, TeamShape team) {
  visit_variant(call, [&]<class T, Variant kVariant>(core::Type<CrossEntropySlice<T, kVariant>>) {
    if constexpr (CrossEntropySlice<T, kVariant>::kScoresAreLogits) {
      const auto kernel =
          call.written ? held_rows<T, kVariant, true> : held_rows<T, kVariant, false>;
      const int64_t pieces = core::divide_up(call.samples.count, team.per_block);
      const Waves waves = Waves::shrinking(launch, kernel, pieces, bool(call.written));
      kernel<<<waves.grid(), kBlockThreads, 0, launch.stream>>>(call, team, launch, waves);
    }
  });
}

}  // namespace flashloss::cuda
