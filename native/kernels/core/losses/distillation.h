// Distillation as a row operation. With q the student's softmax and each class's slope from
// divergence.h, the gradient for the student's z is
//   slope - q * sum(slope).
// An error that all the log-probabilities share, such as a normaliser's, cancels in it.
#pragma once

#include "core/losses/distillation_call.h"
#include "core/rows/scores.h"

namespace flashloss::core {

template <class Math, bool kBasic>
class Distillation : public RowOperation {
  using Real = typename Math::Real;

 public:
  static constexpr int kInputs = 2;
  static constexpr int kSoftmaxes = kBasic ? kHardLabel : kDistillationSoftmaxes;
  static constexpr int kSums = kBasic ? kTargetGap : kDistillationSums;
  static constexpr bool kHasOutputs = true, kMayLearn = !kBasic, kMayWriteEarly = kBasic;
  static constexpr bool kTakesFloat64 = true;
  using Call = DistillationCall;
  using Summary = DistillationSummary<Real>;

  static FLASHLOSS_INLINE Real rate(const Call& call, int softmax) {
    return call.scalings[kBasic ? kStudent : softmax].rate.as<Real>();
  }

  template <class M, class V, int N>
  static FLASHLOSS_INLINE void scores(const Call& call, const Classes<V, 2, N>& x,
                                      V (&score)[kSoftmaxes][N]) {
    const Transformed<M, kBasic, N> student(call.scalings[kStudent], x.input[kStudent]),
        teacher(call.scalings[kTeacher], x.input[kTeacher]);
    for (int k = 0; k < kSoftmaxes; ++k) {
      for (int i = 0; i < N; ++i) score[k][i] = k == kTeacher ? teacher.score[i] : student.score[i];
    }
  }

  FLASHLOSS_INLINE Distillation(const Call& call, int64_t row, const RowTarget& target,
                                const Summary& summary)
      : call_(call), row_(row), label_(target.label), summary_(summary) {
    const Normalizer<Real>&student = summary.softmax[kStudent],
          &teacher = summary.softmax[kTeacher];
    for (int k = 0; k < kSoftmaxes; ++k) top_probability_[k] = 1 / summary.softmax[k].total();
    // The logarithm of the totals' ratio, which a difference of logarithms would round.
    const Real apart = (student.maxima - teacher.maxima) + (student.below_max - teacher.below_max);
    const Real of_smaller = apart < 0 ? top_probability_[kStudent] : top_probability_[kTeacher];
    log_ratio_ = std::copysign(std::log1p(std::fabs(apart) * of_smaller), apart);
    rows_are_level_ = std::fabs(student.max - teacher.max) * gain(kStudent) < kLevelNats;
    confident_gap_ = top_probability_[kStudent] > Real(0.5) ? 0 : kNan;
  }

  template <class M, class V, int N>
  FLASHLOSS_INLINE void add_terms(const Classes<V, 2, N>& x, Sums<V, kSums>& sums) const {
    const Probabilities<M, N> of(*this, x);
    const V zero = M::of(0);
    for_each_term(of, [&](int i, const ClassTerm<V>& term, auto is_top) {
      sums[kDivergence] = sums[kDivergence] + term.loss;
      sums[kSlopes] = M::select(is_top, sums[kSlopes], sums[kSlopes] + term.slope);
      sums[kTopSlope] = M::select(is_top, term.slope, sums[kTopSlope]);
    });
    add_mean_gap(of, sums);
    if constexpr (!kBasic) {
      if (!call_.has_hard_label()) return;
      for (int i = 0; i < N; ++i)
        sums[kTargetGap] = M::select(x.is_target[i] == zero, sums[kTargetGap], of.gap[i]);
    }
  }

  FLASHLOSS_INLINE Totals store_outputs() const {
    call_.targets.assert_in_range(label_, row_);
    if (call_.summaries) static_cast<Summary*>(call_.summaries)[row_] = summary_;
    if (!call_.loss) return {};
    const Real divergence = label_.kept ? this->divergence() : 0;
    Real loss = divergence;
    if (!kBasic && label_.kept && call_.has_hard_label()) {
      loss += call_.target_weight.as<Real>() * surprise(kHardLabel, summary_.sums[kTargetGap]);
    }
    if (label_.kept) loss = weighted<ScalarMath<Real>>(sample_weight(), loss);
    if (call_.reduction == Reduction::kNone) call_.loss.store(row_, loss);
    if (call_.entropy) {
      call_.divergence.store(row_, divergence);
      call_.entropy.store(row_, label_.kept ? surprise(kStudent, summary_.sums[kMeanGap]) : 0);
    }
    return {loss, double(label_.kept)};
  }

