// Calls, violations, and the controls that tests reach them by.
#include "state.h"

#include <algorithm>
#include <sstream>

namespace standin {
namespace {

thread_local const char* calling;
thread_local std::string reply;

// It gives up in the end, so that a test whose own thread is stuck behind the call fails and does not hang.
void block_if_asked(const char* name, Lock& lock) {
  const auto free = [setting = std::string("block_") + name] { return !state().settings[setting]; };
  if (free()) return;
  ++state().gauges["blocked_calls"];
  if (!state().changed.wait_for(lock, std::chrono::seconds(20), free)) violate("blocked for too long");
  --state().gauges["blocked_calls"];
}

// A program that a test starts gets its settings as "name=value name=value".
State* first_state() {
  auto* made = new State;
  const char* given = getenv("STANDIN_SETTINGS");
  std::istringstream text(given ? given : "");
  for (std::string name; std::getline(text >> std::ws, name, '=');) text >> made->settings[name];
  return made;
}

}  // namespace

State& state() {
  static auto* only = first_state();  // Streams may outlive static destructors.
  return *only;
}

int call(const char* name, const std::function<void(Lock&)>& body) {
  Lock lock(state().mutex);
  ++state().calls[calling = name];
  block_if_asked(name, lock);
  try {
    if (spend(name)) throw Failure{kDriverFault, "injected refusal"};
    body(lock);
    return 0;
  } catch (const Failure& failure) {
    recent_error() = "stand-in: " + failure.text;
    return failure.code;
  }
}

void violate(const char* rule) { state().violations += std::string(rule) + " (" + calling + ")\n"; }

void insist(bool kept, const char* rule, int code) {
  if (kept) return;
  violate(rule);
  throw Failure{code, rule};
}

bool spend(const char* setting) {
  auto found = state().settings.find(setting);
  return found != state().settings.end() && found->second > 0 && found->second--;
}

std::string& recent_error() {
  thread_local std::string text;
  return text;
}

EXPORT void standin_set(const char* name, int64_t value) {
  Lock lock(state().mutex);
  state().settings[name] = value;
  state().changed.notify_all();
}

EXPORT void standin_clear_settings() {
  Lock lock(state().mutex);
  state().settings.clear();
  std::fill_n(state().faults, 2 * kDevices, 0);
  state().changed.notify_all();
}

EXPORT int64_t standin_gauge(const char* name) {
  Lock lock(state().mutex);
  return state().gauges[name];
}

EXPORT void standin_restart_peak() {
  Lock lock(state().mutex);
  state().gauges["peak_pinned_nbytes"] = state().gauges["pinned_nbytes"];
}

EXPORT const char* standin_take_calls() {
  Lock lock(state().mutex);
  reply.clear();
  for (auto& [name, count] : state().calls) reply += name + " " + std::to_string(count) + "\n";
  state().calls.clear();
  return reply.c_str();
}

EXPORT const char* standin_take_violations() {
  Lock lock(state().mutex);
  reply = std::move(state().violations);
  state().violations.clear();
  return reply.c_str();
}

}  // namespace standin
