// The kernel for weights, labels of another dtype, broadcasting and unreduced losses. A thread
// takes one pack of the input. Every other operand has as many aligned neighbours there, or one
// value.
#pragma once

#include <climits>

#include "cuda/pointwise/general.cuh"

namespace flashloss::cuda {

inline constexpr int kMaxPackedDims = 3;

inline bool is_packed(const PointwiseCall& call) {
  const int pack = kPackBytes / core::size_of(call.input.dtype);
  const auto has_short_offsets = [&](const Operand& operand) {
    return call.size[0] + call.size[1] * operand.stride[1] + call.size[2] * operand.stride[2] <=
           UINT_MAX;
  };
  const auto is_whole = [&](const Operand& operand) {
    if (!operand) return true;
    const int alignment = std::min(pack * core::size_of(operand.dtype), kPackBytes);
    return operand.stride[0] == 1 && operand.stride[1] % pack == 0 &&
           operand.stride[2] % pack == 0 && misalignment(operand.data) % alignment == 0 &&
           has_short_offsets(operand);
  };
  const auto is_readable = [&](const Operand& operand) {
    const bool has_one_value = operand.stride[0] == 0 && has_short_offsets(operand);
    return (is_whole(operand) || has_one_value) && operand.dtype != core::Dtype::kDouble;
  };
  return call.dims <= kMaxPackedDims && (call.dims == 1 || call.size[0] % pack == 0) &&
         call.count > 0 && call.count <= INT_MAX && !call.in_double && !call.grad_target &&
         is_whole(call.input) && is_whole(call.losses) && is_whole(call.grad_input) &&
         is_readable(call.target) && is_readable(call.weight) && is_readable(call.pos_weight) &&
         (call.shares_upstream || is_readable(call.upstream));
}

// Divides a number below 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994).
struct QuickDivisor {
  uint32_t divisor, shift = 0, multiplier;

  explicit QuickDivisor(int64_t size) : divisor(uint32_t(std::max<int64_t>(size, 1))) {
    while ((1ull << shift) < divisor) ++shift;
    multiplier = uint32_t((((1ull << shift) - divisor) << 32) / divisor + 1);
  }

  __device__ __forceinline__ uint32_t quotient(uint32_t number) const {
    return (__umulhi(number, multiplier) + number) >> shift;
  }
};

// An element's index along each dimension, innermost first.
struct PackedIndex {
  uint32_t column, row, plane;

  __device__ __forceinline__ PackedIndex(uint32_t flat, const QuickDivisor& columns,
                                         const QuickDivisor& rows) {
    const uint32_t line = columns.quotient(flat);
    column = flat - line * columns.divisor;
    plane = rows.quotient(line);
    row = line - plane * rows.divisor;
  }

  template <class T>
  __device__ __forceinline__ T* in(const Operand& operand) const {
    return static_cast<T*>(operand.data) + offset_in(operand);
  }

  __device__ __forceinline__ uint32_t offset_in(const Operand& operand) const {
    return column * uint32_t(operand.stride[0]) + row * uint32_t(operand.stride[1]) +
           plane * uint32_t(operand.stride[2]);
  }
};

// N elements as they lie in memory. They are converted in a second step, since a conversion waits
// for its load, and the loads of all operands should be in flight together.
template <int N>
class Fetched {
 public:
  __device__ __forceinline__ void fetch(const Operand& operand, const PackedIndex& index) {
    using core::Dtype;
    const Dtype dtype = operand.dtype;
    const uint32_t offset = index.offset_in(operand);
    if (dtype == Dtype::kBFloat16 || dtype == Dtype::kHalf || dtype == Dtype::kInt16) {
      fetch_bits<uint16_t>(operand, offset);
    } else if (dtype == Dtype::kFloat || dtype == Dtype::kInt32) {
      fetch_bits<uint32_t>(operand, offset);
    } else if (dtype != Dtype::kInt64) {
      fetch_bits<uint8_t>(operand, offset);
    } else {
      // These would take twice the registers, so they become floats at once.
      const int64_t* const data = static_cast<const int64_t*>(operand.data) + offset;
#pragma unroll
      for (int i = 0; i < N; ++i) words_[i] = __float_as_uint(data[operand.stride[0] ? i : 0]);
    }
  }

