// Element types, and arrays whose type is known only at run time.
#pragma once

#include <type_traits>

#include "core/base/portability.h"

namespace flashloss::core {

enum class Dtype : int8_t {
  kHalf,
  kBFloat16,
  kFloat,
  kDouble,
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kUInt8,  // bool too
};

// The type in which values stored as T are computed.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
struct Type {
  using type = T;
};

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
FLASHLOSS_INLINE auto visit_floating(Dtype dtype, Visit&& visit) {
  if (dtype == Dtype::kFloat) return visit(Type<float>{});
  if (dtype == Dtype::kBFloat16) return visit(Type<BFloat16>{});
  if (dtype == Dtype::kHalf) return visit(Type<Half>{});
  return visit(Type<double>{});
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
FLASHLOSS_INLINE auto visit_any(Dtype dtype, Visit&& visit) {
  if (dtype <= Dtype::kDouble) return visit_floating(dtype, visit);
  if (dtype == Dtype::kUInt8) return visit(Type<uint8_t>{});
  if (dtype == Dtype::kInt64) return visit(Type<int64_t>{});
  if (dtype == Dtype::kInt32) return visit(Type<int32_t>{});
  if (dtype == Dtype::kInt16) return visit(Type<int16_t>{});
  return visit(Type<int8_t>{});
}

FLASHLOSS_INLINE int size_of(Dtype dtype) {
  return visit_any(dtype, [](auto type) { return int(sizeof(typename decltype(type)::type)); });
}

// A few floating-point values beside the large tensors: a loss, an upstream gradient, a divisor.
struct Values {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat;
  int8_t stride = 1;  // 0 gives every index the same value

  FLASHLOSS_INLINE explicit operator bool() const { return data != nullptr; }

  template <class Real>
  FLASHLOSS_INLINE Real load(int64_t index) const {
    return visit_floating(dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      return Real(RealOf<T>(static_cast<const T*>(data)[index * stride]));
    });
  }

  template <class Real>
  FLASHLOSS_INLINE void store(int64_t index, Real value) const {
    visit_floating(dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      static_cast<T*>(data)[index] = T(RealOf<T>(value));
    });
  }
};

// A number in both precisions, so that a float kernel spends nothing on converting it.
struct Constant {
  double wide = 0;
  float narrow = 0;

  Constant() = default;
  FLASHLOSS_INLINE Constant(double value) : wide(value), narrow(float(value)) {}

  template <class Real>
  FLASHLOSS_INLINE Real as() const {
    return std::is_same_v<Real, float> ? Real(narrow) : Real(wide);
  }
};

}  // namespace flashloss::core
