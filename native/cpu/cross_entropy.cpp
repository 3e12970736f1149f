// One pass of cross entropy, and the plan that precedes it.
#include "cpu/parallel_sum.h"
#include "cpu/short_rows.h"
#include "generated/DeviceKernels.h"

namespace flashloss::cpu::CPU_CAPABILITY {
namespace {

core::UpstreamHistory histories[core::kHistorySlots];
std::mutex histories_mutex;

template <class Real, bool kPlain, template <class, bool> class Walker>
class Pass {
  using Rows = Walker<Real, kPlain>;
  using Row = core::CrossEntropyRow<LaneMath<Real>, kPlain>;

 public:
  explicit Pass(const CrossEntropyCall& call)
      : call_(call),
        writes_gradient_(call.writes_gradient()),
        upstream_(writes_gradient_ || call.target_gradient ? Real(call.shared_upstream()) : 0) {}

  void run() const {
    if (!writes_gradient_ && !call_.has_outputs() && !call_.target_gradient) return;
    const int64_t groups = kPieceElements / (std::max<int64_t>(call_.classes, 16) * Rows::kRows);
    const core::Totals totals =
        parallel_sum(call_.samples.count, std::max<int64_t>(groups, 1) * Rows::kRows,
                     [&](int64_t row, int64_t end) {
                       core::Totals sum;
                       for (; row < end; row += Rows::kRows) {
                         run_group(row, int(std::min<int64_t>(Rows::kRows, end - row)), sum);
                       }
                       return sum;
                     });
    if (call_.reduces_loss()) call_.store_reduced_loss(totals);
  }

 private:
  void run_group(int64_t first_row, int count, core::Totals& totals) const {
    Rows rows(call_, first_row, count);
    core::RowTarget targets[Rows::kRows];
    RowSummary<Real> summaries[Rows::kRows];
    bool any_kept = false;
    for (int i = 0; i < count; ++i) {
      targets[i] = core::RowTarget(call_, first_row + i);
      any_kept |= targets[i].label.kept;
    }
    if (any_kept && call_.reads_rows()) rows.summarize(summaries);

    core::RowGradient<Real> terms[Rows::kRows];
    const core::RowGradient<Real>* kept_terms[Rows::kRows] = {};
    for (int i = 0; i < count; ++i) {
      const int64_t row = first_row + i;
      complete(summaries[i], row, targets[i]);
      const Row result(call_, row, targets[i], summaries[i]);
      if (call_.has_outputs()) totals = totals + result.store_outputs();
      if (call_.target_gradient) write_target_gradient(result, row);
      if (writes_gradient_ && targets[i].label.kept) {
        terms[i] = result.gradient(upstream_);
        kept_terms[i] = terms + i;
      }
    }
    if (!writes_gradient_) return;
    rows.write_gradient(kept_terms);
    for (int i = 0; i < count; ++i) {
      if (targets[i].column >= 0) {
        store(call_.gradient, first_row + i, targets[i].column, terms[i].at_target);
      }
    }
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

  FLASHLOSS_INLINE Real load(const core::Rows& rows, int64_t row, int64_t column) const {
    return core::Values{rows.data, rows.dtype}.load<Real>(
        offset_of(rows, call_.samples, row, column));
  }

  FLASHLOSS_INLINE void store(const core::Rows& rows, int64_t row, int64_t column,
                              Real value) const {
    core::Values{rows.data, rows.dtype}.store(offset_of(rows, call_.samples, row, column), value);
  }

  const CrossEntropyCall& call_;
  const bool writes_gradient_;
  const Real upstream_;
};

template <class Real, bool kPlain>
void run(const CrossEntropyCall& call) {
  if (call.classes <= kShortRowClasses) {
    Pass<Real, kPlain, ShortRows>(call).run();
  } else {
    Pass<Real, kPlain, LongRow>(call).run();
  }
}

}  // namespace

void plan_gradient(const core::PlanCall& call) {
  const double kept_weight = parallel_sum_of_terms(
      call.samples_to_weigh(), [&](int64_t sample) { return call.weight_of(sample); });
  const std::lock_guard lock(histories_mutex);
  call.finish(kept_weight, histories);
}

void cross_entropy(const CrossEntropyCall& call) {
  {
    const std::lock_guard lock(histories_mutex);
    call.record_upstream(histories);
  }
  if (call.logits.dtype == core::Dtype::kDouble) return run<double, false>(call);
  call.is_plain() ? run<float, true>(call) : run<float, false>(call);
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
