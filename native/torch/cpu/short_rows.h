// Cross entropy's walks over a few short rows at once, with a lane of the vectors to each row.
#pragma once

#include "cpu/long_rows.h"

namespace flashloss::cpu::CPU_CAPABILITY {

// Rows up to this length go a vector's lane to a row.
inline constexpr int kShortRowClasses = 64;

template <class Real, bool kBasic>
class ShortRows {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;
  using Transformed = core::Transformed<Math, kBasic, 1>;

 public:
  static constexpr int kRows = Math::kLanes;
  static_assert(kRows * kShortRowClasses <= Block<Real>::kSize);

  ShortRows(const CrossEntropyCall& call, int64_t first_row, int rows)
      : call_(call), first_row_(first_row), rows_(rows), classes_(int(call.classes)) {
    load(x_, call.logits);
    if (kBasic || !call.has_soft_targets()) return;
    if (call.probabilities) load(soft_, call.probabilities);
    const Real* weights = static_cast<const Real*>(call.class_weight);
    for (int c = 0; c < classes_; ++c) {
      const Vector soft =
          core::smoothed<Math>(call, call.probabilities ? soft_.at(c * kRows) : Math::of(0));
      soft_.set(c * kRows, weights ? soft * Vector(weights[call.first_class + c]) : soft);
    }
  }

  // All but the targets' logits.
  void summarize(RowSummary<Real>* results) const {
    const Vector zero = Math::of(0);
    Vector max(results->max), score[kShortRowClasses];
    for (int c = 0; c < classes_; ++c) {
      score[c] = Transformed(call_, {x_.at(c * kRows)}).score[0];
      max = Math::select(max < score[c], score[c], max);
    }
    core::ClassSums<Vector> sums{zero, zero, zero, zero, zero};
    for (int c = 0; c < classes_; ++c) {
      core::add_classes<Math, kBasic, 1, Vector>(
          call_, {score[c]}, max,
          core::unless_basic<kBasic>([&](auto& soft) { soft[0] = soft_.at(c * kRows); }), sums);
    }
    const Lanes row_max = lanes_of(max);
    const core::ClassSums<Lanes> lanes = sums.map(lanes_of);
    for (int row = 0; row < rows_; ++row) {
      results[row].max = row_max[row];
      results[row].sums = lanes.map([&](const Lanes& sum) { return sum[row]; });
      if (kBasic || !call_.tracks_stats) continue;
      core::LeaderSearch<Real, int> search(call_, 0);
      for (int c = 0; c < classes_; ++c) search.consider(x_.values[c * kRows + row], c);
      results[row].leader = search.leader(call_.first_class);
    }
  }

  // All but at the targets. The terms are null for a row that is not kept.
  void write_gradient(const core::RowGradient<Real>* const* terms) {
    using Terms = core::RowGradient<Real>;
    const auto gather = [&](auto member) {
      Lanes lanes{};
      for (int row = 0; row < rows_; ++row)
        lanes[row] = terms[row] ? std::invoke(member, *terms[row]) : 0;
      return Vector::loadu(lanes.data());
    };
    const Vector kept = gather([](const Terms&) { return Real(1); }) == Math::of(1);
    core::RowGradient<Vector> all{gather(&Terms::max), gather(&Terms::rate),
                                  gather(&Terms::per_exp)};
    if constexpr (!kBasic) {
      all.per_exp_gap = gather(&Terms::per_exp_gap);
      all.per_soft_target = gather(&Terms::per_soft_target);
      all.soft_mass = gather(&Terms::soft_mass);
      all.confident_gap = gather(&Terms::confident_gap);
      all.at_maximum = gather(&Terms::at_maximum);
    }
    for (int c = 0; c < classes_; ++c) {
      Vector x[1] = {x_.at(c * kRows)};
      core::to_gradients<Math, kBasic>(
          call_, all,
          core::unless_basic<kBasic>([&](auto& soft) { soft[0] = soft_.at(c * kRows); }), x);
      x_.set(c * kRows, Math::select(kept, x[0], Math::of(0)));
    }
    const core::Rows& rows = call_.written;
    for_each_run(rows, [&](auto... run) { x_.store(rows.data, rows.dtype, run...); });
  }

 private:
  using Lanes = std::array<Real, kRows>;

  static Lanes lanes_of(const Vector& vector) {
    Lanes lanes;
    vector.store(lanes.data());
    return lanes;
  }

  void load(Block<Real>& block, const core::Rows& rows) const {
    if (rows_ < kRows) std::fill_n(block.values, classes_ * kRows, 0);
    for_each_run(rows, [&](auto... run) { block.load(rows.data, rows.dtype, run...); });
  }

  // Calls visit(offset, stride, count, place, spacing) along the samples where they are adjacent.
  template <class Visit>
  void for_each_run(const core::Rows& rows, Visit visit) const {
    const core::SampleGrid& grid = call_.samples;
    if (rows.stride[0] == 1 && first_row_ % grid.size[0] + rows_ <= grid.size[0]) {
      const int64_t first = offset_of(rows, grid, first_row_);
      for (int c = 0; c < classes_; ++c)
        visit(first + c * rows.class_stride, 1, rows_, c * kRows, 1);
      return;
    }
    for (int row = 0; row < rows_; ++row) {
      visit(offset_of(rows, grid, first_row_ + row), rows.class_stride, classes_, row, kRows);
    }
  }

  const CrossEntropyCall& call_;
  const int64_t first_row_;
  const int rows_, classes_;
  Block<Real> x_, soft_;
};

}  // namespace flashloss::cpu::CPU_CAPABILITY
