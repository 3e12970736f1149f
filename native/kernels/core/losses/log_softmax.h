// log_softmax and its backward, as row operations.
#pragma once

#include "core/rows/row_operation.h"

namespace flashloss::core {

struct LogSoftmaxCall : RowCall {
  Rows inputs[1];

  bool is_basic() const { return true; }
};

template <class Math, bool kBasic>
class LogSoftmax : public RowOperation {
  using Real = typename Math::Real;

 public:
  static constexpr int kSoftmaxes = 1;
  using Call = LogSoftmaxCall;
  using Summary = OperationSummary<Real, kSoftmaxes, kSums>;

  static FLASHLOSS_INLINE Real rate(const Call&, int) { return Real(kLog2E); }

  template <class M, class V, int N>
  static FLASHLOSS_INLINE void scores(const Call&, const Classes<V, 1, N>& x, V (&score)[1][N]) {
    for (int i = 0; i < N; ++i) score[0][i] = x.input[0][i];
  }

  FLASHLOSS_INLINE LogSoftmax(const Call&, int64_t, const RowTarget&, const Summary& summary)
      : max_(summary.softmax[0].max), log_total_(summary.softmax[0].log_total()) {}

  // Two subtractions, since a large maximum would round the logarithm away.
  template <class M, class V, int N>
  FLASHLOSS_INLINE void write(const Classes<V, 1, N>& x, V (&result)[N]) const {
    for (int i = 0; i < N; ++i) result[i] = (x.input[0][i] - V(max_)) - V(log_total_);
  }

 private:
  Real max_, log_total_;
};

struct LogSoftmaxBackwardCall : RowCall {
  enum Input { kUpstream, kLogProbabilities };
  Rows inputs[2];

  bool is_basic() const { return true; }
};

// The gradient is upstream - softmax * sum(upstream).
template <class Math, bool kBasic>
class LogSoftmaxBackward : public RowOperation {
  using Real = typename Math::Real;

 public:
  static constexpr int kInputs = 2, kSums = 1;
  using Call = LogSoftmaxBackwardCall;
  using Summary = OperationSummary<Real, kSoftmaxes, kSums>;

  FLASHLOSS_INLINE LogSoftmaxBackward(const Call&, int64_t, const RowTarget&,
                                      const Summary& summary)
      : upstream_sum_(summary.sums[0]) {}

  template <class M, class V, int N>
  FLASHLOSS_INLINE void add_terms(const Classes<V, 2, N>& x, Sums<V, kSums>& sums) const {
    for (int i = 0; i < N; ++i) sums[0] = sums[0] + x.input[Call::kUpstream][i];
  }

  template <class M, class V, int N>
  FLASHLOSS_INLINE void write(const Classes<V, 2, N>& x, V (&result)[N]) const {
    for (int i = 0; i < N; ++i) {
      const V probability = M::exp(x.input[Call::kLogProbabilities][i]);
      result[i] = M::fma(probability, V(-upstream_sum_), x.input[Call::kUpstream][i]);
    }
  }

 private:
  Real upstream_sum_;
};

}  // namespace flashloss::core
