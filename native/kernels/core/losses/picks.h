// The few classes that each sample picks, and the rest of its row apart from them. Unless a call
// has soft targets or an upstream gradient for the entropy, a row's gradient is one coefficient
// times the softmax, except at its picks. That is what lets the head do without a pass over the
// row.
#pragma once

#include "core/losses/cross_entropy.h"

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
  const int64_t* order = nullptr;  // with grad_picks: a stable argsort of each sample's index

  void* logprobs = nullptr;  // what a forward writes

  // What a backward writes: each pick's gradient, and each sample's coefficient of the softmax. A
  // class that is picked twice has all of its gradient at the first place.
  void* entries = nullptr;
  void* coefficients = nullptr;
  bool zeroes_picks = false;  // in `written`
  // If not 0, `written` holds logits, and the call does nothing but give each row's leader the
  // logit that its summary names, if that names one. It also lowers any large logit that lies above
  // that. This many turns share a row's classes.
  int64_t restoring_turns = 0;
  // If given, the call only says whether each row's gradient needs more than its exponentials.
  bool* needs_logits = nullptr;

  void* terms = nullptr;  // each sample's RowGradient; an ignored one's has an infinite maximum
  // Each sample's share in the gradients of a learned scale and temperature. It needs the entropy's
  // sum in the summary, and holds without a softcap or upstream gradients for the statistics.
  double* scaling_shares = nullptr;

  // On CUDA, `written` may hold bfloat16 exponentials with these shifts. The call then makes it
  // stand for the gradient: (written + offset) * factor, with an offset and a factor for each row.
  const double* shifts = nullptr;
  double* row_factors = nullptr;
  BFloat16* row_offsets = nullptr;  // with smoothing, which must have no class weights
  // If given, the hidden states are multiplied by the factors too. Their rows are whole packs.
  Rows hidden, scaled_hidden;
  int64_t hidden_size = 0;

  FLASHLOSS_INLINE int64_t turns_per_row() const {
    return restoring_turns ? restoring_turns : picks;
  }
  FLASHLOSS_INLINE int64_t turns() const { return samples.count * turns_per_row(); }
};

// A row's exponential e is to become e * (plain + per_log * (log2(e) - top)) * 2^power.
struct RowChange {
  float plain = 1, per_log = 0, top = 0;
  int power = 0;

  FLASHLOSS_INLINE bool changes_nothing() const { return plain == 1 && per_log == 0 && power == 0; }
};

// M is the scalar Math with which the rows were summarised.
template <class M>
class Pick {
  using Real = typename M::Value;
  using Exact = ScalarMath<Real>;

 public:
  FLASHLOSS_INLINE Pick(const PicksCall& call, int64_t turn)
      : call_(call),
        row_(turn / call.turns_per_row()),
        first_(row_ * call.turns_per_row()),
        turn_(turn),
        place_(place_at(turn)),
        target_(call, row_),
        summary_(static_cast<const RowSummary<Real>*>(call.known_summaries)[row_]),
        class_(!target_.label.kept ? -1
               : call.index        ? call.index[place_]
                                   : target_.label.value) {}

  FLASHLOSS_INLINE void run() const {
    if (call_.restoring_turns) return restore_leader();
    if (call_.needs_logits) {
      call_.needs_logits[row_] = terms().per_exp_gap != 0 && is_flat();
      return;
    }
    const bool is_valid = is_here(class_);
    if (call_.logprobs) {
      store(call_.logprobs, place_,
            is_valid ? call_.gain.as<Real>() * gap() - std::log1p(excess()) : 0);
      return;
    }
    const RowGradient<Real> terms = this->terms();
    if (turn_ == first_) {
      store(call_.coefficients, row_,
            terms.per_exp == 0 ? 0 : terms.per_exp * (1 + excess()) / chain());
      if (call_.terms) static_cast<RowGradient<Real>*>(call_.terms)[row_] = terms;
      if (call_.scaling_shares)
        scaling_sums().store_gradients(call_.scaling_options, call_.scaling_shares + 2 * row_);
    }

    const bool repeats =
        call_.order && turn_ > first_ && call_.index[place_at(turn_ - 1)] == class_;
    const bool has_entry = is_valid && !repeats;
    Real entry = 0;
    if (has_entry && !call_.zeroes_picks) entry = call_.index ? from_upstream() : terms.at_target;
    store(call_.entries, place_, entry);
    if (call_.written && has_entry) {
      if (call_.row_offsets) entry -= offset(terms);
      if (call_.row_factors && entry != 0) entry = Real(entry / call_.row_factors[row_]);
      written().store(offset_of(class_), entry);
    }
  }

