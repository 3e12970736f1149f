#pragma once

#include <ATen/Parallel.h>

#include <numeric>
#include <vector>

#include "core/base/portability.h"

namespace flashloss::cpu::CPU_CAPABILITY {

// Elements that are worth a thread.
inline constexpr int64_t kPieceElements = 16384;

// Sums part(begin, end) over pieces of [0, count). The pieces do not depend on the number of
// threads, and so neither do the sum's bits.
template <class Part>
auto parallel_sum(int64_t count, int64_t piece, const Part& part) {
  using Sum = decltype(part(0, 0));
  std::vector<Sum> sums(core::divide_up(count, piece));
  at::parallel_for(0, std::ssize(sums), 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i)
      sums[i] = part(i * piece, std::min(count, (i + 1) * piece));
  });
  return std::accumulate(sums.begin(), sums.end(), Sum{});
}

// Sums term(i) over [i, end), in short runs, which bounds the rounding error.
template <class Term>
auto sum_of_terms(int64_t i, int64_t end, const Term& term) {
  constexpr int64_t kRun = 128;
  decltype(term(0)) sum{};
  while (i < end) {
    decltype(sum) run{};
    for (const int64_t stop = std::min(i + kRun, end); i < stop; ++i) run = run + term(i);
    sum = sum + run;
  }
  return sum;
}

template <class Term>
auto parallel_sum_of_terms(int64_t count, const Term& term, int64_t piece = kPieceElements) {
  return parallel_sum(count, piece,
                      [&](int64_t begin, int64_t end) { return sum_of_terms(begin, end, term); });
}

}  // namespace flashloss::cpu::CPU_CAPABILITY
