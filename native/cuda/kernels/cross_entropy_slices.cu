// Cross entropy in steps, each of which streams: summarise slices of rows, merge the summaries into
// outputs, and write gradients from the merged summaries.
#include "cuda/kernels/learned_scaling.cuh"
#include "cuda/kernels/row_slice.cuh"
#include "cuda/reduce/grid.cuh"

namespace flashloss::cuda {
namespace {

int64_t count_pieces(const CrossEntropyCall& call, const RowCut& cut) {
  return core::divide_up(call.samples.count, cut.team.per_block) * cut.slices;
}

// Calls visit(slice, its index) in every thread. Beyond the last row, the slice is empty.
template <class Slice, class Visit>
__device__ __forceinline__ void for_each_slice(const CrossEntropyCall& call, const RowCut& cut,
                                               Visit visit) {
  for (int64_t piece = blockIdx.x;; piece += gridDim.x) {
    const int64_t group = piece / cut.slices;
    if (group * cut.team.per_block >= call.samples.count) return;
    const int index = int(piece - group * cut.slices);
    Slice slice =
        Slice::at(call, group * cut.team.per_block + Slice::team_of(cut.team).index(), cut, index);
    if (slice.row >= call.samples.count) slice.count = 0;
    visit(slice, index);
    // Spares a block that has only one piece the division.
    if (piece + gridDim.x >= call.samples.count * cut.slices) return;
  }
}

template <class Real>
__device__ __forceinline__ RowSummary<Real> known_summary(const CrossEntropyCall& call, int64_t row,
                                                          int part = 0) {
  return static_cast<const RowSummary<Real>*>(
      call.known_summaries)[part * call.samples.count + row];
}

// A block takes a run of a row's slices, so that one's loads can start before the last one's
// reduction. `runs` cuts the rows into those.
template <class T, Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, kVariant>)
    summarize_slices(const __grid_constant__ CrossEntropyCall given, RowCut cut, RowCut runs,
                     int run_length) {
  using Slice = RowSlice<T, kVariant>;
  using Real = typename Slice::Real;
  const CrossEntropyCall& call = with_scaling_loaded<Slice::kGeneral>(given);
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, runs, [&](const Slice& run, int run_index) {
    const bool has_row = run.row < call.samples.count;  // which may be empty, in a shard
    const RowTarget target = has_row ? RowTarget(call, run.row) : RowTarget();
    const auto all_logits = run.in(call.logits);
    const int first = run_index * run_length, end = min(first + run_length, cut.slices);
#pragma unroll 1
    for (int index = first, done = 0; index < end; ++index, done += cut.slice_classes) {
      const Slice slice{call, run.row, run.first + done,
                        target.label.kept ? min(cut.slice_classes, run.count - done) : 0};
      const typename Slice::Elements logits{&all_logits[done], slice.count, all_logits.stride};
      const T target_logit = slice.target_logit(logits, target);
      RowSummary<Real> summary = slice.summarize(team, logits);
      if (target.label.kept)
        all_logits.prefetch(done + slice.count, Slice::kBatch * team.size * Slice::kSize,
                            team.rank());
      merge_in_team<Slice::kBasic>(call, team, summary);
      summary.target_logit = Real(target_logit);
      if (has_row && team.rank() == 0) {
        static_cast<RowSummary<Real>*>(call.summaries)[index * call.samples.count + run.row] =
            summary;
      }
    }
  });
}

template <class T, bool kLearned>
__global__ void __launch_bounds__(kBlockThreads)
    finish_rows(const __grid_constant__ CrossEntropyCall given, GridScratch scratch) {
  using Real = core::RealOf<T>;
  const CrossEntropyCall& call = with_scaling_loaded<kLearned>(given);
  const AdjacentTeam team{merging_lanes(call.known_parts)};
  const int per_block = kBlockThreads / team.size;
  core::Totals totals;
  for (int64_t first_row = int64_t(blockIdx.x) * per_block; first_row < call.samples.count;
       first_row += int64_t(gridDim.x) * per_block) {
    const int64_t row = first_row + team.index();
    const bool has_row = row < call.samples.count;
    const RowTarget target = has_row ? RowTarget(call, row) : RowTarget();
    RowSummary<Real> summary =
        merge_parts<false, Real>(call, team, has_row ? call.known_parts : 0,
                                 [&](int part) { return known_summary<Real>(call, row, part); });
    if (!has_row || team.rank() != 0) continue;
    if (call.known_parts == 0 && target.column >= 0) {
      summary.target_logit =
          Real(call.logits.row<T>(call.samples, row)[target.column * call.logits.class_stride]);
    }
    totals =
        totals +
        typename RowSlice<T, Variant::kGeneral>::Row(call, row, target, summary).store_outputs();
  }
  if (call.reduces_loss()) {
    grid_sum(totals, scratch, [&](core::Totals sum) { call.store_reduced_loss(sum); });
  }
}

