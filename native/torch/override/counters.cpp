#include "override/counters.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cstring>
#include <map>

#include "generated/Operators.h"

namespace flashloss::override {
namespace {

std::map<std::string, Counter>& counters() {
  static auto& by_operator = *new std::map<std::string, Counter>;
  return by_operator;
}

// A tracer only records the call. What becomes of it is counted where it runs.
bool is_tracing() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Key = c10::impl::TorchDispatchModeKey;
  return Modes::get_mode(Key::FAKE) || Modes::get_mode(Key::PROXY) ||
         c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
}

}  // namespace

void Counter::count_fallback(const char* reason) {
  if (is_tracing()) return;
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

void Counter::report(const std::string& name, Report& report) const {
  auto& [names, reasons, counts] = report;
  const auto add = [&](const char* reason, int64_t count) {
    names.push_back(name);
    reasons.emplace_back(reason);
    counts.push_back(count);
  };
  add("", fused_);
  for (const Fallback& fallback : fallbacks_) {
    if (const int64_t count = fallback.count) add(fallback.reason, count);
  }
}

Counter& counter_for(const char* operator_name) { return counters()[operator_name]; }

Report stats() {
  Report report;
  for (const auto& [name, counter] : counters()) counter.report(name, report);
  return report;
}

void reset_stats() {
  for (auto& [name, counter] : counters()) counter.reset();
}

}  // namespace flashloss::override
