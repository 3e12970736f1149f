// The first rung of the reduction ladder. Every rung combines in a fixed order and leaves the
// result in every thread that took part.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/base/tuning.h"

namespace flashloss::cuda {

struct Add {
  template <class T>
  __device__ T operator()(const T& a, const T& b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

// Any plain struct, as words that can be shuffled or kept in shared memory.
template <class T>
struct alignas(T) Words {
  uint32_t word[sizeof(T) / 4];

  Words() = default;
  __device__ Words(const T& value) { memcpy(word, &value, sizeof(T)); }

  __device__ T value() const {
    T result;
    memcpy(&result, word, sizeof(T));
    return result;
  }
};

// Over each aligned group of `lanes` lanes, a power of two. The whole warp calls it.
template <class T, class Op>
__device__ __forceinline__ T warp_reduce(T value, Op op, int lanes = kWarpThreads) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    if (distance >= lanes) break;
    Words<T> other(value);
    for (uint32_t& word : other.word) word = __shfl_xor_sync(0xffffffff, word, distance);
    value = op(value, other.value());
  }
  return value;
}

}  // namespace flashloss::cuda
