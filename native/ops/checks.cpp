#include "ops/checks.h"

#include <ATen/OpMathType.h>

namespace flashloss::ops {
namespace {

// A size that is known only at run time is asserted there.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

void check_positive(const char* name, double value) {
  TORCH_CHECK_VALUE(value > 0 && std::isfinite(value), "flashloss: ", name,
                    " must be positive and finite, but got ", value);
}

}  // namespace

bool is_float(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

bool is_real(at::ScalarType dtype) {
  return is_float(dtype) || dtype == at::kLong || dtype == at::kInt || dtype == at::kShort ||
         dtype == at::kChar || dtype == at::kByte || dtype == at::kBool;
}

bool is_cpu_scalar(const at::Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

bool broadcasts_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef to) {
  return shape.size() <= to.size() &&
         std::equal(shape.rbegin(), shape.rend(), to.rbegin(), [](const auto& a, const auto& b) {
           return TORCH_GUARD_OR_FALSE(a.sym_eq(1)) || expect_equal(a, b);
         });
}

at::ScalarType real_type(const at::Tensor& input) { return at::toOpMathType(input.scalar_type()); }

core::Reduction parse_reduction(std::string_view reduction) {
  if (reduction == "mean") return core::Reduction::kMean;
  if (reduction == "sum") return core::Reduction::kSum;
  TORCH_CHECK_VALUE(reduction == "none",
                    "flashloss: reduction must be 'none', 'mean' or 'sum', but got '", reduction,
                    "'");
  return core::Reduction::kNone;
}

Shape sample_shape(const at::Tensor& input, int64_t class_dim) {
  Shape shape(input.sym_sizes().begin(), input.sym_sizes().end());
  shape.erase(shape.begin() + class_dim);
  return shape;
}

void check_float(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.defined() || is_float(tensor.scalar_type()), "flashloss: ", name,
              " must have dtype float16, bfloat16, float32 or float64, but got ",
              tensor.scalar_type());
}

void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK(!tensor.defined() || tensor.device() == input.device(), "flashloss: ", name,
              " must be on the same device as input, ", input.device(), ", but is on ",
              tensor.device());
}

void check_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  if (!tensor.defined()) return;
  const c10::SymIntArrayRef own = tensor.sym_sizes();
  TORCH_CHECK_VALUE(std::equal(own.begin(), own.end(), shape.begin(), shape.end(), expect_equal),
                    "flashloss: ", name, " must have shape ", shape, ", but got ", own);
}

void check_factor(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                  const at::Tensor& input) {
  if (!tensor.defined()) return;
  TORCH_CHECK(is_real(tensor.scalar_type()), "flashloss: ", name,
              " must have a real dtype, but got ", tensor.scalar_type());
  TORCH_CHECK_VALUE(broadcasts_to(tensor.sym_sizes(), shape), "flashloss: ", name,
                    " must broadcast to shape ", shape, ", but got ", tensor.sym_sizes());
  if (!is_cpu_scalar(tensor)) check_device(name, tensor, input);
}

void check_index_target(const at::Tensor& target, const Shape& samples, const at::Tensor& input) {
  const at::ScalarType dtype = target.scalar_type();
  TORCH_CHECK(
      dtype == at::kLong || dtype == at::kInt || dtype == at::kByte,
      "flashloss: a target of class indices must have dtype int64, int32 or uint8, but got ",
      dtype);
  // As in stock, a lone sample's target may be a batch of one.
  check_shape("target", target, samples.empty() && target.dim() == 1 ? Shape{1} : samples);
  check_device("target", target, input);
}

void check_class_weight(const at::Tensor& weight, const c10::SymInt& classes,
                        const at::Tensor& input) {
  check_shape("weight", weight, {classes});
  check_factor("weight", weight, {classes}, input);
}

core::Reduction check_options(const LossOptions& options, const Shape& samples,
                              const at::Tensor& input) {
  const core::Reduction reduction = parse_reduction(options.reduction);
  TORCH_CHECK_VALUE(options.label_smoothing >= 0 && options.label_smoothing <= 1,
                    "flashloss: label_smoothing must be between 0 and 1, but got ",
                    options.label_smoothing);
  TORCH_CHECK_VALUE(std::isfinite(options.logit_scale),
                    "flashloss: logit_scale must be finite, but got ", options.logit_scale);
  TORCH_CHECK_VALUE(options.z_loss >= 0 && std::isfinite(options.z_loss),
                    "flashloss: z_loss must be finite and not negative, but got ", options.z_loss);
  check_positive("softcap", options.softcap.value_or(1));
  check_positive("temperature", options.temperature);
  const double gain = options.softcap.value_or(options.logit_scale) / options.temperature;
  TORCH_CHECK_VALUE(options.logit_scale == 0 || std::isnormal(float(2 * gain)),
                    "flashloss: ", options.softcap ? "softcap" : "logit_scale",
                    " / temperature is ", gain, ", which is beyond the range of float32");
  check_factor("sample_weight", options.sample_weight, samples, input);
  TORCH_CHECK_VALUE(!options.normalizer.defined() || reduction == core::Reduction::kMean,
                    "flashloss: normalizer replaces the divisor of reduction='mean', but reduction "
                    "is '",
                    options.reduction, "'");
  check_shape("normalizer", options.normalizer, {});
  check_factor("normalizer", options.normalizer, {}, input);
  return reduction;
}

}  // namespace flashloss::ops