template <class T, Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, kVariant>)
    gradient_slices(const __grid_constant__ CrossEntropyCall given, RowCut cut,
                    core::UpstreamHistory* histories) {
  using Slice = RowSlice<T, kVariant>;
  using Real = typename Slice::Real;
  const CrossEntropyCall& call = with_scaling_loaded<Slice::kGeneral>(given);
  if (grid_thread() == 0) call.guess.learn(call.grad_loss, histories);
  if (!call.writes_gradient()) return;
  const Real upstream = call.shared_upstream();
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, cut, [&](Slice slice, int) {
    if (slice.count == 0) return;
    slice.row = call.samples.count - 1 - slice.row;  // the forward left the last rows in L2
    const RowSummary<Real> summary = known_summary<Real>(call, slice.row);
    const RowTarget target(call, slice.row);
    if (!target.label.kept) return slice.write_zeros(team);
    slice.write_gradient(team, slice.in(call.logits), target,
                         typename Slice::Row(call, slice.row, target, summary).gradient(upstream));
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    target_gradient(const __grid_constant__ CrossEntropyCall given, RowCut cut) {
  using Slice = RowSlice<T, Variant::kGeneral>;
  using Real = typename Slice::Real;
  const CrossEntropyCall& call = with_scaling_loaded<true>(given);
  const Real upstream = call.shared_upstream();
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, cut, [&](Slice slice, int) {
    if (slice.count == 0) return;
    const typename Slice::Row result(call, slice.row, RowTarget(call, slice.row),
                                     known_summary<Real>(call, slice.row));
    const auto logits = slice.in(call.logits);
    const Real* weights = static_cast<const Real*>(call.class_weight);
    const auto write = [&]<class U>(Span<U, true> out) {
#pragma unroll 4
      for (int i = team.rank(); i < slice.count; i += team.size) {
        const Real weight = weights ? weights[call.first_class + slice.first + i] : 1;
        out[i] = U(result.target_gradient(upstream, Real(logits[i]), weight));
      }
    };
    if (call.target_gradient.dtype == call.logits.dtype) {
      write(slice.template in<T>(call.target_gradient));
    } else {
      write(slice.template in<Real>(call.target_gradient));
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    scaling_gradients(const __grid_constant__ CrossEntropyCall given, RowCut cut,
                      GridScratch scratch) {
  using Slice = RowSlice<T, Variant::kGeneral>;
  using Real = typename Slice::Real;
  const CrossEntropyCall& call = with_scaling_loaded<true>(given);
  const Real upstream = call.shared_upstream();
  const auto team = Slice::team_of(cut.team);
  core::ScalingSums sums;
  for_each_slice<Slice>(call, cut, [&](Slice slice, int) {
    if (slice.count == 0) return;
    const RowTarget target(call, slice.row);
    if (!target.label.kept) return;
    const core::RowGradient<Real> terms =
        typename Slice::Row(call, slice.row, target, known_summary<Real>(call, slice.row))
            .gradient_for_z(upstream);
    const auto logits = slice.in(call.logits);
    const typename Slice::SoftTargets soft(call, slice.row, slice.first, slice.count);
#pragma unroll 2
    for (int i = team.rank(); i < slice.count; i += team.size) {
      sums = sums + core::scaling_terms<typename Slice::Math>(call, terms, soft.of_element(i),
                                                              Real(logits[i]),
                                                              slice.first + i == target.column);
    }
  });
  grid_sum(sums, scratch, [&](core::ScalingSums total) {
    total.store_gradients(call.scaling_options, call.scaling_gradients);
  });
}

}  // namespace

void launch_summarize_slices(const Launch& launch, const CrossEntropyCall& call, RowCut cut) {
  const bool plenty =
      count_pieces(call, cut) >= launch.multiprocessors * kFewestSlicesPerMultiprocessor;
  const int run_length = plenty ? kSlicesPerRun : 1;
  const RowCut runs{cut.team, int(core::divide_up(cut.slices, run_length)),
                    cut.slice_classes * run_length};
  visit_variant(call, [&]<class T>(core::Type<T>, auto variant) {
    summarize_slices<T, variant>
        <<<full_grid(count_pieces(call, runs)), kBlockThreads, 0, launch.stream>>>(call, cut, runs,
                                                                                   run_length);
  });
}

void launch_finish_rows(const Launch& launch, const CrossEntropyCall& call) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    const int64_t threads = call.samples.count * merging_lanes(call.known_parts);
    const auto kernel =
        call.scaling_options.is_learned() ? finish_rows<T, true> : finish_rows<T, false>;
    const int grid = bounded_grid(launch, kernel, core::divide_up(threads, kBlockThreads), 1);
    kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, launch.scratch);
  });
}

void launch_gradient_slices(const Launch& launch, const CrossEntropyCall& call, RowCut cut) {
  visit_variant(call, [&]<class T>(core::Type<T>, auto variant) {
    const auto kernel = gradient_slices<T, variant>;
    const int64_t pieces = count_pieces(call, cut);
    const int grid = !call.guess ? full_grid(pieces)
                                 : bounded_grid(launch, kernel, pieces,
                                                waves_for(bool(call.gradient), call.guess));
    kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, cut, launch.histories);
  });
}

void launch_target_gradient(const Launch& launch, const CrossEntropyCall& call, RowCut cut) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    target_gradient<T>
        <<<full_grid(count_pieces(call, cut)), kBlockThreads, 0, launch.stream>>>(call, cut);
  });
}

void launch_scaling_gradients(const Launch& launch, const CrossEntropyCall& call, RowCut cut) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    const int grid = bounded_grid(launch, scaling_gradients<T>, count_pieces(call, cut), 1);
    scaling_gradients<T><<<grid, kBlockThreads, 0, launch.stream>>>(call, cut, launch.scratch);
  });
}

}  // namespace flashloss::cuda
