// How the losses over classes find each sample's row and its target.
#pragma once

#include "core/base/dtype.h"

namespace flashloss::core {

inline constexpr int kMaxSampleDims = 4;

// The dimensions other than the classes, merged where possible, innermost first. Samples are
// numbered in row-major order, which is how every per-sample array is laid out.
struct SampleGrid {
  int64_t count = 0;
  int dims = 1;
  int64_t size[kMaxSampleDims] = {};
};

// A tensor with one row of classes for each sample. Strides are in elements.
struct Rows {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat;
  int64_t class_stride = 1;
  int64_t stride[kMaxSampleDims] = {};

  FLASHLOSS_INLINE explicit operator bool() const { return data != nullptr; }

  FLASHLOSS_INLINE int64_t offset(const SampleGrid& grid, int64_t sample) const {
    int64_t offset = 0;
    int dim = 0;
    FLASHLOSS_NO_UNROLL
    for (; dim + 1 < grid.dims; ++dim) {
      const int64_t outer = sample / grid.size[dim];
      offset += (sample - outer * grid.size[dim]) * stride[dim];
      sample = outer;
    }
    return offset + sample * stride[dim];
  }

  template <class T>
  FLASHLOSS_INLINE T* row(const SampleGrid& grid, int64_t sample) const {
    return static_cast<T*>(data) + offset(grid, sample);
  }
};

#ifdef __CUDACC__
static __device__ __noinline__ void fail_on_target(int64_t target, int64_t row, int64_t classes) {
  printf("flashloss: target %lld in row %lld is out of range for %lld classes\n", (long long)target,
         (long long)row, (long long)classes);
  __assert_fail("flashloss: target is out of range", __FILE__, __LINE__, __func__);
}
#endif

struct Label {
  int64_t value = -1;
  bool kept = false;  // false when ignored, and when out of range: such a row is never read
  bool out_of_range = false;
};

struct IndexTargets {
  const void* data = nullptr;
  Dtype dtype = Dtype::kInt64;
  int64_t ignore_index = 0;
  int64_t classes = 0;
  int64_t first_row = 0;  // where these lie among the user's

  FLASHLOSS_INLINE explicit operator bool() const { return data != nullptr; }

  FLASHLOSS_INLINE Label label_of(int64_t value) const {
    const bool in_range = uint64_t(value) < uint64_t(classes), ignored = value == ignore_index;
    return {value, in_range && !ignored, !in_range && !ignored};
  }

  FLASHLOSS_INLINE Label at(int64_t sample) const {
    if (dtype == Dtype::kInt64) return label_of(static_cast<const int64_t*>(data)[sample]);
    return label_of(dtype == Dtype::kInt32 ? static_cast<const int32_t*>(data)[sample]
                                           : static_cast<const uint8_t*>(data)[sample]);
  }

  // Called by one thread for each sample. On the CPU the operator has checked already.
  FLASHLOSS_INLINE void assert_in_range(const Label& label, int64_t sample) const {
#ifdef __CUDA_ARCH__
    if (label.out_of_range) fail_on_target(label.value, first_row + sample, classes);
#endif
  }
};

}  // namespace flashloss::core
