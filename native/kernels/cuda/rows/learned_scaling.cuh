#pragma once

#include "cuda/reduce/warp.cuh"

namespace flashloss::cuda {

// The call with its learned scale and temperature read, which the host cannot do without waiting.
// The whole block calls it.
template <bool kMayBeLearned, class Call>
__device__ __forceinline__ const Call& with_scaling_loaded(const Call& given) {
  if constexpr (kMayBeLearned) {
    __shared__ Words<Call> copy;
    Call& call = reinterpret_cast<Call&>(copy);
    for (int i = threadIdx.x; i < sizeof(given) / 4; i += blockDim.x) {
      copy.word[i] = reinterpret_cast<const uint32_t*>(&given)[i];
    }
    __syncthreads();
    if (threadIdx.x == 0 && given.scaling_options.is_learned()) call.load_scaling();
    __syncthreads();
    return call;
  } else {
    return given;
  }
}

}  // namespace flashloss::cuda
