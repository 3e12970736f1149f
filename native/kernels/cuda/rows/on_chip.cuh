// A cluster to each row and a block to each slice. The row stays in shared memory while its sums
// are reduced, so the inputs are read once and the result is written once.
#pragma once

#include "cuda/reduce/cluster.cuh"
#include "cuda/rows/staged_slice.cuh"
#include "cuda/rows/walk.cuh"

namespace flashloss::cuda::rows {

template <class Slice>
__global__ void __launch_bounds__(kBlockThreads, Slice::kResidentBlocks)
    on_chip(const __grid_constant__ typename Slice::Call call, RowCut cut) {
#if __CUDA_ARCH__ >= 900
  using Summary = typename Slice::Summary;
  extern __shared__ __align__(kStagingSlackBytes) char shared[];
  const AdjacentTeam team{cut.team.size};
  const int64_t row = blockIdx.x / unsigned(cut.slices);
  const int part = blockIdx.x % unsigned(cut.slices);
  const Slice slice = slice_at<Slice>(call, row, cut, part);
  const RowTarget target(call, row);
  const bool writes = call.writes_rows();
  const bool stores = Slice::kHasOutputs && threadIdx.x == 0;
  if (!target.label.kept) {
    if (stores) summary_of_part<Summary>(call, row, part) = {};
    if (writes) slice.write_zeros(team);
    return;
  }

  __shared__ StageBarriers barriers[Slice::kInputs];
  auto staged = slice.stage(shared, cut.slice_classes, barriers);
  const auto inputs = slice.inputs(staged);
  // With only a summary to make, the blocks need nothing from one another.
  const bool needs_whole_row = writes || Slice::kSumsAgain;
  const ClusterExchange exchange(needs_whole_row ? cut.slices : 1);
  const typename Slice::Real upstream = call.shared_upstream();
  Summary own = slice.summarize(team, inputs, [&](int end) { staged.await(end); });
  Slice::merge_in_team(call, team, own);
  Slice::note_target(own, slice.read_target(inputs, target));
  if (stores) summary_of_part<Summary>(call, row, part) = own;
  if (!needs_whole_row) return;

  const Words<Summary>* parts = exchange.gather(own, part);
  const AdjacentTeam lanes{merging_lanes(cut.slices)};
  Summary summary =
      merge_parts<Slice>(call, lanes, cut.slices, [&](int index) { return parts[index].value(); });
  if constexpr (Slice::kSumsAgain) {
    decltype(own.sums) own_sums;
    const bool wrote =
        writes && slice.sum_and_write(team, inputs, target, summary, upstream, own_sums);
    if (!wrote) own_sums = slice.sum(team, inputs, target, summary);
    if (stores) summary_of_part<Summary>(call, row, part).sums = own_sums;
    if (!writes) return;
    const auto* sums = exchange.gather_again(own_sums, part);
    summary.sums = lanes.rank() < cut.slices ? sums[lanes.rank()].value() : decltype(own.sums){};
    Slice::add_sums_in_team(lanes, summary.sums);
    if (wrote && Slice::early_write_stands(summary.sums)) return;
  }
  slice.write(team, inputs, target, typename Slice::Row(call, row, target, summary), upstream);
#endif
}

// Writes call.written, and each slice's summary into call.summaries. `class_bytes` counts all the
// inputs. Returns false if the device cannot hold such a cluster.
template <RowSlice Slice>
bool launch_on_chip(const Launch& launch, const typename Slice::Call& call, RowCut cut,
                    int class_bytes) {
  constexpr int kSlackBytes = Slice::kInputs * kStagingSlackBytes;
  const auto kernel = on_chip<Slice>;
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(cut.slices), 1, 1};
  const cudaLaunchConfig_t config{dim3(unsigned(call.samples.count * cut.slices)),
                                  dim3(cut.team.size),
                                  size_t(cut.slice_classes * class_bytes + kSlackBytes),
                                  launch.stream,
                                  &cluster,
                                  1};
  // Always the largest, so that threads that launch at once cannot lower it for one another. With
  // the kernel's own variables, that can pass the device's limit.
  bool fits = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   kLargestOnChipSliceBytes + kSlackBytes) == cudaSuccess;
  // A partition of a GPU may lack the room for even a small cluster.
  if (fits && cut.slices > 1) {
    int clusters = 0;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    fits =
        cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) == cudaSuccess && clusters > 0;
  }
  if (!fits) {
    cudaGetLastError();  // a refusal of the size is an answer, not a fault
    return false;
  }
  cudaLaunchKernelEx(&config, kernel, call, cut);
  return true;
}

}  // namespace flashloss::cuda::rows
