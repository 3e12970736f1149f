// Runs a row operation on the CPU: a thread to a row, with the vectors along its classes.
#pragma once

#include "core/rows/row_operation.h"
#include "cpu/histories.h"
#include "cpu/parallel_sum.h"
#include "cpu/vector_math.h"

namespace flashloss::cpu::CPU_CAPABILITY {

template <class Operation, class Real>
class OperationWalk {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;
  using Call = typename Operation::Call;
  using Summary = typename Operation::Summary;
  static constexpr int kInputs = Operation::kInputs, kSoftmaxes = Operation::kSoftmaxes,
                       kSums = Operation::kSums, kLanes = Math::kLanes;
  using Classes = core::Classes<Vector, kInputs, 1>;

 public:
  explicit OperationWalk(const Call& call)
      : call_(call),
        writes_(call.writes_rows()),
        upstream_(writes_ ? Real(call.shared_upstream()) : 0) {}

  core::Totals run(int64_t row) {
    row_ = row;
    loaded_ = -1;
    target_ = core::RowTarget(call_, row);
    Summary summary;
    if (target_.label.kept && call_.known_parts > 0) {
      summary = call_.template known_summary<Summary>(row);
    } else if (target_.label.kept) {
      find_normalizers(summary);
      add_up(summary);
    }
    Operation operation(call_, row, target_, summary);
    const core::Totals totals = operation.store_outputs();
    if (writes_) write(operation);
    return totals;
  }

 private:
  void find_normalizers(Summary& summary) {
    core::Normalizer<double> totals[kSoftmaxes];
    for (auto& total : totals) total.max = std::numeric_limits<Real>::lowest();
    for_each_block([&](int64_t first, int count) {
      for_each_vector(first, count, [&](int i, const Classes& x) {
        Vector scores[kSoftmaxes][1];
        Operation::template scores<Math>(call_, x, scores);
        for (int k = 0; k < kSoftmaxes; ++k) results_[k].set(i, scores[k][0]);
      });
      for (int k = 0; k < kSoftmaxes; ++k) add_scores(results_[k], count, k, totals[k]);
    });
    for (int k = 0; k < kSoftmaxes; ++k) {
      summary.softmax[k] = {Real(totals[k].max), Real(totals[k].maxima), Real(totals[k].below_max)};
    }
  }

  void add_scores(Block<Real>& scores, int count, int k, core::Normalizer<double>& total) const {
    scores.pad(count, Real(-core::kInfinity));
    Vector top = scores.at(0), maxima = Math::of(0), below_max = Math::of(0);
    for (int i = kLanes; i < count; i += kLanes) top = at::vec::clamp_min(top, scores.at(i));
    const Real rate = Operation::rate(call_, k);
    total.raise_max(Math::max(top), rate);
    for (int i = 0; i < count; i += kLanes) {
      core::add_exponential<Math>(scores.at(i) - Math::of(total.max), Vector(rate), maxima,
                                  below_max);
    }
    total.maxima += Math::sum(maxima);
    total.below_max += Math::sum(below_max);
  }

  void add_up(Summary& summary) {
    const Operation operation(call_, row_, target_, summary);
    double totals[kSums] = {};
    for_each_block([&](int64_t first, int count) {
      core::Sums<Vector, kSums> sums, before;
      std::ranges::fill(sums.values, Math::of(0));
      for_each_vector(first, count, [&](int, const Classes& x) {
        before = sums;
        operation.template add_terms<Math>(x, sums);
      });
      // The lanes of the last vector that lie beyond the row do not count.
      for (int k = 0; k < kSums; ++k)
        totals[k] += Math::sum(Vector::set(before[k], sums[k], (count - 1) % kLanes + 1));
    });
    for (int k = 0; k < kSums; ++k) summary.sums[k] = Real(totals[k]);
  }

  void write(Operation& operation) {
    Block<Real>& result = results_[0];
    const core::Rows& rows = call_.written;
    const auto store = [&](int64_t first, int count) {
      result.store(rows.data, rows.dtype, offset_of(rows, first), rows.class_stride, count);
    };
    if (!target_.label.kept) {
      std::ranges::fill(result.values, 0);
      return for_each_range(store);
    }
    operation.take_upstream(upstream_);
    for_each_block([&](int64_t first, int count) {
      for_each_vector(first, count, [&](int i, const Classes& x) {
        Vector values[1];
        operation.template write<Math>(x, values);
        result.set(i, values[0]);
      });
      store(first, count);
    });
  }

  template <class Visit>
  void for_each_range(Visit visit) const {
    for (int64_t first = 0; first < call_.classes; first += Block<Real>::kSize) {
      visit(first, int(std::min<int64_t>(Block<Real>::kSize, call_.classes - first)));
    }
  }

  // With the inputs' blocks loaded. A row of one block is loaded once for all its walks.
  template <class Visit>
  void for_each_block(Visit visit) {
    for_each_range([&](int64_t first, int count) {
      for (int k = 0; k < kInputs && loaded_ != first; ++k) {
        const core::Rows& rows = call_.inputs[k];
        inputs_[k].load(rows.data, rows.dtype, offset_of(rows, first), rows.class_stride, count);
        inputs_[k].pad(count, 0);
      }
      loaded_ = first;
      visit(first, count);
    });
  }

  template <class Visit>
  FLASHLOSS_INLINE void for_each_vector(int64_t first, int count, Visit visit) const {
    const Vector lanes = Vector::arange(Real(0), Real(1));
    for (int i = 0; i < count; i += kLanes) {
      Classes x;
      for (int k = 0; k < kInputs; ++k) x.input[k][0] = inputs_[k].at(i);
      const Vector target_lane = Vector(Real(target_.column - first - i));
      x.is_target[0] = Math::select(lanes == target_lane, Math::of(1), Math::of(0));
      visit(i, x);
    }
  }

  int64_t offset_of(const core::Rows& rows, int64_t column) const {
    return rows.offset(call_.samples, row_) + column * rows.class_stride;
  }

  const Call& call_;
  const bool writes_;
  const Real upstream_;
  int64_t row_, loaded_;
  core::RowTarget target_;
  Block<Real> inputs_[kInputs], results_[kSoftmaxes];
};

template <template <class, bool> class Operation, class Real, bool kBasic, class Call>
void run_rows(const Call& call) {
  const int64_t rows = kPieceElements / std::max<int64_t>(call.classes, 16);
  const core::Totals totals =
      parallel_sum(call.samples.count, std::max<int64_t>(rows, 1), [&](int64_t row, int64_t end) {
        OperationWalk<Operation<core::ScalarMath<Real>, kBasic>, Real> walk(call);
        return sum_of_terms(row, end, [&](int64_t each) { return walk.run(each); });
      });
  if (call.reduces_loss()) call.store_reduced_loss(totals);
}

template <template <class, bool> class Operation, class Call>
void run_operation(const Call& call) {
  with_history(call.guess, [&](const core::Guess& guess, core::UpstreamHistory* history) {
    guess.learn(call.grad_loss, history);
  });
  if (!call.writes_rows() && !call.has_outputs()) return;
  if (core::has_float64(call.inputs)) return run_rows<Operation, double, false>(call);
  call.is_basic() ? run_rows<Operation, float, true>(call)
                  : run_rows<Operation, float, false>(call);
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
