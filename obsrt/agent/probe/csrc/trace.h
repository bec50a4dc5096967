// Writes the events of the steps that the hub has asked for. `TraceEvent` in obsrt/record/arena.py
// describes them.
#pragma once

#include "modules.h"

namespace obsrt::trace {

inline Relaxed<bool> is_on;
inline int64_t steps_left = 0;  // under the mutex

inline bool is_due(Arena& arena) {
  return is_on || arena.trace().asked.load(std::memory_order_relaxed) !=
                      arena.trace().begun.load(std::memory_order_relaxed);
}

// Between steps, of which `ended` have just ended. Begins, counts down or ends a trace.
[[gnu::cold]] inline void advance(Arena& arena, int ended) {
  std::lock_guard lock(shared.mutex);
  Arena::Trace& trace = arena.trace();
  if (const int64_t asked = trace.asked; asked != trace.begun) {
    if ((steps_left = trace.steps)) trace.used = trace.dropped = 0;
    trace.begun = asked;
    Thread::for_each([](Thread& each) { each.takes_detour = true; });
  } else {
    steps_left -= ended;
  }
  if (!(is_on = steps_left > 0)) trace.done = trace.begun.load();
}

// Of something on this thread that began at the tick `start`, and ended at `end`.
[[gnu::cold, gnu::noinline]] inline void write(Thread& thread, std::string_view kind,
                                               std::string_view name, int64_t start,
                                               const Module* module, int64_t end = ticks()) {
  const int64_t ns = session.clock.to_ns(end - start), before = ns_since(start);
  const int64_t began = steady_ns() - before;
  if (!thread.is_current()) return;
  std::lock_guard lock(shared.mutex);
  own::String place = R"("",0)";
  if (kind != "step" && kind != "phase" && kind != "obsrt" && !thread.arena->trace().dropped) {
    for (const stacks::Frame& frame : shared.reader.read(frames::this_thread())) {
      auto holds_it = [&](const std::string& each) { return frame.code->file.starts_with(each); };
      if (std::ranges::any_of(shared.own_directories, holds_it)) continue;
      place = own::join(frame.code->file, ",", frame.line());
      break;
    }
  }
  thread.arena->add_event(own::join("[", int64_t{thread.id}, ",\"", kind, "\",", own::quoted(name),
                                    ",", began, ",", ns, ",", module ? module->chain.c_str() : "[]",
                                    ",", place, "]\n"));
}

// For a part of the op that is running, or for something between ops.
[[gnu::always_inline]] inline void note(Thread& thread, Activity kind, int64_t start,
                                        int64_t end = 0) {
  if (!is_on) [[likely]]
    return;
  const Operator* op = thread.running;
  write(thread, kActivityNames[kind], op && kind != kInObsrt ? op->name : kActivityNames[kind],
        start, op ? thread.detail.last_module : nullptr, end ? end : ticks());
}

}  // namespace obsrt::trace
