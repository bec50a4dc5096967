// Divides a thread's time, exactly, by phase and by activity.
//
// The hooks mark the loader, the backward pass and the optimizer. Nothing marks the forward pass,
// so it is taken out of `other` and `optimizer` (which may call a closure) by the sampler's counts.
#pragma once

#include "trace.h"

namespace obsrt::timeline {

inline int64_t besides_ops(const Totals& totals) {
  return totals[kCopyNs] + totals[kSyncNs] + totals[kCollectiveNs] + totals[kGcNs] +
         totals[kCompileNs] + totals[kObsrtNs];
}

inline Totals since(const Totals& before, Totals now) {
  for (int i = 0; i < kTotals; ++i) now[i] -= before[i];
  return now;
}

// Books the time since the last call to the thread's phase.
inline void settle(Thread& thread) {
  Timeline& line = thread.timeline;
  const int64_t now = ticks(),
                elapsed = session.clock.to_ns(now - std::exchange(line.settled_at, now));
  const Totals totals = thread.read_totals(),
               new_ones = since(std::exchange(line.settled, totals), totals);
  if (!thread.is_in_step) return;
  const int64_t in_ops = std::max<int64_t>(new_ones[kOpNs] - new_ones[kNestedNs], 0);
  // The threads of several devices can be busy for longer than their caller has waited.
  const int64_t busy = in_ops + besides_ops(new_ones);
  const double scale = busy > elapsed ? double(elapsed) / busy : 1;
  int64_t* ns = line.ns[thread.phase];
  ns[kInOps] += in_ops * scale;
  ns[kInCopies] += new_ones[kCopyNs] * scale;
  ns[kInSyncs] += new_ones[kSyncNs] * scale;
  ns[kInCollectives] += new_ones[kCollectiveNs] * scale;
  ns[kInGc] += new_ones[kGcNs] * scale;
  ns[kInCompiler] += new_ones[kCompileNs] * scale;
  line.ns[kOther][kInObsrt] += new_ones[kObsrtNs] * scale;
  ns[thread.phase == kData ? kInLoader : kInPython] += std::max<int64_t>(elapsed - busy, 0);
}

inline void switch_to(Thread& thread, Phase phase) {
  settle(thread);
  const int64_t start = std::exchange(thread.timeline.phase_start, thread.timeline.settled_at);
  if (trace::is_on && thread.phase != kOther)
    trace::write(thread, "phase", kPhaseNames[thread.phase], start, nullptr);
  thread.phase = phase;
}

// The step's own samples decide. Those of the steps before count as half of one, for a step that is
// too short to have any.
inline double share_of_second(Timeline::Split& split, const Counter (&samples)[2],
                              double at_first) {
  constexpr double kRemembered = 500;
  double own[2];
  for (int i = 0; i < 2; ++i) {
    const int64_t now = samples[i].load(std::memory_order_relaxed);
    own[i] = now - std::exchange(split.seen[i], now);
  }
  const double earlier = split.lately[0] + split.lately[1];
  const double usual = earlier ? split.lately[1] / earlier : at_first;
  const double kept = earlier > kRemembered ? kRemembered / earlier : 1;
  for (int i = 0; i < 2; ++i) split.lately[i] = split.lately[i] * kept + own[i];
  return (own[1] + usual / 2) / (own[0] + own[1] + 0.5);
}

// Moves the step's times to `words`, and adds them to the session's.
inline void close_step(Thread& thread, int64_t (&words)[kPhases][kActivities]) {
  Timeline& line = thread.timeline;
  if (thread.waits[1].load(std::memory_order_relaxed)) {
    int64_t* ns = line.ns[kOther];
    ns[kInPython] -= ns[kInThreads] = ns[kInPython] * share_of_second(line.waits, thread.waits, 0);
  }
  for (const Phase phase : {kOther, kOptimizer}) {
    for (int activity = 0, which = phase == kOptimizer; activity < kInObsrt; ++activity) {
      int64_t& ns = line.ns[phase][activity];
      if (!ns) continue;
      const double at_first = phase == kOther && activity == kInOps;
      const int64_t forward = ns * share_of_second(line.splits[which][activity],
                                                   thread.samples[which][activity], at_first);
      line.ns[kForward][activity] += forward;
      ns -= forward;
    }
  }
  for (int phase = 0; phase < kPhases; ++phase) {
    for (int activity = 0; activity < kActivities; ++activity) {
      const int64_t ns = words[phase][activity] = std::exchange(line.ns[phase][activity], 0);
      if (!ns) continue;
      if (phase == kBackward) thread.backward_ns = thread.backward_ns + ns;
      Seconds*& row = thread.rows.times[phase][activity];
      if (!row) row = add_time_row(*thread.arena, phase, activity, true);
      bump(row->ns, ns);
    }
  }
}

// For a collective, a collection, the compiler or obsrt, inside which anything else may happen.
// `in_op` says that an op's clock is running.
inline void enter(Thread& thread, Activity activity, bool in_op) {
  thread.timeline.scopes.push_back({ticks(), thread.read_totals(), thread.activity, in_op});
  thread.activity = activity;
}

inline void enter(Thread& thread, Activity activity) { enter(thread, activity, thread.running); }

inline void leave(Thread& thread, Activity activity) {
  constexpr int64_t kWorthASpan = 100'000;  // of obsrt's own, in a trace
  auto& scopes = thread.timeline.scopes;
  if (scopes.empty() || thread.activity != activity) return;  // the session began inside it
  const Timeline::Scope scope = scopes.back();
  scopes.pop_back();
  const Totals inner = since(scope.totals, thread.read_totals());
  const int64_t nested = std::min(inner[kNestedNs], inner[kOpNs]);
  const int64_t own =
      std::max<int64_t>(ns_since(scope.start) - besides_ops(inner) - (inner[kOpNs] - nested), 0);
  bump(thread.totals[activity == kInGc         ? kGcNs
                     : activity == kInCompiler ? kCompileNs
                     : activity == kInObsrt    ? kObsrtNs
                                               : kCollectiveNs],
       own);
  // The compiler stands in for an op while it runs, but its time is in no op's.
  bump(thread.totals[kNestedNs], scope.in_op ? own : nested - inner[kNestedNs]);
  if (activity == kInObsrt && thread.is_current()) thread.add_overhead(own);
  thread.activity = scope.outer;
  if (activity != kInObsrt || own > kWorthASpan) trace::note(thread, activity, scope.start);
}

// Around obsrt's own work, which is on no line of the program's.
class Own {
 public:
  explicit Own(Thread& thread, bool in_op = false)
      : thread_(thread.activity == kInObsrt ? nullptr : &thread) {
    if (thread_) enter(thread, kInObsrt, in_op);
  }
  ~Own() {
    if (thread_) leave(*thread_, kInObsrt);
  }
  Own(const Own&) = delete;

 private:
  Thread* const thread_;
};

class Doing {
 public:
  Doing(Thread& thread, Activity activity) : thread_(thread), activity_(activity) {
    enter(thread, activity);
  }
  ~Doing() { leave(thread_, activity_); }
  Doing(const Doing&) = delete;

 private:
  Thread& thread_;
  const Activity activity_;
};

}  // namespace obsrt::timeline
