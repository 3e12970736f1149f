#include "ops/binding.h"

#include <ATen/ATen.h>

namespace flashloss::ops {
namespace {

alignas(128) char nothing;

}  // namespace

core::Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return core::Dtype::kHalf;
    case at::kBFloat16:
      return core::Dtype::kBFloat16;
    case at::kFloat:
      return core::Dtype::kFloat;
    case at::kDouble:
      return core::Dtype::kDouble;
    case at::kLong:
      return core::Dtype::kInt64;
    case at::kInt:
      return core::Dtype::kInt32;
    case at::kShort:
      return core::Dtype::kInt16;
    case at::kChar:
      return core::Dtype::kInt8;
    case at::kByte:
    case at::kBool:
      return core::Dtype::kUInt8;
    default:
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", tensor.scalar_type());
  }
}

void* read_address(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  check_storage("a tensor", tensor);
  return tensor.numel() ? const_cast<void*>(tensor.const_data_ptr()) : &nothing;
}

void* write_address(const at::Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  check_storage("a tensor", tensor);
  return tensor.numel() ? tensor.mutable_data_ptr() : &nothing;
}

core::Values output_values(const at::Tensor& contiguous) {
  if (!contiguous.defined()) return {};
  return {write_address(contiguous), dtype_of(contiguous)};
}

at::Tensor on_device(const at::Tensor& tensor, c10::Device device) {
  if (!tensor.defined() || tensor.device() == device) return tensor;
  return at::full({}, tensor.item(), tensor.options().device(device));
}

const void* Binding::array(const at::Tensor& tensor, c10::SymIntArrayRef shape,
                           at::ScalarType dtype) {
  if (!tensor.defined()) return nullptr;
  check_storage("a weight", tensor);
  return read_address(hold(on_device(tensor, device_).to(dtype).expand_symint(shape).contiguous()));
}

core::Values Binding::values(const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  if (!tensor.defined()) return {};
  check_storage("a weight", tensor);
  at::Tensor values = on_device(tensor, device_);
  if (!values.is_floating_point()) values = values.to(at::kDouble);
  const bool single = values.numel() == 1 ||
                      std::ranges::all_of(values.strides(), [](int64_t step) { return step == 0; });
  const at::Tensor& held = hold(single ? values : values.expand_symint(shape).contiguous());
  return {read_address(held), dtype_of(held), int8_t(single ? 0 : 1)};
}

core::SampleGrid bind_rows(int64_t class_dim, std::initializer_list<RowsBinding> bindings) {
  const at::IntArrayRef sizes = bindings.begin()->tensor.sizes();
  core::SampleGrid grid{.count = 1, .dims = 0, .size = {1}};
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (dim == class_dim) continue;
    grid.count *= sizes[dim];
    if (sizes[dim] == 1 || bindings.begin()->tensor.numel() == 0) continue;
    const int last = grid.dims - 1;
    const auto continues = [&](const RowsBinding& binding) {
      return !binding.tensor.defined() ||
             binding.tensor.stride(dim) == binding.rows.stride[last] * grid.size[last];
    };
    if (last >= 0 && std::ranges::all_of(bindings, continues)) {
      grid.size[last] *= sizes[dim];
      continue;
    }
    TORCH_INTERNAL_ASSERT(grid.dims < core::kMaxSampleDims);
    for (const auto& [tensor, rows, written] : bindings) {
      if (tensor.defined()) rows.stride[grid.dims] = tensor.stride(dim);
    }
    grid.size[grid.dims++] = sizes[dim];
  }
  const bool is_lone = grid.dims == 0;
  grid.dims = std::max(grid.dims, 1);
  for (const auto& [tensor, rows, written] : bindings) {
    if (!tensor.defined()) continue;
    // It chooses the kernel, which must not change for a batch of one.
    const int64_t inner = tensor.dim() - (class_dim == tensor.dim() - 1 ? 2 : 1);
    if (is_lone && inner >= 0) rows.stride[0] = tensor.stride(inner);
    rows.data = written ? write_address(tensor) : read_address(tensor);
    rows.dtype = dtype_of(tensor);
    rows.class_stride = sizes[class_dim] > 1 ? tensor.stride(class_dim) : 1;
  }
  return grid;
}

}  // namespace flashloss::ops
