// Cross entropy's streaming steps, with two of its own: the gradients of probabilities, and of a
// learned scale and temperature.
#include "cuda/losses/cross_entropy_slice.cuh"
#include "cuda/rows/slices.cuh"

namespace flashloss::cuda {
namespace {

using rows::count_pieces;
using rows::for_each_slice;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    target_gradient(const __grid_constant__ CrossEntropyCall given, RowCut cut) {
  using Slice = CrossEntropySlice<T, Variant::kGeneral>;
  using Real = typename Slice::Real;
  const CrossEntropyCall& call = with_scaling_loaded<true>(given);
  const Real upstream = call.shared_upstream();
  const auto team = Slice::team_of(cut.team);
  for_each_slice<Slice>(call, cut, [&](Slice slice, int) {
    if (slice.count == 0) return;
    const typename Slice::Row result(call, slice.row, RowTarget(call, slice.row),
                                     call.known_summary<RowSummary<Real>>(slice.row));
    const auto logits = slice.inputs();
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
  using Slice = CrossEntropySlice<T, Variant::kGeneral>;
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
        typename Slice::Row(call, slice.row, target,
                            call.known_summary<RowSummary<Real>>(slice.row))
            .gradient_for_z(upstream);
    const auto logits = slice.inputs();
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
  visit_variant(call, [&]<class Slice>(core::Type<Slice>) {
    rows::launch_summarize_slices<Slice>(launch, call, cut);
  });
}

void launch_finish_rows(const Launch& launch, const CrossEntropyCall& call) {
  core::visit_floating(call.logits.dtype, [&]<class T>(core::Type<T>) {
    rows::launch_finish_rows<CrossEntropySlice<T, Variant::kGeneral>>(launch, call);
  });
}

void launch_gradient_slices(const Launch& launch, const CrossEntropyCall& call, RowCut cut) {
  visit_variant(call, [&]<class Slice>(core::Type<Slice>) {
    rows::launch_write_slices<Slice>(launch, call, cut);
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
