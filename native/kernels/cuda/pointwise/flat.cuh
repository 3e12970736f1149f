// The lean kernel: a flat input and target of one dtype, no weights, and a reduced loss or one
// upstream value.
#pragma once

#include "cuda/pointwise/general.cuh"

namespace flashloss::cuda {

inline bool is_flat(const PointwiseCall& call) {
  const auto like_input = [&](const Operand& operand) {
    return operand.dtype == call.input.dtype && operand.stride[0] == 1;
  };
  return call.dims == 1 && !call.in_double && !call.weight && !call.pos_weight && !call.losses &&
         !call.grad_target && like_input(call.input) && like_input(call.target) &&
         (!call.grad_input || (call.shares_upstream && like_input(call.grad_input) &&
                               misalignment(call.grad_input.data) == 0));
}

template <class T>
inline constexpr int kFlatPiece = kFlatPacksPerThread * kBlockThreads * Pack<T>::kSize;

template <class Loss, class T>
__global__ void __launch_bounds__(kBlockThreads, kResidentPointwiseBlocks)
    pointwise_flat(const __grid_constant__ PointwiseCall call, const Loss loss, const Launch launch,
                   const Waves waves) {
  constexpr int kSize = Pack<T>::kSize, kStep = kBlockThreads * kSize;
  const int64_t in_packs = call.count & -kSize;
  const Waves::Share share = waves.own_share();
  const int64_t start = share.first * kFlatPiece<T>;
  const int64_t end = core::smaller(share.end * kFlatPiece<T>, in_packs);
  // The first piece travels while the guess and the divisor are read.
  if (call.wants_loss() && start + kFlatPiece<T> <= end) {
    for (void* const data : {call.input.data, call.target.data})
      Span<T>{static_cast<T*>(data) + start, kFlatPiece<T>}.prefetch(0, kFlatPiece<T>, threadIdx.x);
  }
  const Work<float> work(call, launch);
  if (work.is_empty()) return;
  double sum = 0;
  for (int64_t first = start; first + threadIdx.x * kSize < end;
       first += waves.part_blocks * kFlatPiece<T>) {
    const int count = int(core::smaller<int64_t>(kFlatPiece<T>, end - first));
    const auto piece_of = [&](const Operand& operand) {
      return Span<T>{static_cast<T*>(operand.data) + first, count};
    };
    Pack<T> inputs[kFlatPacksPerThread], targets[kFlatPacksPerThread];
    piece_of(call.input).load(threadIdx.x * kSize, kStep, inputs);
    piece_of(call.target).load(threadIdx.x * kSize, kStep, targets);
#pragma unroll
    for (int b = 0; b < kFlatPacksPerThread; ++b) {
      const int begin = threadIdx.x * kSize + b * kStep;
      if (begin >= count) break;
      Elements<core::MathFor<T>, kSize> pack;
      inputs[b].unpack(pack.x.element);
      targets[b].unpack(pack.y.element);
      pack.evaluate(loss, work);
      if (work.loss) sum += pack.losses.sum();
      if (work.gradient) {
        for (float& slope : pack.slopes.element) slope *= work.gradient_scale;
        piece_of(call.grad_input).store(begin, Pack<T>::of(pack.slopes.element));
      }
    }
  }
  finish_loss(call, sum + do_tail<T>(call, loss, work), launch);
}

}  // namespace flashloss::cuda
