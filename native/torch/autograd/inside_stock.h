#pragma once

#include <utility>

namespace flashloss::autograd {

// While one of these lives, the override leaves this thread's calls to stock, and counts none.
class InsideStock {
 public:
  InsideStock() : was_set_(std::exchange(is_set_, true)) {}
  InsideStock(const InsideStock&) = delete;
  ~InsideStock() { is_set_ = was_set_; }

  static bool is_set() { return is_set_; }

 private:
  static inline thread_local bool is_set_ = false;
  const bool was_set_;
};

}  // namespace flashloss::autograd