  FLASHLOSS_INLINE void take_upstream(Real shared_upstream) {
    const Real of_loss = sample_weight() * call_.upstream_of(row_, shared_upstream);
    const Real of_divergence =
        call_.grad_divergence ? of_loss + call_.grad_divergence.load<Real>(row_) : of_loss;
    per_slope_ = of_divergence * chain(kStudent);
    const bool drops_sum = can_write_early(call_) && early_write_stands(summary_.sums);
    const Real others = drops_sum ? 0 : summary_.sums[kSlopes], top = summary_.sums[kTopSlope];
    per_probability_ = -per_slope_ * (others + top);
    // There, slope - q * sum(slope) would cancel.
    const Real top_probability = top_probability_[kStudent];
    at_top_ = per_slope_ * top_probability * (top * summary_.softmax[kStudent].excess() - others);
    if constexpr (!kBasic) {
      per_hard_ = of_loss * call_.target_weight.as<Real>() * chain(kHardLabel);
      if (call_.grad_entropy) {
        per_gap_ = -call_.grad_entropy.load<Real>(row_) * gain(kStudent) * chain(kStudent);
      }
    }
  }

  template <class M, class V, int N>
  FLASHLOSS_INLINE void write(const Classes<V, 2, N>& x, V (&gradient)[N]) const {
    const Probabilities<M, N> of(*this, x);
    const V zero = M::of(0);
    for (int i = 0; i < N; ++i) gradient[i] = zero;
    // A weight of 0 cancels reverse KL's infinite slopes.
    if (per_slope_ != 0 || call_.kind != DivergenceKind::kReverse) {
      for_each_term(of, [&](int i, const ClassTerm<V>& term, auto is_top) {
        const V usual = M::fma(term.slope, V(per_slope_), of.q[i] * V(per_probability_));
        gradient[i] = M::select(is_top, V(at_top_), usual);
      });
    }
    if constexpr (!kBasic) {
      if (call_.has_hard_label()) add_hard_label_gradient(x, of, gradient);
      if (call_.grad_entropy) {
        for (int i = 0; i < N; ++i) {
          const V term = of.q[i] * (of.gap[i] - V(summary_.sums[kMeanGap])) * V(per_gap_);
          gradient[i] = M::select(of.q[i] == zero, gradient[i], gradient[i] + term);
        }
      }
      if (call_.scalings[kStudent].transform == Transform::kTanh) {
        for (int i = 0; i < N; ++i) gradient[i] = gradient[i] * of.student.tanh_slope[i];
      }
    }
  }

  // Forward KL's slopes, q - p, add up to nothing but rounding errors. A 16-bit gradient shows
  // those only when the student is very near the teacher.
  static FLASHLOSS_INLINE bool can_write_early(const Call& call) {
    return kMayWriteEarly && call.kind == DivergenceKind::kForward &&
           size_of(call.written.dtype) == 2;
  }

  template <class M, class V, int N>
  FLASHLOSS_INLINE void add_terms_and_write(const Classes<V, 2, N>& x, Sums<V, kSums>& sums,
                                            V (&gradient)[N]) const {
    const Probabilities<M, N> of(*this, x);
    for (int i = 0; i < N; ++i) {
      const ClassTerm<V> term =
          Divergence<M, Series<Math>>::forward(of.p[i], of.q[i], of.log_ratio[i]);
      sums[kDivergence] = sums[kDivergence] + term.loss;
      sums[kSlopes] = sums[kSlopes] + term.slope;
      // The last is a zero, of the sign that write() would add.
      gradient[i] = M::fma(term.slope, V(per_slope_), V(per_probability_));
    }
    add_mean_gap(of, sums);
  }

  static FLASHLOSS_INLINE bool early_write_stands(const Sums<Real, kDistillationSums>& sums) {
    return std::fabs(sums[kSlopes]) <= Real(0x1p-12) * sums[kDivergence];
  }

 private:
  static constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();
  static constexpr Real kLevelNats = 4;  // about the gap of the classes that hold the mass

  template <class M, int N, class V = typename M::Value>
  struct Probabilities {
    Transformed<M, kBasic, N> student;
    V gap[N];  // the student's
    V p[N], q[N], log_ratio[N];

    FLASHLOSS_INLINE Probabilities(const Distillation& row, const Classes<V, 2, N>& x)
        : student(row.call_.scalings[kStudent], x.input[kStudent]) {
      const Transformed<M, kBasic, N> teacher(row.call_.scalings[kTeacher], x.input[kTeacher]);
      const Real max = row.summary_.softmax[kStudent].max;
      const Real teacher_max = row.summary_.softmax[kTeacher].max;
      const V gain = V(row.gain(kStudent)), shift = V(-row.log_ratio_);
      for (int i = 0; i < N; ++i) {
        gap[i] = student.score[i] - V(max);
        const V teacher_gap = teacher.score[i] - V(teacher_max);
        q[i] = row.template probability<M>(kStudent, gap[i]);
        p[i] = row.template probability<M>(kTeacher, teacher_gap);
        if (kBasic || row.call_.has_one_gain()) {
          // The difference of two close scores is exact, where their gaps are rounded. Between rows
          // that lie far apart, it would be rounded more than the gaps.
          const V apart = row.rows_are_level_
                              ? (student.score[i] - teacher.score[i]) - V(max - teacher_max)
                              : gap[i] - teacher_gap;
          log_ratio[i] = M::fma(apart, gain, shift);
        } else {
          log_ratio[i] = M::fma(gap[i], gain, teacher_gap * V(-row.gain(kTeacher))) + shift;
        }
      }
    }
  };

