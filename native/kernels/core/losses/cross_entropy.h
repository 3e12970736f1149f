// The arithmetic of cross entropy for one row: from its summary to its loss, its statistics and
// its gradient. kBasic promises call.is_basic(), and compiles every option out.
#pragma once

#include "core/losses/class_terms.h"

namespace flashloss::core {

// M is the scalar Math with which the row was summarised.
template <class M, bool kBasic>
class CrossEntropyRow {
  using Real = typename M::Value;
  using Exact = ScalarMath<Real>;

 public:
  FLASHLOSS_INLINE CrossEntropyRow(const CrossEntropyCall& call, int64_t row,
                                   const RowTarget& target, const RowSummary<Real>& summary)
      : call_(call), row_(row), label_(target.label), summary_(summary), max_(summary.max) {
    if (!label_.kept) return;
    const ClassSums<Real>& sums = summary.sums;
    const Transformed<M, kBasic, 1> at_target(call, {summary.target_logit});
    const Real target_score = at_target.score[0];
    if (!kBasic && call.transform == Transform::kTanh) target_slope_ = at_target.tanh_slope[0];
    if (call.known_lse) {
      take_lse(call.known_lse[row], target_score);
    } else {
      excess_ = (sums.maxima - 1) + sums.below_max;
      top_probability_ = 1 / (sums.maxima + sums.below_max);
    }
    target_gap_ = call.targets ? target_score - max_ : 0;
    if (call.targets) {
      class_weight_ =
          call.class_weight ? static_cast<const Real*>(call.class_weight)[label_.value] : Real(1);
    }
    if (call.sample_weight) sample_weight_ = static_cast<const Real*>(call.sample_weight)[row];
  }

  // Writes every per-sample output, and returns the row's share of a reduced loss.
  FLASHLOSS_INLINE Totals store_outputs() const {
    call_.targets.assert_in_range(label_, row_);
    if (call_.summaries) static_cast<RowSummary<Real>*>(call_.summaries)[row_] = summary_;
    const Real log_sum = this->log_sum();
    const Real loss = label_.kept ? this->loss(log_sum) : 0;
    if (call_.loss && call_.reduction == Reduction::kNone) call_.loss.store(row_, loss);
    if (call_.lse) call_.lse.store(row_, label_.kept ? double(gain()) * max_ + log_sum : 0);
    if (!kBasic && call_.argmax) {
      call_.logprob.store(row_, label_.kept ? gain() * target_gap_ - log_sum : 0);
      call_.entropy.store(row_, label_.kept ? log_sum - gain() * mean_gap() : 0);
      call_.argmax[row_] = label_.kept ? summary_.leader.index : -1;
    }
    return {loss, class_weight_};
  }

  // The gradient for a kept row's logits.
  FLASHLOSS_INLINE RowGradient<Real> gradient(Real shared_upstream) const {
    return gradient_times(shared_upstream, kBasic ? gain() : gain() * call_.slope.as<Real>(),
                          target_slope_);
  }

  FLASHLOSS_INLINE RowGradient<Real> gradient_for_z(Real shared_upstream) const {
    return gradient_times(shared_upstream, 1, 1);
  }

  // The gradient of a probability target, from its class's logit and weight.
  FLASHLOSS_INLINE Real target_gradient(Real shared_upstream, Real x, Real weight) const {
    const Real score = Transformed<M, kBasic, 1>(call_, {x}).score[0];
    const Real surprise = log_sum() - gain() * (score - max_);
    return weighted<Exact>(upstream(shared_upstream) * weight * (1 - call_.smoothing.as<Real>()),
                           surprise);
  }

