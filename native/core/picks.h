// The few classes that each sample picks, and the rest of its row apart from them. Unless a call
// has soft targets or an upstream gradient for the entropy, a row's gradient is one coefficient
// times the softmax, except at its picks. That is what lets the head do without a pass over the
// row.
#pragma once

#include "core/cross_entropy.h"
#include "core/shift.h"

namespace flashloss::core {

// Of the cross entropy's call, it uses the options, the targets, the upstream gradients and one
// known summary a row. `written`, if there is one, receives the picks' entries. Arrays are
// [samples][picks].
struct PicksCall : CrossEntropyCall {
  int64_t picks = 1;
  // Without an index, the target is the one pick. With one, a negative entry picks nothing, the
  // target is any valid pick, and grad_lse is minus the sum of grad_picks.
  const int64_t* index = nullptr;
  const void* picked_logits = nullptr;
  const void* grad_picks = nullptr;

  void* logprobs = nullptr;  // what a forward writes

  // What a backward writes: each pick's gradient, and each sample's coefficient of the softmax. A
  // class that is picked twice has all of its gradient at the first place.
  void* entries = nullptr;
  void* coefficients = nullptr;
  bool zeroes_picks = false;  // in `written`

  // If given, `written` holds exponentials with these shifts, and stands for the gradient once
  // each row is multiplied by the factor that is written here.
  double* shifts = nullptr;
  void* row_factors = nullptr;
  // In place of all else: raises the shifts that lie too far below a maximum on another rank, and
  // writes the factors that the exponentials then need.
  bool raises_shifts = false;
};

// M is the scalar Math with which the rows were summarised.
template <class M>
class Pick {
  using Real = typename M::Value;
  using Exact = ScalarMath<Real>;

 public:
  FLASHLOSS_INLINE Pick(const PicksCall& call, int64_t place)
      : call_(call),
        place_(place),
        row_(place / call.picks),
        target_(call, row_),
        summary_(static_cast<const RowSummary<Real>*>(call.known_summaries)[row_]),
        column_(call.index && target_.label.kept ? call.index[place] : target_.column) {}

  FLASHLOSS_INLINE void run() const {
    if (call_.raises_shifts) return raise_shift();
    const bool is_valid = uint64_t(column_) < uint64_t(call_.classes);
    if (call_.logprobs) {
      store(call_.logprobs, place_,
            is_valid ? call_.gain.as<Real>() * gap() - std::log1p(excess()) : 0);
      return;
    }
    RowGradient<Real> terms{};
    if (target_.label.kept) {
      terms = CrossEntropyRow<M, false>(call_, row_, target_, summary_)
                  .gradient(Real(call_.shared_upstream()));
    }
    Entry entry{is_valid ? terms.at_target : 0, Exact::abs(terms.at_target), true};
    if (call_.zeroes_picks) {
      entry = {0, 0, true};
    } else if (call_.index && target_.label.kept) {
      entry = from_upstream(is_valid);
    }
    const Real factor = call_.shifts && target_.label.kept ? row_factor(terms, entry.row_bound) : 0;

    if (place_ == row_ * call_.picks) {
      store(call_.coefficients, row_,
            terms.per_exp == 0 ? 0 : terms.per_exp * (1 + excess()) / chain());
      store(call_.row_factors, row_, factor);
    }
    store(call_.entries, place_, entry.is_first ? entry.value : 0);
    if (call_.written && is_valid && entry.is_first) {
      const Rows& rows = call_.written;
      const Real value = !call_.shifts || entry.value == 0 ? entry.value : entry.value / factor;
      Values{rows.data, rows.dtype}.store(
          rows.offset(call_.samples, row_) + column_ * rows.class_stride, value);
    }
  }

 private:
  struct Entry {
    Real value;
    Real row_bound;  // on the size of any of the row's entries
    bool is_first;
  };

  static FLASHLOSS_INLINE void store(void* array, int64_t place, Real value) {
    if (array) static_cast<Real*>(array)[place] = value;
  }

  FLASHLOSS_INLINE Real chain() const { return call_.gain.as<Real>() * call_.slope.as<Real>(); }
  FLASHLOSS_INLINE Real excess() const {
    return (summary_.sums.maxima - 1) + summary_.sums.below_max;
  }
  FLASHLOSS_INLINE bool leads() const { return column_ == summary_.leader.index; }

  FLASHLOSS_INLINE Transformed<M, false, 1> transformed() const {
    return {call_, {static_cast<const Real*>(call_.picked_logits)[place_]}};
  }

  FLASHLOSS_INLINE double top_exponent() const {
    return double(summary_.max) * call_.rate.as<Real>();
  }

  FLASHLOSS_INLINE void raise_shift() const {
    const double shift = call_.shifts[row_];
    call_.shifts[row_] = shift_for(top_exponent(), shift);
    store(call_.row_factors, row_, Real(std::exp2(shift - call_.shifts[row_])));
  }

  // A picked logit may have been computed again, with other roundings than the maximum had.
  FLASHLOSS_INLINE Real gap() const {
    const Real gap = transformed().score[0] - summary_.max;
    return std::isfinite(gap) && (leads() || gap > 0) ? 0 : gap;
  }

  // own * (1 - p) - others * p, where `own` is the upstream gradient of this class's picks.
  FLASHLOSS_INLINE Entry from_upstream(bool is_valid) const {
    Real own = 0, others = 0, bound = 0;
    bool is_first = true;
    for (int64_t place = row_ * call_.picks; place < (row_ + 1) * call_.picks; ++place) {
      if (call_.index[place] < 0) continue;
      const Real upstream = static_cast<const Real*>(call_.grad_picks)[place];
      const bool is_same = call_.index[place] == column_;
      (is_same ? own : others) += upstream;
      bound += Exact::abs(upstream);
      is_first &= !is_same || place >= place_;
    }
    if (!is_valid) return {0, Exact::abs(chain()) * bound, true};
    const Real top = 1 / (1 + excess()), p = Exact::exp2(gap() * call_.rate.as<Real>()) * top;
    const Real slope = call_.transform == Transform::kTanh ? transformed().tanh_slope[0] : 1;
    return {chain() * slope * (own * (leads() ? excess() * top : 1 - p) - others * p),
            Exact::abs(chain()) * bound, is_first};
  }

  // The picks' entries are divided by it, so it cannot be 0 even where the upstream gradients
  // cancel. It is then as large as a quarter of their own rounding error.
  FLASHLOSS_INLINE Real row_factor(const RowGradient<Real>& terms, Real row_bound) const {
    const Real least = row_bound * Real(0x1p-26) / (1 + excess());
    const Real per_exp = Exact::abs(terms.per_exp) < least ? least : terms.per_exp;
    return per_exp * Exact::exp2(Real(call_.shifts[row_] - top_exponent()));
  }

  const PicksCall& call_;
  const int64_t place_, row_;
  const RowTarget target_;
  const RowSummary<Real> summary_;
  const int64_t column_;
};

}  // namespace flashloss::core
