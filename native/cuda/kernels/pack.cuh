// 16-byte accesses to runs of elements that need be neither aligned nor contiguous.
#pragma once

#include <cstring>

#include "core/dtype.h"
#include "cuda/kernels/tuning.h"

namespace flashloss::cuda {

template <class T>
struct alignas(kPackBytes) Pack {
  static constexpr int kSize = kPackBytes / sizeof(T);
  using Real = core::RealOf<T>;

  uint32_t word[4];

  __device__ __forceinline__ void unpack(Real* values) const {
    for (int i = 0; i < kSize; ++i) {
      if constexpr (std::is_same_v<T, core::BFloat16>) {
        values[i] = __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
      } else if constexpr (std::is_same_v<T, core::Half>) {
        values[i] = __half2float(__ushort_as_half(word[i / 2] >> (i % 2 * 16)));
      } else {
        memcpy(&values[i], &word[i * sizeof(T) / 4], sizeof(T));
      }
    }
  }

  static __device__ __forceinline__ Pack of(const Real* values) {
    Pack pack;
    if constexpr (sizeof(T) == 2) {
      for (int i = 0; i < 4; ++i) {
        if constexpr (std::is_same_v<T, core::Half>) {
          const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
          memcpy(&pack.word[i], &pair, 4);
        } else {
          const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
          memcpy(&pack.word[i], &pair, 4);
        }
      }
    } else {
      memcpy(pack.word, values, kPackBytes);
    }
    return pack;
  }

  static __device__ __forceinline__ Pack load(const void* aligned) {
    const uint4 bits = *static_cast<const uint4*>(aligned);
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  __device__ __forceinline__ void store(void* aligned) const {
    *static_cast<uint4*>(aligned) = make_uint4(word[0], word[1], word[2], word[3]);
  }

  // The 16 bytes that start `shift` bytes into `low` and run on into `high`.
  static __device__ __forceinline__ Pack spanning(const Pack& low, const Pack& high, int shift) {
    uint32_t words[8];
    for (int i = 0; i < 4; ++i) {
      words[i] = low.word[i];
      words[i + 4] = high.word[i];
    }
    // Selects, since registers cannot be indexed.
    for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
    for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
    Pack pack;
    for (int i = 0; i < 4; ++i) {
      pack.word[i] = sizeof(T) == 2 ? __funnelshift_r(words[i], words[i + 1], shift * 8) : words[i];
    }
    return pack;
  }
};

template <int kBytes = kPackBytes>
FLASHLOSS_INLINE int misalignment(const void* pointer) {
  return int(reinterpret_cast<uintptr_t>(pointer) % kBytes);
}

// A pack is named by its first element, and may hang over either end. No byte outside the span is
// touched: such elements load as zero and are not stored.
template <class T>
struct Span {
  static constexpr int kSize = Pack<T>::kSize;
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

  T* data;
  int64_t stride;
  int count;

  __device__ __forceinline__ Pack<T> load(int first) const {
    return is_vector(first) ? Pack<T>::load(data + first) : gather(first);
  }

  // Loads the packs at first, first + step and so on, all in flight together. `step` is a whole
  // number of packs.
  template <int kBatch>
  __device__ __forceinline__ void load(int first, int step, Pack<T> (&packs)[kBatch]) const {
    const int shift = misalignment(data + first);
    // An unaligned pack is cut from its two aligned neighbours, which must lie within the span.
    const int margin = shift ? kSize : 0;
    bool loaded[kBatch];
    for (int b = 0; b < kBatch; ++b) loaded[b] = stride == 1 && holds(first + b * step, margin);
    const char* aligned = reinterpret_cast<const char*>(data + first) - shift;
    for (int b = 0; b < kBatch; ++b) {
      if (loaded[b]) packs[b] = Pack<T>::load(aligned + b * step * int(sizeof(T)));
    }
    if (shift) {
      Pack<T> next[kBatch];
      for (int b = 0; b < kBatch; ++b) {
        if (loaded[b]) next[b] = Pack<T>::load(aligned + b * step * int(sizeof(T)) + kPackBytes);
      }
      for (int b = 0; b < kBatch; ++b) packs[b] = Pack<T>::spanning(packs[b], next[b], shift);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (!loaded[b] && first + b * step < count) packs[b] = gather(first + b * step);
    }
  }

  __device__ __forceinline__ void store(int first, const Pack<T>& pack) const {
    if (is_vector(first)) return pack.store(data + first);
    Bits* element = reinterpret_cast<Bits*>(data) + first * stride;
    for (int i = 0; i < kSize; ++i, element += stride) {
      Bits bits;
      if constexpr (sizeof(T) == 2) {
        bits = pack.word[i / 2] >> (i % 2 * 16);
      } else {
        memcpy(&bits, &pack.word[i * sizeof(T) / 4], sizeof(T));
      }
      if (unsigned(first + i) < unsigned(count)) *element = bits;
    }
  }

  // The first element, at or before 0, from which packs start on multiples of kBytes.
  template <int kBytes>
  __device__ __forceinline__ int aligned_origin() const {
    return stride == 1 ? -misalignment<kBytes>(data) / int(sizeof(T)) : 0;
  }

 private:
  __device__ __forceinline__ bool holds(int first, int margin) const {
    return first >= margin && first + kSize + margin <= count;
  }

  __device__ __forceinline__ bool is_vector(int first) const {
    return stride == 1 && holds(first, 0) && misalignment(data + first) == 0;
  }

  __device__ __forceinline__ Pack<T> gather(int first) const {
    Bits bits[kSize];
    const Bits* element = reinterpret_cast<const Bits*>(data) + first * stride;
    for (int i = 0; i < kSize; ++i, element += stride) {
      bits[i] = unsigned(first + i) < unsigned(count) ? *element : 0;
    }
    Pack<T> pack;
    if constexpr (sizeof(T) == 2) {
      for (int i = 0; i < 4; ++i) pack.word[i] = bits[2 * i] | uint32_t(bits[2 * i + 1]) << 16;
    } else {
      memcpy(pack.word, bits, kPackBytes);
    }
    return pack;
  }
};

}  // namespace flashloss::cuda