  // Calls visit(i, its term, whether it is kept apart as a confident student's greatest class).
  template <class M, int N, class V, class Visit>
  FLASHLOSS_INLINE void for_each_term(const Probabilities<M, N, V>& of, Visit visit) const {
    using Terms = Divergence<M, Series<Math>>;
    const auto is_top = [&](int i) { return of.gap[i] == V(confident_gap_); };
    if (call_.kind == DivergenceKind::kForward) {
      const auto never = M::of(0) != M::of(0);  // its slope there is small already
      for (int i = 0; i < N; ++i)
        visit(i, Terms::forward(of.p[i], of.q[i], of.log_ratio[i]), never);
    } else if (call_.kind == DivergenceKind::kReverse) {
      for (int i = 0; i < N; ++i)
        visit(i, Terms::reverse(of.p[i], of.q[i], of.log_ratio[i]), is_top(i));
    } else if constexpr (kBasic) {
      for (int i = 0; i < N; ++i)
        visit(i, Terms::balanced(of.p[i], of.q[i], of.log_ratio[i], call_.mixture), is_top(i));
    } else {
      for (int i = 0; i < N; ++i)
        visit(i, Terms::mixed(of.p[i], of.q[i], of.log_ratio[i], call_.mixture), is_top(i));
    }
  }

  template <class M, int N, class V>
  FLASHLOSS_INLINE void add_mean_gap(const Probabilities<M, N, V>& of, Sums<V, kSums>& sums) const {
    if (!call_.tracks_entropy) return;
    V& sum = sums[kMeanGap];
    for (int i = 0; i < N; ++i)
      sum = M::select(of.q[i] == M::of(0), sum, M::fma(of.q[i], of.gap[i], sum));
  }

  template <class M, int N, class V>
  FLASHLOSS_INLINE void add_hard_label_gradient(const Classes<V, 2, N>& x,
                                                const Probabilities<M, N, V>& of,
                                                V (&gradient)[N]) const {
    // 1 - p at the maximum, without the subtraction that would lose a confident row's value.
    const Real top_complement =
        summary_.softmax[kHardLabel].excess() * top_probability_[kHardLabel];
    for (int i = 0; i < N; ++i) {
      const V p = probability<M>(kHardLabel, of.gap[i]);
      const V at_target = M::select(of.gap[i] == M::of(0), V(-top_complement), p - M::of(1));
      gradient[i] =
          M::fma(M::select(x.is_target[i] == M::of(0), p, at_target), V(per_hard_), gradient[i]);
    }
  }

  template <class M, class V>
  FLASHLOSS_INLINE V probability(int softmax, V gap) const {
    return M::exp2(gap * V(rate(call_, softmax))) * V(top_probability_[softmax]);
  }

  FLASHLOSS_INLINE Real divergence() const {
    const Real sum = summary_.sums[kDivergence];
    const Mixture& mixture = call_.mixture;
    const Real curvature = call_.kind == DivergenceKind::kMixed
                               ? mixture.beta.as<Real>() * mixture.rest.as<Real>()
                               : 1;
    if (!(sum < std::numeric_limits<Real>::epsilon() * curvature)) return sum;
    // Down here the normalisers' rounding shows. It shifts every log ratio alike, which adds
    // curvature * shift to the slopes' sum, and curvature * shift^2 / 2 to the divergence.
    const Real slopes = summary_.sums[kSlopes] + summary_.sums[kTopSlope];
    return std::fmax(sum - slopes / curvature * slopes / 2, Real(0));
  }

  // Minus the log-probability of a class with that gap.
  FLASHLOSS_INLINE Real surprise(int softmax, Real gap) const {
    return summary_.softmax[softmax].log_total() - gain(softmax) * gap;
  }

  FLASHLOSS_INLINE Real gain(int softmax) const { return call_.scalings[softmax].gain.as<Real>(); }

  // dz/dx, but for the factor that a tanh adds.
  FLASHLOSS_INLINE Real chain(int softmax) const {
    return gain(softmax) * call_.scalings[softmax].slope.as<Real>();
  }

  FLASHLOSS_INLINE Real sample_weight() const {
    return call_.sample_weight ? static_cast<const Real*>(call_.sample_weight)[row_] : 1;
  }

  const Call& call_;
  int64_t row_;
  Label label_;
  Summary summary_;
  Real top_probability_[kSoftmaxes];
  Real log_ratio_;       // of the student's total to the teacher's
  bool rows_are_level_;  // whether their maxima are close
  Real confident_gap_;   // 0 if one class has most of q; else NaN, which no gap equals

  // The gradient's coefficients.
  Real per_slope_ = 0, per_probability_ = 0, at_top_ = 0, per_hard_ = 0, per_gap_ = 0;
};

}  // namespace flashloss::core
