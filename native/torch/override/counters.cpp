#include "override/counters.h"

#include <cstring>
#include <map>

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
  for (Fallback& fallback : fallbacks_) {
    const char* taken = nullptr;
    if (fallback.reason.compare_exchange_strong(taken, reason) || std::strcmp(taken, reason) == 0) {
      ++fallback.count;
      return;
    }
  }
}

void Counter::reset() {
  fused_ = 0;
  for (Fallback& fallback : fallbacks_) fallback.count = 0;
}

std::string Counter::json() {
  std::map<std::string, int64_t> counts;
  for (const Fallback& fallback : fallbacks_) {
    if (const int64_t count = fallback.count) counts[fallback.reason.load()] = count;
  }
  return c10::str(R"({"fused":)", fused_.load(), R"(,"fallbacks":)",
                  json_object(counts, std::identity()), "}");
}

Counter& counter_for(const char* operator_name) { return counters()[operator_name]; }

std::string stats_json() { return json_object(counters(), std::mem_fn(&Counter::json)); }

void reset_stats() {
  for (auto& [name, counter] : counters()) counter.reset();
}

}  // namespace flashloss::override
