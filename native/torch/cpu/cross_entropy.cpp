// Cross entropy on the CPU.
#include "cpu/histories.h"
#include "cpu/parallel_sum.h"
#include "cpu/short_rows.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {
namespace {

// What the rows add up to.
struct Sums {
  core::Totals loss;
  core::ScalingSums scaling;

  Sums operator+(const Sums& other) const { return {loss + other.loss, scaling + other.scaling}; }
};

template <class Real, bool kBasic, template <class, bool> class Walker>
class RowWalk {
  using Rows = Walker<Real, kBasic>;
  using Row = core::CrossEntropyRow<LaneMath<Real>, kBasic>;

 public:
  explicit RowWalk(const CrossEntropyCall& call)
      : call_(call),
        writes_gradient_(call.writes_rows()),
        wants_gradients_(writes_gradient_ || call.target_gradient || call.scaling_gradients),
        upstream_(wants_gradients_ ? Real(call.shared_upstream()) : 0) {}

  void run() const {
    if (!wants_gradients_ && !call_.has_outputs()) return;
    const int64_t groups = kPieceElements / (std::max<int64_t>(call_.classes, 16) * Rows::kRows);
    const Sums sums = parallel_sum_of_terms(
        core::divide_up(call_.samples.count, int64_t(Rows::kRows)),
        [&](int64_t group) { return run_group(group * Rows::kRows); },
        std::max<int64_t>(groups, 1));
    if (call_.reduces_loss()) call_.store_reduced_loss(sums.loss);
    if (call_.scaling_gradients) {
      sums.scaling.store_gradients(call_.scaling_options, call_.scaling_gradients);
    }
  }

 private:
  Sums run_group(int64_t first_row) const {
    const int count = int(std::min<int64_t>(Rows::kRows, call_.samples.count - first_row));
    Rows rows(call_, first_row, count);
    core::RowTarget targets[Rows::kRows];
    RowSummary<Real> summaries[Rows::kRows];
    bool any_kept = false;
    for (int i = 0; i < count; ++i) {
      targets[i] = core::RowTarget(call_, first_row + i);
      any_kept |= targets[i].label.kept;
    }
    if (any_kept && call_.reads_rows()) rows.summarize(summaries);

    Sums sums;
    core::RowGradient<Real> terms[Rows::kRows];
    const core::RowGradient<Real>* kept_terms[Rows::kRows] = {};
    for (int i = 0; i < count; ++i) {
      const int64_t row = first_row + i;
      complete(summaries[i], row, targets[i]);
      const Row result(call_, row, targets[i], summaries[i]);
      if (call_.has_outputs()) sums.loss = sums.loss + result.store_outputs();
      if (call_.target_gradient) write_target_gradient(result, row);
      if (call_.scaling_gradients && targets[i].label.kept) {
        sums.scaling = sums.scaling + scaling_sums(result, row, targets[i]);
      }
      if (writes_gradient_ && targets[i].label.kept) {
        terms[i] = result.gradient(upstream_);
        kept_terms[i] = terms + i;
      }
    }
    if (!writes_gradient_) return sums;
    rows.write_gradient(kept_terms);
    for (int i = 0; i < count; ++i) {
      if (targets[i].column >= 0) {
        store(call_.written, first_row + i, targets[i].column, terms[i].at_target);
      }
    }
    return sums;
  }

  // Adds what the walk over the row did not give.
  FLASHLOSS_INLINE void complete(RowSummary<Real>& summary, int64_t row,
                                 const core::RowTarget& target) const {
    const auto* known = static_cast<const RowSummary<Real>*>(call_.known_summaries);
    if (!target.label.kept) {
      summary = {};
    } else if (call_.known_parts > 0) {
      summary = known[row];
      for (int part = 1; part < call_.known_parts; ++part) {
        summary.merge(known[part * call_.samples.count + row], call_.rate.as<Real>());
      }
    } else if (target.column >= 0) {
      summary.target_logit = load(call_.logits, row, target.column);
    }
  }

  void write_target_gradient(const Row& result, int64_t row) const {
    const Real* weights = static_cast<const Real*>(call_.class_weight);
    for (int64_t c = 0; c < call_.classes; ++c) {
      const Real weight = weights ? weights[call_.first_class + c] : 1;
      store(call_.target_gradient, row, c,
            result.target_gradient(upstream_, load(call_.logits, row, c), weight));
    }
  }

  core::ScalingSums scaling_sums(const Row& result, int64_t row,
                                 const core::RowTarget& target) const {
    const core::RowGradient<Real> terms = result.gradient_for_z(upstream_);
    const Real* weights = static_cast<const Real*>(call_.class_weight);
    core::ScalingSums sums;
    for (int64_t c = 0; c < call_.classes; ++c) {
      const auto load_soft = [&](Real(&soft)[1]) {
        const Real probability = call_.probabilities ? load(call_.probabilities, row, c) : 0;
        soft[0] = core::smoothed<LaneMath<Real>>(call_, probability) *
                  (weights ? weights[call_.first_class + c] : 1);
      };
      sums = sums + core::scaling_terms<LaneMath<Real>>(
                        call_, terms, load_soft, load(call_.logits, row, c), c == target.column);
    }
    return sums;
  }

  FLASHLOSS_INLINE Real load(const core::Rows& rows, int64_t row, int64_t column) const {
    return core::Values{rows.data, rows.dtype}.load<Real>(
        offset_of(rows, call_.samples, row, column));
  }

  FLASHLOSS_INLINE void store(const core::Rows& rows, int64_t row, int64_t column,
                              Real value) const {
    core::Values{rows.data, rows.dtype}.store(offset_of(rows, call_.samples, row, column), value);
  }

  const CrossEntropyCall& call_;
  const bool writes_gradient_, wants_gradients_;
  const Real upstream_;
};

template <class Real, bool kBasic>
void run(const CrossEntropyCall& call) {
  if (call.classes <= kShortRowClasses) {
    RowWalk<Real, kBasic, ShortRows>(call).run();
  } else {
    RowWalk<Real, kBasic, LongRow>(call).run();
  }
}

}  // namespace

void cross_entropy(const CrossEntropyCall& given) {
  CrossEntropyCall call = given;
  call.load_scaling();
  with_history(call.guess, [&](const core::Guess& guess, core::UpstreamHistory* history) {
    guess.learn(call.grad_loss, history);
  });
  if (call.logits.dtype == core::Dtype::kDouble) return run<double, false>(call);
  call.is_basic() ? run<float, true>(call) : run<float, false>(call);
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