  __device__ __forceinline__ Run<float, N> convert(const Operand& operand) const {
    Run<float, N> values = core::visit_any(operand.dtype, [&]<class T>(core::Type<T>) {
      Run<std::conditional_t<sizeof(T) == 8, float, T>, N> stored;
      memcpy(static_cast<void*>(&stored), words_, sizeof(stored));
      return stored.template to<float>();
    });
    if (operand.stride[0] == 0) {
      asm volatile("");  // a branch, where the compiler would select for every element
      values = Run<float, N>::of(values[0]);
    }
    return values;
  }

 private:
  template <class Bits>
  __device__ __forceinline__ void fetch_bits(const Operand& operand, uint32_t offset) {
    using Words = Run<uint32_t, N * sizeof(Bits) / 4>;
    const Bits* const data = static_cast<const Bits*>(operand.data) + offset;
    if (operand.stride[0]) {
      const Words words = *reinterpret_cast<const Words*>(data);
      memcpy(words_, &words, sizeof(words));
    } else {
      words_[0] = *data;
    }
  }

  uint32_t words_[N] = {};
};

template <class Loss, class T>
__global__ void __launch_bounds__(kBlockThreads, kResidentPointwiseBlocks)
    pointwise_packed(const __grid_constant__ PointwiseCall call, const Loss loss,
                     const Launch launch, const Waves waves, const QuickDivisor columns,
                     const QuickDivisor rows) {
  using Math = core::MathFor<T>;
  constexpr int kSize = Pack<T>::kSize;
  const Work<float> work(call, launch);
  if (work.is_empty()) return;
  const bool reads_upstream = work.gradient && !call.shares_upstream;
  double sum = 0;
  const uint32_t packs = uint32_t(call.count / kSize);
  const Waves::Share share = waves.own_share();
  const uint32_t end = min(uint32_t(share.end) * kBlockThreads, packs);
  for (uint32_t at = uint32_t(share.first) * kBlockThreads + threadIdx.x; at < end;
       at += waves.part_blocks * kBlockThreads) {
    const PackedIndex index(at * kSize, columns, rows);
    const Pack<T> input = Pack<T>::load(index.in<T>(call.input));
    Fetched<kSize> target, pos_weight, weight, upstream;
    target.fetch(call.target, index);
    if (call.pos_weight) pos_weight.fetch(call.pos_weight, index);
    if (call.weight) weight.fetch(call.weight, index);
    if (reads_upstream) upstream.fetch(call.upstream, index);

    Elements<Math, kSize> pack;
    input.unpack(pack.x.element);
    pack.y = target.convert(call.target);
    if (call.pos_weight) pack.pos_weight = pos_weight.convert(call.pos_weight);
    if (call.weight || reads_upstream) {
      // A call that reads the upstream gradient wants no loss, so one factor serves both results.
      const auto weights = call.weight ? weight.convert(call.weight) : Run<float, kSize>::of(1);
      auto factor = weights;
      if (reads_upstream) {
        const auto values = upstream.convert(call.upstream);
        for (int i = 0; i < kSize; ++i) factor[i] *= values[i];
      }
      pack.evaluate(loss, work);
      for (int i = 0; i < kSize; ++i) {
        const auto unless_masked = [&](float value) {
          return core::unless_masked<Math>(Loss::kWeightMasks, weights[i], value);
        };
        pack.losses[i] = unless_masked(core::weighted<Math>(factor[i], pack.losses[i]));
        pack.slopes[i] = unless_masked(pack.slopes[i] * (factor[i] * work.gradient_scale));
      }
    } else {
      pack.evaluate(loss, work);
      for (float& slope : pack.slopes.element) slope *= work.gradient_scale;
    }
    if (work.gradient) Pack<T>::of(pack.slopes.element).store(index.in<T>(call.grad_input));
    if (call.losses) {
      core::visit_floating(call.losses.dtype, [&]<class Out>(core::Type<Out>) {
        *reinterpret_cast<Run<Out, kSize>*>(index.in<Out>(call.losses)) =
            pack.losses.template to<Out>();
      });
    } else if (work.loss) {
      sum += pack.losses.sum();
    }
  }
  finish_loss(call, sum + do_tail<T>(call, loss, work), launch);
}

}  // namespace flashloss::cuda