 private:
  // With p the softmax, the gradient for z is
  //   of_hard * (p - onehot) + upstream * (soft_mass * p - soft) + of_p * p + of_p_gap * p * gap.
  // `chain` multiplies all of it, and `target_slope` the target's entry.
  FLASHLOSS_INLINE RowGradient<Real> gradient_times(Real shared_upstream, Real chain,
                                                    Real target_slope) const {
    const Real upstream = this->upstream(shared_upstream), rate = call_.rate.as<Real>();
    Real of_hard = upstream * hard_weight(), of_p = 0, of_p_gap = 0;
    if (call_.z_loss.wide != 0) of_p = upstream * 2 * call_.z_loss.as<Real>() * lse(log_sum());
    if (!kBasic && call_.tracks_stats) {
      if (call_.grad_logprob) of_hard -= call_.grad_logprob.load<Real>(row_);
      if (call_.grad_lse) of_p += call_.grad_lse.load<Real>(row_);
      if (call_.grad_entropy) of_p_gap = -gain() * call_.grad_entropy.load<Real>(row_);
      of_p -= of_p_gap * mean_gap();
    }
    const Real of_soft = kBasic ? 0 : upstream * soft_mass();
    // 1 - p at the maximum, without the subtraction that would lose a confident row's value.
    const Real top_complement = excess_ * top_probability_;

    RowGradient<Real> result;
    result.max = max_;
    result.rate = rate;
    result.per_exp = chain * (of_hard + of_p + of_soft) * top_probability_;
    result.per_exp_gap = chain * of_p_gap * top_probability_;
    result.per_soft_target = chain * upstream;
    result.soft_mass = soft_mass();
    result.confident_gap =
        top_probability_ > Real(0.5) ? 0 : std::numeric_limits<Real>::quiet_NaN();
    result.at_maximum = chain * (of_p * top_probability_ - of_soft * top_complement);

    const Real p = Exact::exp2(target_gap_ * rate) * top_probability_;
    Real at_target = p * (of_p + of_soft) - of_hard * (target_gap_ == 0 ? top_complement : 1 - p);
    if constexpr (!kBasic) {
      if (p != 0) at_target += p * of_p_gap * target_gap_;
      at_target -= upstream * class_weight_ * call_.smoothing_share.as<Real>();
      at_target *= target_slope;
    }
    result.at_target = chain * at_target;
    return result;
  }

  // Splits a log-sum-exp that the caller gave into a reference point and a small logarithm.
  FLASHLOSS_INLINE void take_lse(double lse, Real target_score) {
    if (summary_.sums.maxima == 0) {  // the row was not read
      const bool confident = lse - double(gain()) * target_score < 1;
      max_ = confident ? target_score : Real(lse / gain());
    }
    known_log_sum_ = Real(lse - double(gain()) * max_);
    excess_ = std::expm1(known_log_sum_);
    top_probability_ = Exact::exp(-known_log_sum_);
  }

  FLASHLOSS_INLINE Real gain() const { return call_.gain.as<Real>(); }

  FLASHLOSS_INLINE Real log_sum() const {
    return call_.known_lse ? known_log_sum_ : std::log1p(excess_);
  }

  FLASHLOSS_INLINE Real lse(Real log_sum) const { return Exact::fma(gain(), max_, log_sum); }

  FLASHLOSS_INLINE Real mean_gap() const { return summary_.sums.exp_gaps * top_probability_; }

  FLASHLOSS_INLINE Real hard_weight() const {
    return kBasic ? class_weight_ : class_weight_ * (1 - call_.smoothing.as<Real>());
  }

  // Uniform smoothing's mass is known without the rounding of a sum.
  FLASHLOSS_INLINE Real soft_mass() const {
    return call_.probabilities || call_.class_weight ? summary_.sums.soft_mass
                                                     : call_.smoothing.as<Real>();
  }

  FLASHLOSS_INLINE Real loss(Real log_sum) const {
    Real loss = hard_weight() * log_sum + weighted<Exact>(hard_weight(), -gain() * target_gap_);
    if (!kBasic && call_.has_soft_targets())
      loss += soft_mass() * log_sum + gain() * summary_.sums.soft_gaps;
    if (call_.z_loss.wide != 0) loss += call_.z_loss.as<Real>() * lse(log_sum) * lse(log_sum);
    return weighted<Exact>(sample_weight_, loss);
  }

  FLASHLOSS_INLINE Real upstream(Real shared_upstream) const {
    return sample_weight_ * call_.upstream_of(row_, shared_upstream);
  }

  const CrossEntropyCall& call_;
  int64_t row_;
  Label label_;
  RowSummary<Real> summary_;
  Real max_;
  Real excess_ = 0;           // the sum of the exponentials, less 1
  Real top_probability_ = 0;  // 1 over that sum
  Real known_log_sum_ = 0;
  Real target_gap_ = 0;
  Real target_slope_ = 1;
  Real class_weight_ = 0;
  Real sample_weight_ = 1;
};

}  // namespace flashloss::core
