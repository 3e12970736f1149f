// What the guards share. A guard returns its reason for leaving a call to stock, or null. It
// refuses whatever stock would reject, so that the error is stock's own.
#pragma once

#include <ATen/core/Reduction.h>

#include "ops/checks.h"

namespace flashloss::override {

inline constexpr const char* kDtype = "dtype";
inline constexpr const char* kShape = "shape";
inline constexpr const char* kMixedDevices = "mixed devices";
inline constexpr const char* kInvalidOption = "invalid option";
inline constexpr const char* kWeightRequiresGrad = "weight requires grad";

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline Tensor or_undefined(const OptionalTensor& tensor) { return tensor.value_or(Tensor()); }

inline const char* reduction_name(int64_t reduction) {
  return reduction == at::Reduction::None   ? "none"
         : reduction == at::Reduction::Mean ? "mean"
                                            : "sum";
}

inline const char* refuse_input(const Tensor& self, int64_t reduction) {
  if (!ops::is_float(self.scalar_type())) return kDtype;
  return reduction < 0 || reduction >= at::Reduction::END ? kInvalidOption : nullptr;
}

// For a tensor that must have the input's dtype and device.
inline const char* refuse_unlike(const Tensor& tensor, const Tensor& self) {
  if (tensor.dtype() != self.dtype()) return kDtype;
  return tensor.device() != self.device() ? kMixedDevices : nullptr;
}

inline const char* first_of(std::initializer_list<const char*> reasons) {
  const auto found = std::ranges::find_if(reasons, std::identity());
  return found == reasons.end() ? nullptr : *found;
}

}  // namespace flashloss::override