  // Chooses the row's factor and offset, before any of its picks runs. The gradient's size is split
  // about evenly between the exponentials and their factor. What the GEMMs hold then lies between
  // an operand and a result, so it is in range if those are.
  FLASHLOSS_INLINE RowChange choose_factor() const {
    const RowGradient<Real> terms = this->terms();
    const double rate = call_.rate.as<Real>();
    const double per_log = terms.per_exp_gap == 0 ? 0 : terms.per_exp_gap / rate;
    double per_exp = 0;
    if (target_.label.kept) {
      // The entries are divided by it, so it cannot be 0 even where the upstream gradients cancel.
      // It is then as large as a quarter of their own rounding error.
      const double least =
          std::fmax(entry_bound(terms) * 0x1p-26 / (1 + excess()), std::fabs(per_log));
      per_exp = Exact::abs(terms.per_exp) < least ? least : terms.per_exp;
    }
    // The exponents of the row's greatest exponential: as it is, and after an even split.
    const double top = summary_.max * rate - call_.shifts[row_];
    const double even = per_exp == 0 ? std::fmin(top, 0.) : std::log2(std::fabs(per_exp)) / 2;
    const double move = std::fabs(even - top) > kLargestImbalance ? std::floor(even - top) : 0;
    const double factor = per_exp == 0 ? 0 : per_exp * std::exp2(-(top + move));
    call_.row_factors[row_] = factor;
    if (call_.row_offsets)
      call_.row_offsets[row_] = float(factor == 0 ? 0 : offset(terms) / factor);
    const int power = int(std::fmin(std::fmax(move, -250.), 250.));
    if (per_log == 0) return {.power = power};
    return {float(terms.per_exp / per_exp), float(per_log / per_exp), float(top), power};
  }

 private:
  // How many powers of two a row may lie from an even split before it is worth a pass.
  static constexpr int kLargestImbalance = 24;
  // From here on, two roundings of one bfloat16 logit differ by a nat or more.
  static constexpr int kLargeLogit = 128;

  // The entropy's gradient is made of the differences between logits, and a rounded exponential
  // gives those only to 2^-8. That matters if the other classes lie close to the leader, and are
  // either very many, or so small that bfloat16 would hold their logits more exactly.
  FLASHLOSS_INLINE bool is_flat() const {
    const Real gain = call_.gain.as<Real>(), gap = gain * summary_.sums.exp_gaps / excess();
    return gap > -3 && (excess() > 1000 || Exact::abs(gain * summary_.max + gap) < Real(0.5));
  }

  FLASHLOSS_INLINE RowGradient<Real> terms() const {
    if (!target_.label.kept) return {.max = Real(kInfinity)};
    return CrossEntropyRow<M, false>(call_, row_, target_, summary_)
        .gradient(Real(call_.shared_upstream()));
  }

  // What even smoothing adds to every class's gradient.
  FLASHLOSS_INLINE Real offset(const RowGradient<Real>& terms) const {
    return -terms.per_soft_target * call_.smoothing_share.as<Real>();
  }

  // The sum of d * score, where d is the gradient for z, is that of d * gap and of d * max. The
  // first follows from the summary's sums, and only z-loss keeps the second from being 0.
  FLASHLOSS_INLINE ScalingSums scaling_sums() const {
    if (!target_.label.kept) return {};
    const RowGradient<Real> terms = CrossEntropyRow<M, false>(call_, row_, target_, summary_)
                                        .gradient_for_z(Real(call_.shared_upstream()));
    const auto times = [](double weight, double x) { return weight == 0 ? 0 : weight * x; };
    const Real* const weights = static_cast<const Real*>(call_.class_weight);
    const double upstream = terms.per_soft_target, max = summary_.max, slope = call_.slope.wide;
    const double hard = (weights ? weights[target_.label.value] : 1) * (1 - call_.smoothing.wide);
    const double lse = call_.gain.wide * max + std::log1p(excess());
    const double sum = times(terms.per_exp, summary_.sums.exp_gaps) +
                       times(upstream, summary_.sums.soft_gaps) +
                       times(upstream * hard, max - summary_.target_logit * slope) +
                       times(upstream * call_.z_loss.wide, 2 * lse * max);
    return {sum * slope, sum};
  }

  // Whether a class lies in this shard.
  FLASHLOSS_INLINE bool is_here(int64_t index) const {
    return index >= call_.first_class && index - call_.first_class < call_.classes;
  }

