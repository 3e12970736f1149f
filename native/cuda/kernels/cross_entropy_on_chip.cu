// A cluster to each row and a block to each slice. The row stays in shared memory while its sum is
// reduced, so the logits are read once and the gradient is written once.
#include "cuda/kernels/row_slice.cuh"
#include "cuda/kernels/staged_slice.cuh"
#include "cuda/reduce/cluster.cuh"

namespace flashloss::cuda {
namespace {

template <class T, Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<T, kVariant>)
    on_chip(const __grid_constant__ CrossEntropyCall call, RowCut cut) {
#if __CUDA_ARCH__ >= 900
  using Slice = RowSlice<T, kVariant>;
  using Real = typename Slice::Real;
  extern __shared__ __align__(kStagingSlackBytes) char shared[];
  const AdjacentTeam team{cut.team.size};
  const int64_t row = blockIdx.x / unsigned(cut.slices);
  const int part = blockIdx.x % unsigned(cut.slices);
  const Slice slice = Slice::at(call, row, cut, part);
  const RowTarget target(call, row);
  const bool writes_gradient = call.writes_gradient();
  const auto store = [&](const RowSummary<Real>& summary) {
    if (threadIdx.x == 0) {
      static_cast<RowSummary<Real>*>(call.summaries)[part * call.samples.count + row] = summary;
    }
  };
  if (!target.label.kept) {
    store({});
    if (writes_gradient) slice.write_zeros(team);
    return;
  }

  __shared__ StageBarriers barriers;
  StagedSlice<T> staged({slice.in(call.logits).data, slice.count}, shared, barriers);
  const typename Slice::Elements logits{staged.data(), slice.count};
  // Without a guess to write, the blocks need nothing from one another.
  const ClusterExchange<RowSummary<Real>> exchange(writes_gradient ? cut.slices : 1);
  const Real upstream = call.shared_upstream();
  RowSummary<Real> own = slice.summarize(team, logits, [&](int end) { staged.await(end); });
  merge_in_team<Slice::kBasic>(call, team, own);
  own.target_logit = Real(slice.target_logit(logits, target));
  if (!writes_gradient) return store(own);

  const Words<RowSummary<Real>>* parts = exchange.gather(own, part);
  const RowSummary<Real> summary =
      merge_parts<Slice::kBasic, Real>(call, AdjacentTeam{merging_lanes(cut.slices)}, cut.slices,
                                       [&](int index) { return parts[index].value(); });
  store(own);
  slice.write_gradient(team, logits, target,
                       typename Slice::Row(call, row, target, summary).gradient(upstream));
#endif
}

}  // namespace

bool launch_on_chip(const Launch& launch, const CrossEntropyCall& call, RowCut cut) {
  bool fits = true;
  visit_variant(call, [&]<class T>(core::Type<T>, auto variant) {
    const auto kernel = on_chip<T, variant>;
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {unsigned(cut.slices), 1, 1};
    const cudaLaunchConfig_t config{dim3(unsigned(call.samples.count * cut.slices)),
                                    dim3(cut.team.size),
                                    cut.slice_classes * sizeof(T) + kStagingSlackBytes,
                                    launch.stream,
                                    &cluster,
                                    1};
    // Always the largest, so that threads that launch at once cannot lower it for one another.
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         kLargestOnChipSliceBytes + kStagingSlackBytes);
    // A partition of a GPU may lack the room for even a small cluster.
    if (cut.slices > 1) {
      int clusters = 0;
      cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
      if (cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) != cudaSuccess) {
        cudaGetLastError();  // a refusal of the size is an answer, not a fault
      }
      fits = clusters > 0;
    }
    if (fits) cudaLaunchKernelEx(&config, kernel, call, cut);
  });
  return fits;
}

}  // namespace flashloss::cuda
