#include "override/counters.h"

#include "generated/Operators.h"

namespace flashloss::override {
namespace {

std::map<std::string, Counter>& counters() {
  static auto& by_operator = *new std::map<std::string, Counter>;
  return by_operator;
}

// The keys are our own words, and need no escaping.
template <class Map, class Format>
std::string json_object(Map& entries, Format format) {
  std::string text;
  for (auto& [key, value] : entries) {
    text += c10::str(text.empty() ? "" : ",", '"', key, "\":", format(value));
  }
  return "{" + text + "}";
}

}  // namespace

void Counter::count_fallback(const char* reason) {
  const std::lock_guard lock(mutex_);
  ++fallbacks_[reason];
}

void Counter::reset() {
  const std::lock_guard lock(mutex_);
  fused_ = 0;
  fallbacks_.clear();
}

std::string Counter::json() {
  const std::lock_guard lock(mutex_);
  return c10::str(R"({"fused":)", fused_.load(), R"(,"fallbacks":)",
                  json_object(fallbacks_, std::identity()), "}");
}

Counter& counter_for(const char* operator_name) { return counters()[operator_name]; }

std::string stats_json() { return json_object(counters(), std::mem_fn(&Counter::json)); }

void reset_stats() {
  for (auto& [name, counter] : counters()) counter.reset();
}

}  // namespace flashloss::override
