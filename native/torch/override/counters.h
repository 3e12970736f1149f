// What flashloss.stats() reports.
#pragma once

#include <atomic>
#include <string>
#include <tuple>
#include <vector>

namespace flashloss::override {

// Three columns: an operator, the reason of a fallback or "" for fused calls, and a count.
using Report = std::tuple<std::vector<std::string>, std::vector<std::string>, std::vector<int64_t>>;

// It takes no lock, which a fork could leave held.
class Counter {
 public:
  void count_fused() { fused_.fetch_add(1, std::memory_order_relaxed); }
  void count_fallback(const char* reason);
  void reset();
  void report(const std::string& name, Report& report) const;

 private:
  struct Fallback {
    std::atomic<const char*> reason = nullptr;
    std::atomic<int64_t> count = 0;
  };

  std::atomic<int64_t> fused_ = 0;
  Fallback fallbacks_[32];  // more than there are reasons
};

// Called only while the library loads.
Counter& counter_for(const char* operator_name);

}  // namespace flashloss::override
