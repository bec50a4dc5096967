// Divides a thread's time, exactly, by phase and by activity.
//
// The hooks mark the loader, the backward pass and the optimizer. Nothing marks the forward pass,
// so it is taken out of `other` and `optimizer` (which may call a closure) by the sampler's counts.
#pragma once

#include "trace.h"

namespace obsrt::timeline {

// Books the time since the last call to the thread's phase.
void settle(Thread& thread);

void switch_to(Thread& thread, Phase phase);

// Moves the step's times to `words`, and adds them to the session's.
void close_step(Thread& thread, int64_t (&words)[kPhases][kActivities]);

// For a collective, a collection, the compiler or obsrt, inside which anything else may happen.
// `in_op` says that an op's clock is running.
void enter(Thread& thread, Activity activity, bool in_op);

inline void enter(Thread& thread, Activity activity) { enter(thread, activity, thread.running); }

void leave(Thread& thread, Activity activity);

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
