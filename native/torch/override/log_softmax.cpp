// aten's _log_softmax and its backward. They are called far outside losses, so only the shapes
// at which we are faster are ours.
#include "core/losses/log_softmax.h"

#include <ATen/ATen.h>

#include "generated/DeviceKernels.h"
#include "generated/Overrides.h"
#include "ops/row_call.h"
#include "ops/settings.h"
#include "ops/thresholds.h"
#include "override/refusals.h"

namespace flashloss::override {
namespace {

bool is_half_to_float(at::ScalarType narrow, at::ScalarType wide) {
  return narrow == at::kHalf && wide == at::kFloat;
}

bool beats_stock(const Tensor& tensor, int64_t dim, int min_row_bytes) {
  if (!tensor.is_contiguous()) return false;
  const int64_t classes = tensor.size(dim);
  if (tensor.stride(dim) != 1)
    return classes >= kLogSoftmaxStridedClasses && tensor.stride(dim) >= kLogSoftmaxAdjacentRows;
  const bool is_large = classes * tensor.element_size() > min_row_bytes &&
                        int64_t(tensor.nbytes()) >= kLogSoftmaxMinBytes;
  return is_large || classes >= kLogSoftmaxLongRowClasses;
}

const char* refuse_rows(const Tensor& tensor, int64_t dim, int min_row_bytes) {
  if (!ops::is_float(tensor.scalar_type())) return kDtype;
  if (tensor.numel() == 0 || dim < -tensor.dim() || dim >= tensor.dim()) return kShape;
  const bool is_ours = tensor.is_cuda() && tensor.scalar_type() != at::kDouble &&
                       (settings::every_log_softmax || beats_stock(tensor, dim, min_row_bytes));
  return is_ours ? nullptr : "stock is as fast";
}

}  // namespace

const char* refuse_log_softmax(const Tensor& self, int64_t dim, bool half_to_float) {
  if (half_to_float && !is_half_to_float(self.scalar_type(), at::kFloat)) return kDtype;
  return refuse_rows(self, dim, kLogSoftmaxMinRowBytes);
}

const char* refuse_log_softmax_backward(const Tensor& grad_output, const Tensor& output,
                                        int64_t dim, at::ScalarType input_dtype) {
  const at::ScalarType dtype = output.scalar_type();
  if (dtype != input_dtype && !is_half_to_float(input_dtype, dtype)) return kDtype;
  return first_of({grad_output.sizes() == output.sizes() ? nullptr : kShape,
                   refuse_unlike(grad_output, output),
                   refuse_rows(output, dim, kLogSoftmaxBackwardMinRowBytes)});
}

Tensor log_softmax(const Tensor& self, int64_t dim, bool half_to_float) {
  const Tensor result = at::empty(
      self.sizes(), self.options().dtype(half_to_float ? at::kFloat : self.scalar_type()));
  ops::Binding binding(self.device());
  core::LogSoftmaxCall call;
  call.classes = self.size(dim);
  call.samples = ops::bind_rows(
      at::maybe_wrap_dim(dim, self.dim()),
      {{ops::readable_rows(binding, self), call.inputs[0]}, {result, call.written, true}});
  kernels::log_softmax(self.device(), call);
  return result;
}

Tensor log_softmax_backward(const Tensor& grad_output, const Tensor& output, int64_t dim,
                            at::ScalarType input_dtype) {
  using Call = core::LogSoftmaxBackwardCall;
  const Tensor result = at::empty(output.sizes(), output.options().dtype(input_dtype));
  ops::Binding binding(output.device());
  Call call;
  call.classes = output.size(dim);
  // An expanded gradient would get the general kernel. Stock copies it too.
  const Tensor upstream = grad_output.contiguous();
  call.samples =
      ops::bind_rows(at::maybe_wrap_dim(dim, output.dim()),
                     {{upstream, call.inputs[Call::kUpstream]},
                      {ops::readable_rows(binding, output), call.inputs[Call::kLogProbabilities]},
                      {result, call.written, true}});
  kernels::log_softmax_backward(output.device(), call);
  return result;
}

}  // namespace flashloss::override
