#include "ops/checks.h"

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/OpMathType.h>

namespace flashloss::ops {
namespace {

// A size that is known only at run time is asserted there.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

void check_positive(double value, auto... name) {
  TORCH_CHECK_VALUE(value > 0 && std::isfinite(value), "flashloss: ", name...,
                    " must be positive and finite, but got ", value);
}

// With room for the small constants that the kernels multiply it by.
void check_fits_float32(double value, auto... name) {
  TORCH_CHECK_VALUE(std::isfinite(float(4 * value)), "flashloss: ", name..., " is ", value,
                    ", which is beyond the range of float32");
}

// One on the CPU is checked as the number would be. On a GPU, that would cost a sync.
void check_learned(const char* name, const at::Tensor& tensor, bool is_positive,
                   const at::Tensor& input) {
  if (!tensor.defined()) return;
  check_shape(name, tensor, {});
  check_factor(name, tensor, {}, input);
  if (!tensor.is_cpu() || tensor.key_set().has(c10::DispatchKey::Python) || !tensor.has_storage() ||
      !c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_)) {
    return;
  }
  const double value = tensor.item<double>();
  TORCH_CHECK_VALUE(std::isfinite(value), "flashloss: ", name, " must be finite, but got ", value);
  if (is_positive) check_positive(value, name);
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

core::Reduction parse_reduction(std::string_view reduction, const char* other_choices) {
  if (reduction == "mean") return core::Reduction::kMean;
  if (reduction == "sum") return core::Reduction::kSum;
  TORCH_CHECK_VALUE(reduction == "none", "flashloss: reduction must be ", other_choices,
                    "'none', 'mean' or 'sum', but got '", reduction, "'");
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

void check_storage(const char* name, const at::Tensor& tensor) {
  // A small step makes a dozen of these checks, so the usual case is spared the general formula.
  const size_t needed =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  TORCH_CHECK(tensor.numel() == 0 || needed <= tensor.storage().nbytes(),
              "flashloss: the storage of ", name, " has been freed or shrunk, from ", needed,
              " bytes to ", tensor.storage().nbytes(),
              ". Keep it until the backward has run, or give the loss a clone");
}

void check_no_internal_overlap(const char* name, const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  at::assert_no_internal_overlap(tensor);  // which finds only strides of 0
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> steps;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1) steps.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::ranges::sort(steps);
  int64_t span = 1;
  bool nested = true;
  for (const auto& [stride, size] : steps) {
    nested &= stride >= span;
    span += stride * (size - 1);
  }
  if (nested) return;
  // Dimensions that interleave may still miss one another, so count the places that they reach.
  const at::Tensor reached = at::zeros({span}, at::kBool);
  reached.as_strided(tensor.sizes(), tensor.strides()).fill_(true);
  TORCH_CHECK(reached.count_nonzero().item<int64_t>() == tensor.numel(),
              "flashloss: some elements of ", name,
              " overlap in memory, so its gradient cannot be written there. Clone it first");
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

void check_scaling(const char* prefix, double scale, std::optional<double> softcap,
                   double temperature, at::ScalarType real) {
  TORCH_CHECK_VALUE(std::isfinite(scale), "flashloss: ", prefix,
                    "logit_scale must be finite, but got ", scale);
  check_positive(softcap.value_or(1), prefix, "softcap");
  check_positive(temperature, "temperature");
  const double gain = softcap.value_or(scale) / temperature;
  TORCH_CHECK_VALUE(scale == 0 || std::isnormal(float(2 * gain)), "flashloss: ", prefix,
                    softcap ? "softcap" : "logit_scale", " / temperature is ", gain,
                    ", which is beyond the range of float32");
  if (real != at::kFloat) return;
  if (softcap) {
    check_fits_float32(scale, prefix, "logit_scale");
    check_fits_float32(scale / *softcap, prefix, "logit_scale / softcap");
  }
  check_fits_float32(scale / temperature, prefix, "logit_scale / temperature");
  check_fits_float32(softcap.value_or(scale == 0) / temperature, prefix, "softcap / temperature");
}

core::Reduction check_options(const LossOptions& options, const Shape& samples,
                              const at::Tensor& input) {
  const core::Reduction reduction = parse_reduction(options.reduction);
  TORCH_CHECK_VALUE(options.label_smoothing >= 0 && options.label_smoothing <= 1,
                    "flashloss: label_smoothing must be between 0 and 1, but got ",
                    options.label_smoothing);
  TORCH_CHECK_VALUE(options.z_loss >= 0 && std::isfinite(options.z_loss),
                    "flashloss: z_loss must be finite and not negative, but got ", options.z_loss);
  check_scaling("", options.logit_scale, options.softcap, options.temperature, real_type(input));
  if (real_type(input) == at::kFloat) check_fits_float32(options.z_loss, "z_loss");
  check_learned("logit_scale", options.learned_scale, false, input);
  check_learned("temperature", options.learned_temperature, true, input);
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
