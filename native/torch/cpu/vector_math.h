// The core formulas' Math on at::vec, and blocks of elements converted for it.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include "core/base/math.h"

namespace flashloss::cpu::CPU_CAPABILITY {

template <class T>
struct VectorMath {
  using Real = T;
  using Value = at::vec::Vectorized<T>;
  static constexpr int kLanes = Value::size();

  static FLASHLOSS_INLINE Value of(double x) { return Value(Real(x)); }
  static FLASHLOSS_INLINE Value select(Value mask, Value a, Value b) {
    return Value::blendv(b, a, mask);
  }
  static FLASHLOSS_INLINE bool any(bool condition) { return condition; }
  static FLASHLOSS_INLINE bool any(Value mask) { return mask.zero_mask() != (1 << kLanes) - 1; }
  static FLASHLOSS_INLINE Value abs(Value x) { return x.abs(); }
  static FLASHLOSS_INLINE Value fma(Value a, Value b, Value c) { return at::vec::fmadd(a, b, c); }
  static FLASHLOSS_INLINE Value divide(Value a, Value b) { return a / b; }
  static FLASHLOSS_INLINE Value exp(Value x) { return x.exp(); }
  static FLASHLOSS_INLINE Value exp2(Value x) { return x.exp2(); }
  static FLASHLOSS_INLINE Value log(Value x) { return x.log(); }
  static FLASHLOSS_INLINE Value log2(Value x) { return x.log2(); }
  static FLASHLOSS_INLINE Value reciprocal(Value x) { return of(1) / x; }
  static FLASHLOSS_INLINE Value log1p(Value x) { return x.log1p(); }
  static FLASHLOSS_INLINE Value tanh(Value x) { return x.tanh(); }

  static FLASHLOSS_INLINE Real sum(Value x) {
    return at::vec::vec_reduce_all<Real>(std::plus(), x);
  }
  static FLASHLOSS_INLINE Real max(Value x) {
    return at::vec::vec_reduce_all<Real>([](Value a, Value b) { return at::vec::maximum(a, b); },
                                         x);
  }
};

// Scalars whose tanh has the vectors' bits, so that a target is known for its row's maximum.
template <class Real>
struct LaneMath : core::ScalarMath<Real> {
  static Real tanh(Real x) {
    at::vec::Vectorized<Real>(x).tanh().store(&x, 1);
    return x;
  }
};

// A run of elements of any type and stride, as whole vectors of Real.
template <class Real>
struct Block {
  using Vector = at::vec::Vectorized<Real>;
  static constexpr int kSize = 1024;

  alignas(64) Real values[kSize + Vector::size()];

  FLASHLOSS_INLINE Vector at(int index) const { return Vector::loadu(values + index); }
  FLASHLOSS_INLINE void set(int index, Vector vector) { vector.store(values + index); }
  FLASHLOSS_INLINE void pad(int count, Real value) { set(count, Vector(value)); }

  // Element i goes to values[place + i * spacing].
  void load(const void* data, core::Dtype dtype, int64_t offset, int64_t stride, int count,
            int place = 0, int spacing = 1) {
    core::visit_any(dtype, [&]<class T>(core::Type<T>) {
      copy(static_cast<const T*>(data) + offset, stride, values + place, spacing, count);
    });
  }

  void store(void* data, core::Dtype dtype, int64_t offset, int64_t stride, int count,
             int place = 0, int spacing = 1) const {
    core::visit_floating(dtype, [&]<class T>(core::Type<T>) {
      copy(values + place, spacing, static_cast<T*>(data) + offset, stride, count);
    });
  }

 private:
  template <class From, class To>
  static void copy(const From* from, int64_t from_stride, To* to, int64_t to_stride, int count) {
    int i = 0;
    if (from_stride == 1 && to_stride == 1) {
      for (; i + Vector::size() <= count && copy_vector(from + i, to + i); i += Vector::size()) {
      }
    }
    for (; i < count; ++i) to[i * to_stride] = To(Real(from[i * from_stride]));
  }

  // Returns false for a pair of types that has no vector conversion.
  template <class From, class To>
  static FLASHLOSS_INLINE bool copy_vector(const From* from, To* to) {
    if constexpr (std::is_same_v<From, To>) {
      Vector::loadu(from).store(to);
    } else if constexpr (c10::is_reduced_floating_point_v<From> && std::is_same_v<To, float>) {
      Vector vector;
      at::vec::load_to_float(from, vector);
      vector.store(to);
    } else if constexpr (std::is_same_v<From, float> && c10::is_reduced_floating_point_v<To>) {
      const Vector vector = Vector::loadu(from);
      at::vec::convert_from_float<To>(vector, vector).store(to, Vector::size());
    } else {
      return false;
    }
    return true;
  }
};

}  // namespace flashloss::cpu::CPU_CAPABILITY
