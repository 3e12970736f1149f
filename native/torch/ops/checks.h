// Argument checks that the families share. They hold for symbolic shapes too.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/base/reduction.h"
#include "generated/Operators.h"

namespace flashloss::ops {

using Shape = c10::SymDimVector;

bool is_float(at::ScalarType dtype);
bool is_real(at::ScalarType dtype);  // those, integers and bool
bool is_cpu_scalar(const at::Tensor& tensor);
bool broadcasts_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef to);

// The type in which a loss of this input is computed and returned.
at::ScalarType real_type(const at::Tensor& input);

core::Reduction parse_reduction(std::string_view reduction, const char* other_choices = "");

// The shape of a tensor's samples: its own without the class dimension.
Shape sample_shape(const at::Tensor& input, int64_t class_dim);

// In these, `name` is the argument's, and an undefined tensor passes.
void check_float(const char* name, const at::Tensor& tensor);
void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& input);
void check_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape);
// Real values that broadcast to `shape`, on the input's device or as a CPU scalar.
void check_factor(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                  const at::Tensor& input);

// These two take a tensor with memory of its own. A storage can be shrunk under its tensor.
void check_storage(const char* name, const at::Tensor& tensor);
void check_no_internal_overlap(const char* name, const at::Tensor& tensor);

void check_index_target(const at::Tensor& target, const Shape& samples, const at::Tensor& input);
void check_class_weight(const at::Tensor& weight, const c10::SymInt& classes,
                        const at::Tensor& input);
// `prefix` goes before the names logit_scale and softcap.
void check_scaling(const char* prefix, double scale, std::optional<double> softcap,
                   double temperature, at::ScalarType real);
core::Reduction check_options(const LossOptions& options, const Shape& samples,
                              const at::Tensor& input);

}  // namespace flashloss::ops
