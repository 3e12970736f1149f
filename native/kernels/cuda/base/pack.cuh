// 16-byte accesses to runs of elements that need be neither aligned nor contiguous.
#pragma once

#include <cstring>

#include "core/base/dtype.h"
#include "core/base/tuning.h"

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

  // To global memory, marked as the first to leave L2, which keeps what is still to be read.
  __device__ __forceinline__ void stream(void* aligned) const {
    __stcs(static_cast<uint4*>(aligned), make_uint4(word[0], word[1], word[2], word[3]));
  }

  // The 16 bytes that start kWords words and `bits` bits into `low`, and run on into `high`.
  template <int kWords>
  static __device__ __forceinline__ Pack spanning(const Pack& low, const Pack& high, int bits) {
    const auto word = [&](int i) { return i < 4 ? low.word[i] : high.word[i - 4]; };
    Pack pack;
    for (int i = 0; i < 4; ++i) {
      pack.word[i] = __funnelshift_r(word(kWords + i), word(kWords + i + 1), bits);
    }
    return pack;
  }
};

template <int kBytes = kPackBytes>
FLASHLOSS_INLINE int misalignment(const void* pointer) {
  return int(reinterpret_cast<uintptr_t>(pointer) % kBytes);
}

// A run of elements. A pack is named by its first element, and must lie wholly within the span. No
// byte outside the span is touched. Without kStrided the stride is 1, and costs nothing.
template <class T, bool kStrided = false>
struct Span {
  static constexpr int kSize = Pack<T>::kSize;

  T* data;
  int count;
  int64_t stride = 1;

  __device__ __forceinline__ T& operator[](int index) const {
    return kStrided ? data[index * stride] : data[index];
  }

  __device__ __forceinline__ Span part(int first, int length) const {
    return {&(*this)[first], length, stride};
  }

  __device__ __forceinline__ bool is_aligned() const { return misalignment(data) == 0; }

  __device__ __forceinline__ Pack<T> load(int first) const {
    return is_contiguous() && misalignment(data + first) == 0 ? Pack<T>::load(data + first)
                                                              : gather(first);
  }

  // Loads the packs at first, first + step and so on, all in flight together. Those that would
  // pass the end repeat the first. `step` is a whole number of packs.
  template <int kBatch>
  __device__ __forceinline__ void load(int first, int step, Pack<T> (&packs)[kBatch]) const {
    int at[kBatch], last = first;
    for (int b = 0; b < kBatch; ++b) {
      at[b] = b == 0 || first + b * step + kSize <= count ? first + b * step : first;
      last = max(last, at[b]);
    }
    const int shift = misalignment(data + first);
    if (is_contiguous() && shift == 0) {
      for (int b = 0; b < kBatch; ++b) packs[b] = Pack<T>::load(data + at[b]);
    } else if (is_contiguous() && first >= kSize && last + 2 * kSize <= count) {
      // An unaligned pack is cut from its two aligned neighbours.
      const T* const aligned = data - shift / int(sizeof(T));
      Pack<T> next[kBatch];
      for (int b = 0; b < kBatch; ++b) {
        packs[b] = Pack<T>::load(aligned + at[b]);
        next[b] = Pack<T>::load(aligned + at[b] + kSize);
      }
      // A branch for each number of words, since registers cannot be indexed.
      const auto join = [&](auto spanning) {
        for (int b = 0; b < kBatch; ++b) packs[b] = spanning(packs[b], next[b], shift * 8);
      };
      if (shift < 8) {
        shift < 4 ? join(Pack<T>::template spanning<0>) : join(Pack<T>::template spanning<1>);
      } else {
        shift < 12 ? join(Pack<T>::template spanning<2>) : join(Pack<T>::template spanning<3>);
      }
    } else {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) packs[b] = gather(at[b]);
    }
  }

  // In a contiguous span, the pack must be aligned.
  template <bool kStreams = false>
  __device__ __forceinline__ void store(int first, const Pack<T>& pack) const {
    if (is_contiguous()) return kStreams ? pack.stream(data + first) : pack.store(data + first);
    Bits* element = reinterpret_cast<Bits*>(data) + first * stride;
    for (int i = 0; i < kSize; ++i, element += stride) {
      if constexpr (sizeof(T) == 2) {
        *element = pack.word[i / 2] >> (i % 2 * 16);
      } else {
        memcpy(element, &pack.word[i * sizeof(T) / 4], sizeof(T));
      }
    }
  }

  // Asks for `length` elements from `first` on to be brought to L2, a line by each rank.
  __device__ __forceinline__ void prefetch(int first, int length, int rank) const {
    const int offset = rank * (kLineBytes / int(sizeof(T)));
    if (is_contiguous() && offset < length && first + offset < count) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(data + first + offset));
    }
  }

  // How many elements come before the first multiple of `bytes`, a power of two.
  __device__ __forceinline__ int head(int bytes) const {
    const int ahead = int(-reinterpret_cast<uintptr_t>(data)) & (bytes - 1);
    return is_contiguous() ? min(ahead / int(sizeof(T)), count) : 0;
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

  __device__ __forceinline__ bool is_contiguous() const { return !kStrided || stride == 1; }

  __device__ __forceinline__ Pack<T> gather(int first) const {
    Bits bits[kSize];
    const Bits* element = reinterpret_cast<const Bits*>(&(*this)[first]);
    for (int i = 0; i < kSize; ++i, element += kStrided ? stride : 1) bits[i] = *element;
    Pack<T> pack;
    if constexpr (sizeof(T) == 2) {
      for (int i = 0; i < 4; ++i) pack.word[i] = bits[2 * i] | uint32_t(bits[2 * i + 1]) << 16;
    } else {
      memcpy(pack.word, bits, kPackBytes);
    }
    return pack;
  }
};

// The greatest or least element of some packs. NaN is passed over. 16-bit types go two at a time.
template <bool kGreatest, class T, int kBatch>
__device__ __forceinline__ core::RealOf<T> extreme_of(const Pack<T> (&packs)[kBatch]) {
  using Unit = std::conditional_t<std::is_same_v<T, core::Half>, __half2,
                                  std::conditional_t<sizeof(T) == 2, __nv_bfloat162, T>>;
  const auto pick = []<class U>(U a, U b) {
    if constexpr (std::is_floating_point_v<U>) {
      return kGreatest ? fmax(a, b) : fmin(a, b);
    } else {
      return kGreatest ? __hmax2(a, b) : __hmin2(a, b);
    }
  };
  Unit units[sizeof(packs) / sizeof(Unit)];
  memcpy(static_cast<void*>(units), packs, sizeof(packs));
  Unit best = units[0];
  for (int i = 1; i < sizeof(packs) / sizeof(Unit); ++i) best = pick(best, units[i]);
  if constexpr (sizeof(T) == 2) {
    return pick(__low2float(best), __high2float(best));
  } else {
    return best;
  }
}

}  // namespace flashloss::cuda
