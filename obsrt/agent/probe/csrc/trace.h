// Writes the events of the steps that the hub has asked for. `TraceEvent` in obsrt/record/arena.py
// describes them.
#pragma once

#include "modules.h"

namespace obsrt::trace {

bool is_due(Arena& arena);

// Between steps, of which `ended` have just ended. Begins, counts down or ends a trace.
[[gnu::cold]] void advance(Arena& arena, int ended);

// Of something on this thread that began at the tick `start`, and ended at `end`.
[[gnu::cold]] void write(Thread& thread, std::string_view kind, std::string_view name,
                         int64_t start, const Module* module, int64_t end = ticks());

// For a part of the op that is running, or for something between ops.
[[gnu::always_inline]] inline void note(Thread& thread, Activity kind, int64_t start,
                                        int64_t end = 0) {
  if (!session.is_tracing) [[likely]]
    return;
  const Operator* op = thread.running;
  write(thread, kActivityNames[kind], op && kind != kInObsrt ? op->name : kActivityNames[kind],
        start, op ? thread.detail.last_module : nullptr, end ? end : ticks());
}

}  // namespace obsrt::trace
