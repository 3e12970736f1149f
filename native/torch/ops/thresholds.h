// The sizes from which work is saved, done early or served, as measured on an H100 and its host.
#pragma once

#include <cstdint>

namespace flashloss {

// From here up, a row's saved summary is about 1% of it. Shorter rows are summarised again.
inline constexpr int kSummarizedRowBytes = 4096;

// Smaller inputs are still in cache at the backward, so a guess would only add a launch.
inline constexpr int64_t kOnePassMinBytes = 8 << 20;

// With fewer classes, a narrow head has few logits, and its kernels gain little.
inline constexpr int64_t kNarrowMinClasses = 8192;

// A second derivative is taken in parts, since its formula holds many float32 temporaries.
inline constexpr int64_t kFormulaPartElements = 1 << 16;
inline constexpr int64_t kMaxFormulaParts = 16;

// Where our log_softmax beats stock's: in a large tensor, once stock's kernel no longer holds a
// row in registers (forward) or shared memory (backward); and in any tensor of very long rows.
inline constexpr int64_t kLogSoftmaxMinBytes = 32 << 20;
inline constexpr int kLogSoftmaxMinRowBytes = 8 << 10, kLogSoftmaxBackwardMinRowBytes = 48 << 10;
inline constexpr int kLogSoftmaxLongRowClasses = 100'000;
// Along another dimension than the last, from this many classes and this many rows side by side.
inline constexpr int kLogSoftmaxStridedClasses = 512, kLogSoftmaxAdjacentRows = 32;

}  // namespace flashloss
