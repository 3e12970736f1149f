// Cross entropy's walks over one row, with the vectors along its classes.
#pragma once

#include "core/losses/cross_entropy.h"
#include "cpu/vector_math.h"

namespace flashloss::cpu::CPU_CAPABILITY {

using core::CrossEntropyCall;
using core::RowSummary;

inline int64_t offset_of(const core::Rows& rows, const core::SampleGrid& grid, int64_t row,
                         int64_t column = 0) {
  return rows.offset(grid, row) + column * rows.class_stride;
}

template <class Real, bool kBasic>
class LongRow {
  using Math = VectorMath<Real>;
  using Vector = typename Math::Value;
  using Transformed = core::Transformed<Math, kBasic, 1>;

 public:
  static constexpr int kRows = 1;

  LongRow(const CrossEntropyCall& call, int64_t row, int) : call_(call), row_(row) {}

  // All but the target's logit.
  void summarize(RowSummary<Real>* result) {
    RowSummary<double> total{.max = result->max};
    core::LeaderSearch<Real, int64_t> search(call_, 0);
    for_each_block([&](int64_t first, int count) {
      if (!kBasic && call_.tracks_stats) {
        for (int i = 0; i < count; ++i) search.consider(x_.values[i], first + i);
      }
      if (!kBasic && call_.transform != core::Transform::kIdentity) {
        for_each_vector(count, [&](int i) { x_.set(i, Transformed(call_, {x_.at(i)}).score[0]); });
      }
      x_.pad(count, Real(-core::kInfinity));
      Vector top = x_.at(0);
      for_each_vector(count, [&](int i) { top = at::vec::clamp_min(top, x_.at(i)); });
      total.raise_max<kBasic>(Math::max(top), call_.rate.wide);

      const Vector zero = Math::of(0), max = Math::of(total.max);
      core::ClassSums<Vector> sums{zero, zero, zero, zero, zero};
      for_each_vector(count, [&](int i) {
        core::add_classes<Math, kBasic, 1, Vector>(
            call_, {x_.at(i)}, max,
            core::unless_basic<kBasic>([&](auto& soft) { soft[0] = soft_.at(i); }), sums);
      });
      total.sums = total.sums + sums.map([](Vector sum) { return double(Math::sum(sum)); });
    });
    result->max = Real(total.max);
    result->sums = total.sums.map([](double sum) { return Real(sum); });
    if (!kBasic && call_.tracks_stats) result->leader = search.leader(call_.first_class);
  }

  // All but at the target. The terms are null for a row that is not kept.
  void write_gradient(const core::RowGradient<Real>* const* terms) {
    const core::Rows& rows = call_.written;
    const auto store = [&](int64_t first, int count) {
      x_.store(rows.data, rows.dtype, offset_of(rows, call_.samples, row_, first),
               rows.class_stride, count);
    };
    if (!terms[0]) {
      std::ranges::fill(x_.values, 0);
      return for_each_range(store);
    }
    const core::RowGradient<Real> own = *terms[0];
    for_each_block([&](int64_t first, int count) {
      for_each_vector(count, [&](int i) {
        Vector x[1] = {x_.at(i)};
        core::to_gradients<Math, kBasic>(
            call_, own, core::unless_basic<kBasic>([&](auto& soft) { soft[0] = soft_.at(i); }), x);
        x_.set(i, x[0]);
      });
      store(first, count);
    });
  }

 private:
  template <class Visit>
  static FLASHLOSS_INLINE void for_each_vector(int count, Visit visit) {
    for (int i = 0; i < count; i += Math::kLanes) visit(i);
  }

  template <class Visit>
  void for_each_range(Visit visit) const {
    for (int64_t first = 0; first < call_.classes; first += Block<Real>::kSize) {
      visit(first, int(std::min<int64_t>(Block<Real>::kSize, call_.classes - first)));
    }
  }

  // With the block's logits and its soft targets loaded.
  template <class Visit>
  void for_each_block(Visit visit) {
    for_each_range([&](int64_t first, int count) {
      load(x_, call_.logits, first, count);
      if (!kBasic && call_.has_soft_targets()) load_soft(first, count);
      visit(first, count);
    });
  }

  void load(Block<Real>& block, const core::Rows& rows, int64_t first, int count) const {
    block.load(rows.data, rows.dtype, offset_of(rows, call_.samples, row_, first),
               rows.class_stride, count);
    block.pad(count, 0);
  }

  void load_soft(int64_t first, int count) {
    if (call_.probabilities) load(soft_, call_.probabilities, first, count);
    for_each_vector(count, [&](int i) {
      soft_.set(i, core::smoothed<Math>(call_, call_.probabilities ? soft_.at(i) : Math::of(0)));
    });
    if (call_.class_weight) {
      const Real* weights =
          static_cast<const Real*>(call_.class_weight) + call_.first_class + first;
      for (int i = 0; i < count; ++i) soft_.values[i] *= weights[i];
    }
    soft_.pad(count, 0);
  }

  const CrossEntropyCall& call_;
  const int64_t row_;
  Block<Real> x_, soft_;
};

}  // namespace flashloss::cpu::CPU_CAPABILITY
