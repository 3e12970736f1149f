// How scale, softcap and temperature act on a logit x. The softmax is taken of z = gain * score,
// where score = f(slope * x) and the gain is positive, so the greatest score has the greatest z.
#pragma once

#include "core/base/math.h"

namespace flashloss::core {

// f, for a positive scale, for any other scale, and for a softcap.
enum class Transform : int8_t { kIdentity, kLinear, kTanh };

// The quick tanh's error, 1e-7 in absolute terms, reaches z multiplied by the gain.
inline constexpr float kQuickTanhMaxGain = 64;

struct Scaling {
  Transform transform = Transform::kIdentity;
  bool needs_quick_tanh = false;
  Constant slope = 1;
  Constant gain = 1;
  Constant rate = kLog2E;  // gain * log2(e), for the hardware's base-2 exponential
};

// The options as the user gave them. A learned value lies in the device's memory, and multiplies
// the number beside it.
struct ScalingOptions {
  double logit_scale = 1;
  double softcap = 0;  // 0 for none
  double temperature = 1;
  Values learned_scale, learned_temperature;
  // Even for float32 logits, since their summaries were made with it. By another tanh, a row's
  // greatest score would miss its summary's maximum, and a confident row would lose its gradient.
  bool needs_quick_tanh = false;

  FLASHLOSS_INLINE bool is_learned() const { return learned_scale || learned_temperature; }

  // With learned values, only the device can call these three.
  FLASHLOSS_INLINE double whole_scale() const {
    return learned_scale ? logit_scale * learned_scale.load<double>(0) : logit_scale;
  }

  // A learned one that has left the positive numbers makes the loss NaN.
  FLASHLOSS_INLINE double whole_temperature() const {
    const double learned = learned_temperature ? learned_temperature.load<double>(0) : 1;
    return learned > 0 ? temperature * learned : std::numeric_limits<double>::quiet_NaN();
  }

  FLASHLOSS_INLINE Scaling scaling() const {
    const double scale = whole_scale();
    Transform transform = scale > 0 ? Transform::kIdentity : Transform::kLinear;
    double slope = scale == scale ? (scale > 0) - (scale < 0) : scale,
           gain = 1 / whole_temperature();
    if (softcap != 0) {
      transform = Transform::kTanh;
      slope = scale / softcap;
      gain *= softcap;
    } else if (scale != 0) {
      gain *= std::fabs(scale);
    }
    return {transform, needs_quick_tanh, slope, gain, gain * kLog2E};
  }
};

// The two sums over all classes and samples from which the learned values' gradients follow.
// With d the gradient for z:
struct ScalingSums {
  double for_scale = 0;        // of d * x * f'(slope * x)
  double for_temperature = 0;  // of d * score

  FLASHLOSS_INLINE ScalingSums operator+(const ScalingSums& other) const {
    return {for_scale + other.for_scale, for_temperature + other.for_temperature};
  }

  // Writes the gradients of learned_scale and learned_temperature.
  FLASHLOSS_INLINE void store_gradients(const ScalingOptions& options, double* gradients) const {
    const double temperature = options.whole_temperature();
    gradients[0] = for_scale * options.logit_scale / temperature;
    gradients[1] =
        -for_temperature * options.scaling().gain.wide * options.temperature / temperature;
  }
};

}  // namespace flashloss::core