  FLASHLOSS_INLINE Values written() const { return {call_.written.data, call_.written.dtype}; }
  FLASHLOSS_INLINE int64_t offset_of(int64_t index) const {
    const Rows& rows = call_.written;
    return rows.offset(call_.samples, row_) + (index - call_.first_class) * rows.class_stride;
  }

  FLASHLOSS_INLINE void restore_leader() const {
    const Leader<Real> leader = summary_.leader;
    const Real slope = call_.slope.as<Real>();
    if (class_ < 0 || slope == 0 || !std::isfinite(leader.value)) return;
    const Real sign = slope > 0 ? 1 : -1, logit = sign * leader.value;
    if (turn_ == first_ && is_here(leader.index)) written().store(offset_of(leader.index), logit);
    // If only some ranks looked for a leader, it may not be the row's.
    const bool leads_row = Transformed<M, false, 1>(call_, {logit}).score[0] == summary_.max;
    if (!leads_row || Exact::abs(logit * chain()) < kLargeLogit) return;
    for (int64_t index = call_.first_class + turn_ - first_; is_here(index);
         index += call_.restoring_turns) {
      const int64_t at = offset_of(index);
      if (index != leader.index && sign * written().template load<Real>(at) > leader.value)
        written().store(at, logit);
    }
  }

  // The picks of one class have consecutive turns.
  FLASHLOSS_INLINE int64_t place_at(int64_t turn) const {
    return call_.order ? first_ + call_.order[turn] : turn;
  }

  FLASHLOSS_INLINE Real upstream_at(int64_t place) const {
    return static_cast<const Real*>(call_.grad_picks)[place];
  }

  static FLASHLOSS_INLINE void store(void* array, int64_t place, Real value) {
    if (array) static_cast<Real*>(array)[place] = value;
  }

  FLASHLOSS_INLINE Real chain() const { return call_.gain.as<Real>() * call_.slope.as<Real>(); }
  FLASHLOSS_INLINE Real excess() const {
    return (summary_.sums.maxima - 1) + summary_.sums.below_max;
  }
  FLASHLOSS_INLINE bool leads() const { return class_ == summary_.leader.index; }

  FLASHLOSS_INLINE Transformed<M, false, 1> transformed() const {
    return {call_, {static_cast<const Real*>(call_.picked_logits)[place_]}};
  }

  // A picked logit may have been computed again, with other roundings than the maximum had.
  FLASHLOSS_INLINE Real gap() const {
    const Real gap = transformed().score[0] - summary_.max;
    return std::isfinite(gap) && (leads() || gap > 0) ? 0 : gap;
  }

  // own - total * p, where `own` is the upstream gradient of this class's picks. Only at the most
  // likely class can that cancel, so only there are the other picks summed apart.
  FLASHLOSS_INLINE Real from_upstream() const {
    const int64_t end = first_ + call_.picks;
    Real own = 0;
    for (int64_t turn = turn_; turn < end && call_.index[place_at(turn)] == class_; ++turn) {
      own += upstream_at(place_at(turn));
    }
    const Real top = 1 / (1 + excess()), p = Exact::exp2(gap() * call_.rate.as<Real>()) * top;
    const Real slope = call_.transform == Transform::kTanh ? transformed().tanh_slope[0] : 1;
    if (!leads()) return chain() * slope * (own + call_.grad_lse.load<Real>(row_) * p);
    Real others = 0;
    for (int64_t place = first_; place < end; ++place) {
      const Real upstream = upstream_at(place);
      others += call_.index[place] < 0 || call_.index[place] == class_ ? 0 : upstream;
    }
    return chain() * slope * (own * (excess() * top) - others * p);
  }

  // On the size of any of the row's entries.
  FLASHLOSS_INLINE double entry_bound(const RowGradient<Real>& terms) const {
    if (call_.zeroes_picks) return 0;
    if (!call_.index) return Exact::abs(terms.at_target) + Exact::abs(offset(terms));
    Real largest = 0;
    for (int64_t place = first_; place < first_ + call_.picks; ++place) {
      const Real size = Exact::abs(upstream_at(place));
      if (call_.index[place] >= 0 && size > largest) largest = size;
    }
    return double(largest) * Exact::abs(chain());
  }

  const PicksCall& call_;
  const int64_t row_, first_, turn_, place_;
  const RowTarget target_;
  const RowSummary<Real> summary_;
  const int64_t class_;  // of the whole vocabulary
};

}  // namespace flashloss::core
