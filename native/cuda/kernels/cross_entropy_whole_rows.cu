// A team to each whole row, read from global memory: once for the loss, and again, now from the
// caches, for the gradient.
#include "cuda/kernels/row_slice.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

template <class T, Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, kVariant>)
    whole_rows(const __grid_constant__ CrossEntropyCall call, TeamShape shape, Launch launch) {
  using Slice = RowSlice<T, kVariant>;
  using Real = typename Slice::Real;
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, launch.histories);
  const bool writes_gradient = call.writes_gradient();
  if (!writes_gradient && !call.has_outputs()) return;
  const Real upstream = writes_gradient ? call.shared_upstream() : 0;

  core::Totals totals;
  const auto team = Slice::team_of(shape);
  const int per_block = shape.per_block;
  for (int64_t first_row = int64_t(blockIdx.x) * per_block; first_row < call.samples.count;
       first_row += int64_t(gridDim.x) * per_block) {
    const int64_t row = first_row + team.index();
    const bool has_row = row < call.samples.count;
    const RowTarget target = has_row ? RowTarget(call, row) : RowTarget();

    const Slice slice{call, row, 0, target.label.kept ? int(call.classes) : 0};
    const auto logits = slice.in(call.logits);
    const T target_logit = slice.target_logit(logits, target);
    RowSummary<Real> summary = slice.summarize(team, logits);
    merge_in_team<Slice::kBasic>(call, team, summary);
    summary.target_logit = Real(target_logit);
    __syncwarp();  // the target's logit has been read before a neighbour overwrites it
    if (!has_row) continue;

    const typename Slice::Row result(call, row, target, summary);
    if (team.rank() == 0) totals = totals + result.store_outputs();
    if (!writes_gradient) continue;
    if (target.label.kept) {
      slice.template write_gradient<true>(team, logits, target, result.gradient(upstream));
    } else {
      Slice{call, row, 0, int(call.classes)}.write_zeros(team);
    }
  }
  if (call.reduces_loss()) {
    grid_sum(totals, launch.scratch, [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

}  // namespace

void launch_whole_rows(const Launch& launch, const CrossEntropyCall& call, TeamShape team) {
  visit_variant(call, [&]<class T>(core::Type<T>, auto variant) {
    const auto kernel = whole_rows<T, variant>;
    const int grid =
        bounded_grid(launch, kernel, core::divide_up(call.samples.count, team.per_block),
                     waves_for(bool(call.gradient), call.guess));
    kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, team, launch);
  });
}

}  // namespace flashloss::cuda
