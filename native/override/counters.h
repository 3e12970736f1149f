// What flashloss.stats() reports.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>

namespace flashloss::override {

class Counter {
 public:
  void count_fused() { fused_.fetch_add(1, std::memory_order_relaxed); }
  void count_fallback(const char* reason);
  void reset();
  std::string json();

 private:
  std::atomic<int64_t> fused_ = 0;
  std::mutex mutex_;
  std::map<std::string, int64_t> fallbacks_;
};

// Called only while the library loads.
Counter& counter_for(const char* operator_name);

}  // namespace flashloss::override
