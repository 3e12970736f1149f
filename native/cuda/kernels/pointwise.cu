// The engine of the pointwise losses: a lean kernel for flat input and target of one type, and a
// general one for weights, broadcasting, strides and mixed types. Forwards reduce as they go.
#include "core/pointwise_call.h"
#include "cuda/kernels/grid_size.cuh"
#include "cuda/kernels/pack.cuh"
#include "cuda/reduce/grid.cuh"
#include "generated/PointwiseLosses.h"

namespace flashloss::cuda {
namespace {

using core::Operand;
using core::PointwiseCall;

__device__ __noinline__ void fail_on_value(double input, double target) {
  const bool input_is_bad = !core::in_unit_interval(input);
  printf("flashloss: binary_cross_entropy's %s should be between 0 and 1, but holds %.9g\n",
         input_is_bad ? "input" : "target", input_is_bad ? input : target);
  __assert_fail("flashloss: value is not between 0 and 1", __FILE__, __LINE__, __func__);
}

template <class Loss, class Real, int N>
__device__ __forceinline__ void assert_in_domain(const Real (&x)[N], const Real (&y)[N]) {
  if constexpr (Loss::kNeedsUnitInterval) {
    bool valid = true;
    for (int i = 0; i < N; ++i)
      valid &= core::in_unit_interval(x[i]) & core::in_unit_interval(y[i]);
    if (valid) return;
    Real bad_x = 0, bad_y = 0;
    for (int i = 0; i < N; ++i) {
      if (!core::in_unit_interval(x[i])) bad_x = x[i];
      if (!core::in_unit_interval(y[i])) bad_y = y[i];
    }
    fail_on_value(bad_x, bad_y);
  }
}

__device__ __forceinline__ void finish_forward(const PointwiseCall& call, double sum,
                                               const GridScratch& scratch) {
  if (!call.reduced_loss) return;
  grid_sum(sum, scratch, [&](double total) { call.reduced_loss.store(0, total / call.divisor); });
}

// `valid` of an operand's N neighbours; the others load as zero. As one access where they allow it.
template <class Real, int N>
__device__ __forceinline__ void load(const Operand& operand, int64_t offset, int valid,
                                     Real (&values)[N]) {
  core::visit_any(operand.dtype, [&]<class T>(core::Type<T>) {
    const T* data = static_cast<const T*>(operand.data) + offset;
    struct alignas(core::smaller<int>(N * sizeof(T), kPackBytes)) Run {
      T element[N];
    };
    if (operand.stride[0] == 1 && valid == N && misalignment<alignof(Run)>(data) == 0) {
      const Run run = *reinterpret_cast<const Run*>(data);
      for (int i = 0; i < N; ++i) values[i] = Real(run.element[i]);
    } else {
      for (int i = 0; i < N; ++i) values[i] = i < valid ? Real(data[i * operand.stride[0]]) : 0;
    }
  });
}

template <class Real, int N>
__device__ __forceinline__ void store(const Operand& operand, int64_t offset, int valid,
                                      const Real (&values)[N]) {
  core::visit_floating(operand.dtype, [&]<class T>(core::Type<T>) {
    T* data = static_cast<T*>(operand.data) + offset;
    struct alignas(core::smaller<int>(N * sizeof(T), kPackBytes)) Run {
      T element[N];
    } run;
    for (int i = 0; i < N; ++i) run.element[i] = T(core::RealOf<T>(values[i]));
    if (operand.stride[0] == 1 && valid == N && misalignment<alignof(Run)>(data) == 0) {
      *reinterpret_cast<Run*>(data) = run;
    } else {
      for (int i = 0; i < N; ++i) {
        if (i < valid) data[i * operand.stride[0]] = run.element[i];
      }
    }
  });
}

FLASHLOSS_INLINE int64_t groups_per_line(const PointwiseCall& call) {
  return core::divide_up(call.size[0], kGroupSize);
}

template <class Loss, class Real, bool kBackward>
__global__ void __launch_bounds__(kBlockThreads)
    general(const __grid_constant__ PointwiseCall call, int64_t groups, GridScratch scratch) {
  using Math = core::ScalarMath<Real>;
  const Real scale = Real(1 / call.divisor);
  double sum = 0;
  for (int64_t group = grid_thread(); group < groups; group += grid_threads()) {
    const int64_t line = call.dims > 1 ? group / groups_per_line(call) : 0;
    const int64_t column = (group - line * groups_per_line(call)) * kGroupSize;
    const int valid = int(core::smaller<int64_t>(kGroupSize, call.size[0] - column));
    const core::PointwisePlace place(call, line, column);
    Real x[kGroupSize], y[kGroupSize], weight[kGroupSize], pos_weight[kGroupSize], out[kGroupSize];
    load(call.input, place.input, valid, x);
    load(call.target, place.target, valid, y);
    for (int i = 0; i < kGroupSize; ++i) weight[i] = pos_weight[i] = 1;
    if (call.weight) load(call.weight, place.weight, valid, weight);
    if (call.pos_weight) load(call.pos_weight, place.pos_weight, valid, pos_weight);

    if constexpr (kBackward) {
      load(call.upstream, place.upstream, valid, out);
      for (int i = 0; i < kGroupSize; ++i) weight[i] *= out[i] * scale;
      if (call.grad_input) {
        for (int i = 0; i < kGroupSize; ++i) {
          out[i] = weight[i] * Loss::template input_gradient<Math>(x[i], y[i], pos_weight[i]);
        }
        store(call.grad_input, place.grad_input, valid, out);
      }
      if (call.grad_target) {
        for (int i = 0; i < kGroupSize; ++i) {
          out[i] = weight[i] * Loss::template target_gradient<Math>(x[i], y[i], pos_weight[i]);
        }
        store(call.grad_target, place.grad_target, valid, out);
      }
    } else {
      assert_in_domain<Loss>(x, y);
      for (int i = 0; i < kGroupSize; ++i) {
        const Real loss = Loss::template loss<Math>(x[i], y[i], pos_weight[i]);
        out[i] = i < valid ? core::weighted<Math>(weight[i], loss) : 0;
      }
      if (call.losses) {
        store(call.losses, place.losses, valid, out);
      } else {
        for (Real loss : out) sum += loss;
      }
    }
  }
  if constexpr (!kBackward) finish_forward(call, sum, scratch);
}

template <class Loss, class T, bool kBackward>
__global__ void __launch_bounds__(kBlockThreads)
    flat(const __grid_constant__ PointwiseCall call, GridScratch scratch) {
  using Math = core::MathFor<T>;
  constexpr int kSize = Pack<T>::kSize, kStep = kBlockThreads * kSize;
  constexpr int kPiece = kFlatPacksPerThread * kStep;
  const float scale = float(1 / call.divisor);
  const bool shares_upstream = kBackward && call.upstream.stride[0] == 0 && call.count > 0;
  const float shared_upstream =
      shares_upstream ? core::Values{call.upstream.data, call.upstream.dtype}.load<float>(0) : 0;
  double sum = 0;
  // Leaves the gradients in `out`, or stores or sums the losses.
  const auto compute = [&]<int N>(int64_t at, float (&x)[N], float (&y)[N], float (&out)[N]) {
    if constexpr (kBackward) {
      for (float& upstream : out) upstream = shared_upstream * scale;
      if (!shares_upstream) {
        load(call.upstream, at * call.upstream.stride[0], N, out);
        for (float& upstream : out) upstream *= scale;
      }
      for (int i = 0; i < N; ++i) out[i] *= Loss::template input_gradient<Math>(x[i], y[i], 1.f);
    } else {
      assert_in_domain<Loss>(x, y);
      for (int i = 0; i < N; ++i) out[i] = Loss::template loss<Math>(x[i], y[i], 1.f);
      if (call.losses) return store(call.losses, at, N, out);
      for (int i = 1; i < N; ++i) out[0] += out[i];
      sum += out[0];
    }
  };

  const int64_t in_packs = call.count & -kSize;
  for (int64_t first = int64_t(blockIdx.x) * kPiece; first + threadIdx.x * kSize < in_packs;
       first += int64_t(gridDim.x) * kPiece) {
    const int count = int(core::smaller<int64_t>(kPiece, in_packs - first));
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
      float x[kSize], y[kSize], out[kSize];
      inputs[b].unpack(x);
      targets[b].unpack(y);
      compute(first + begin, x, y, out);
      if constexpr (kBackward) piece_of(call.grad_input).store(begin, Pack<T>::of(out));
    }
  }
  if (const int64_t at = in_packs + grid_thread(); at < call.count) {
    const auto element = [&](const Operand& operand) { return static_cast<T*>(operand.data) + at; };
    float x[1] = {float(*element(call.input))}, y[1] = {float(*element(call.target))}, out[1];
    compute(at, x, y, out);
    if constexpr (kBackward) *element(call.grad_input) = T(out[0]);
  }
  if constexpr (!kBackward) finish_forward(call, sum, scratch);
}

bool is_flat(const PointwiseCall& call) {
  const auto like_input = [&](const Operand& operand) {
    return operand.dtype == call.input.dtype && operand.stride[0] == 1;
  };
  return call.dims == 1 && !call.in_double && !call.weight && !call.pos_weight &&
         !call.grad_target && like_input(call.input) && like_input(call.target) &&
         (!call.is_backward() || like_input(call.grad_input));
}

template <class Loss, bool kBackward>
void launch_loss(const Launch& launch, const PointwiseCall& call) {
  const auto run = [&](auto kernel, int64_t blocks, auto... arguments) {
    const int grid =
        call.reduced_loss ? bounded_grid(launch, kernel, blocks, 1) : full_grid(blocks);
    kernel<<<grid, kBlockThreads, 0, launch.stream>>>(call, arguments..., launch.scratch);
  };
  if (is_flat(call)) {
    core::visit_floating(call.input.dtype, [&]<class T>(core::Type<T>) {
      if constexpr (!std::is_same_v<T, double>) {
        const int piece = kFlatPacksPerThread * kBlockThreads * Pack<T>::kSize;
        run(flat<Loss, T, kBackward>, core::divide_up(call.count, piece));
      }
    });
    return;
  }
  const int64_t groups = call.count ? call.count / call.size[0] * groups_per_line(call) : 0;
  run(call.in_double ? general<Loss, double, kBackward> : general<Loss, float, kBackward>,
      core::divide_up(groups, kBlockThreads), groups);
}

void launch_pointwise(const Launch& launch, const PointwiseCall& call) {
  visit_pointwise_loss(call.functor, [&]<class Loss>(Loss) {
    call.is_backward() ? launch_loss<Loss, true>(launch, call)
                       : launch_loss<Loss, false>(launch, call);
  });
}

}  // namespace

void pointwise(const PointwiseCall& call) {
  Launcher(bool(call.reduced_loss))(launch_pointwise, call);
}

}  // namespace flashloss::cuda
