// The slices that a row operation reads and writes, as values in the type of its arithmetic. Both
// kinds of stream take a pack of kSize classes, named by the first.
#pragma once

#include "core/rows/samples.h"
#include "cuda/base/pack.cuh"

namespace flashloss::cuda {

// Contiguous elements of a type that the kernel is compiled for.
template <class T, int kSize>
struct TypedStream : Span<T> {
  using Real = core::RealOf<T>;
  static constexpr int kPartSize = Pack<T>::kSize, kParts = kSize / kPartSize;

  // Still unconverted, so that other loads can start before these are waited for.
  template <int kBatch>
  struct Batch {
    Pack<T> packs[kParts][kBatch];

    __device__ __forceinline__ void unpack(int b, Real (&x)[kSize]) const {
      for (int part = 0; part < kParts; ++part) packs[part][b].unpack(x + part * kPartSize);
    }
  };

  static __device__ __forceinline__ TypedStream of(const core::Rows& rows, int64_t row_offset,
                                                   int64_t first, int count) {
    return {{static_cast<T*>(rows.data) + row_offset + first, count}};
  }

  __device__ __forceinline__ int element_bytes() const { return sizeof(T); }
  __device__ __forceinline__ TypedStream at(void* start, int length) const {
    return {{static_cast<T*>(start), length}};
  }
  __device__ __forceinline__ void* address(int index) const { return this->data + index; }

  template <int kBatch>
  __device__ __forceinline__ void load_batch(int begin, int step, Batch<kBatch>& batch) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      this->load(begin + part * kPartSize, step, batch.packs[part]);
  }

  template <bool kStreams>
  __device__ __forceinline__ void store_pack(int first, const Real (&x)[kSize]) const {
    for (int i = 0; i < kSize; i += kPartSize)
      this->template store<kStreams>(first + i, Pack<T>::of(x + i));
  }

  __device__ __forceinline__ Real get(int index) const { return Real(this->data[index]); }
  __device__ __forceinline__ void set(int index, Real x) const { this->data[index] = T(x); }
};

// Elements of any stride, and of any floating type that is no wider than Real.
template <class Real, int kSize>
struct AnyStream {
  char* data;
  int count;
  int64_t stride;
  core::Dtype dtype;

  template <int kBatch>
  struct Batch {
    Real values[kBatch][kSize];

    __device__ __forceinline__ void unpack(int b, Real (&x)[kSize]) const {
      for (int i = 0; i < kSize; ++i) x[i] = values[b][i];
    }
  };

  static __device__ __forceinline__ AnyStream of(const core::Rows& rows, int64_t row_offset,
                                                 int64_t first, int count) {
    AnyStream stream{static_cast<char*>(rows.data), count, rows.class_stride, rows.dtype};
    stream.data += (row_offset + first * rows.class_stride) * stream.element_bytes();
    return stream;
  }

  __device__ __forceinline__ int element_bytes() const {
    return visit([]<class T>(T*) { return int(sizeof(T)); });
  }
  __device__ __forceinline__ AnyStream at(void* start, int length) const {
    return {static_cast<char*>(start), length, stride, dtype};
  }
  __device__ __forceinline__ void* address(int index) const {
    return data + index * stride * element_bytes();
  }

  // It has no use for prefetching, since its kernels are bound by their instructions.
  __device__ __forceinline__ bool is_aligned() const { return true; }
  __device__ __forceinline__ void prefetch(int, int, int) const {}

  __device__ __forceinline__ int head(int bytes) const {
    return visit(
        [&]<class T>(T* first) { return Span<T, true>{first, count, stride}.head(bytes); });
  }

  template <int kBatch>
  __device__ __forceinline__ void load_batch(int begin, int step, Batch<kBatch>& batch) const {
    visit([&]<class T>(T* first) {
      const bool is_whole = stride == 1 && misalignment<alignof(Whole<T>)>(first + begin) == 0;
      Whole<T> packs[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int at = begin + b * step + kSize <= count ? begin + b * step : begin;
        if (is_whole) {
          packs[b] = *reinterpret_cast<const Whole<T>*>(first + at);
        } else {
          for (int i = 0; i < kSize; ++i) packs[b].values[i] = first[(at + i) * stride];
        }
      }
      for (int b = 0; b < kBatch; ++b) {
        for (int i = 0; i < kSize; ++i) batch.values[b][i] = core::RealOf<T>(packs[b].values[i]);
      }
    });
  }

  // In a contiguous stream, the pack must be aligned.
  template <bool kStreams>
  __device__ __forceinline__ void store_pack(int at, const Real (&x)[kSize]) const {
    visit([&]<class T>(T* first) {
      Whole<T> pack;
      for (int i = 0; i < kSize; ++i) pack.values[i] = T(core::RealOf<T>(x[i]));
      if (stride == 1) {
        *reinterpret_cast<Whole<T>*>(first + at) = pack;
      } else {
        for (int i = 0; i < kSize; ++i) first[(at + i) * stride] = pack.values[i];
      }
    });
  }

  __device__ __forceinline__ Real get(int index) const {
    return visit([&]<class T>(T* first) { return Real(core::RealOf<T>(first[index * stride])); });
  }

  __device__ __forceinline__ void set(int index, Real x) const {
    visit([&]<class T>(T* first) { first[index * stride] = T(core::RealOf<T>(x)); });
  }

 private:
  template <class T>
  struct alignas(core::smaller<int>(kSize * sizeof(T), kPackBytes)) Whole {
    T values[kSize];
  };

  template <class Visit>
  __device__ __forceinline__ auto visit(Visit visit) const {
    if (dtype == core::Dtype::kBFloat16) return visit(reinterpret_cast<core::BFloat16*>(data));
    if (dtype == core::Dtype::kHalf) return visit(reinterpret_cast<core::Half*>(data));
    if (dtype == core::Dtype::kFloat) return visit(reinterpret_cast<float*>(data));
    return visit(reinterpret_cast<Real*>(data));
  }
};

// An operation's inputs, which are walked side by side.
template <class Stream, int kCount>
struct Streams {
  Stream each[kCount];

  __device__ __forceinline__ Streams part(int first, int length) const {
    Streams parts;
    for (int k = 0; k < kCount; ++k) parts.each[k] = each[k].at(each[k].address(first), length);
    return parts;
  }

  __device__ __forceinline__ bool is_aligned() const {
    bool all = true;
    for (const Stream& stream : each) all &= stream.is_aligned();
    return all;
  }

  __device__ __forceinline__ void prefetch(int first, int length, int rank) const {
    for (const Stream& stream : each) stream.prefetch(first, length, rank);
  }
};

}  // namespace flashloss::cuda
