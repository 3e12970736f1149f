// Describes tensors in the terms of native/core.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "core/base/tuning.h"
#include "core/rows/samples.h"
#include "ops/checks.h"

namespace flashloss::ops {

core::Dtype dtype_of(const at::Tensor& tensor);

// Null for an undefined tensor, and never for an empty one.
void* read_address(const at::Tensor& tensor);
void* write_address(const at::Tensor& tensor);

// Whether the tensor starts where a kernel can take whole packs, and again every `pitch` elements.
inline bool starts_on_packs(const at::Tensor& tensor, int64_t pitch = 0) {
  return reinterpret_cast<uintptr_t>(read_address(tensor)) % kPackBytes == 0 &&
         pitch * tensor.element_size() % kPackBytes == 0;
}

core::Values output_values(const at::Tensor& contiguous);

// Moves a CPU scalar to `device` as a kernel argument, where a copy would wait for the stream.
at::Tensor on_device(const at::Tensor& tensor, c10::Device device);

// An operator must return tensors, so a traced one returns an absent result as an empty one.
template <class... Tensors>
auto all_defined(const at::Tensor& input, const Tensors&... tensors) {
  return std::tuple((tensors.defined() ? tensors : input.new_empty({0}))...);
}

// Owns the converted copies that one call's kernels read.
class Binding {
 public:
  explicit Binding(c10::Device device) : device_(device) {}

  c10::Device device() const { return device_; }

  const at::Tensor& hold(at::Tensor tensor) { return held_.emplace_back(std::move(tensor)); }

  // The tensor broadcast to `shape`, as a contiguous array of `dtype`.
  const void* array(const at::Tensor& tensor, c10::SymIntArrayRef shape, at::ScalarType dtype);

  // Likewise in a floating type of its own, but one value stays one value.
  core::Values values(const at::Tensor& tensor, c10::SymIntArrayRef shape);

 private:
  c10::Device device_;
  c10::SmallVector<at::Tensor, 8> held_;
};

struct RowsBinding {
  const at::Tensor& tensor;  // may be undefined
  core::Rows& rows;
  bool written = false;
};

// Whether a tensor's samples fit a SampleGrid whatever its strides. A contiguous one's always do.
inline bool fits_any_layout(const at::Tensor& tensor) {
  return tensor.dim() - 1 <= core::kMaxSampleDims;
}

// Fills in the rows of tensors of one shape, of which the first is defined.
core::SampleGrid bind_rows(int64_t class_dim, std::initializer_list<RowsBinding> bindings);

}  // namespace flashloss::ops
