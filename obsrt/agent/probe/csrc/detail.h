// A few steps are looked at op by op: to name the modules, to learn whose each part of the backward
// pass is, to time the phases on the device, and for a trace.
#pragma once

#include "thread.h"

namespace obsrt::detail {

void turn(Thread& thread, bool on);
void decide(Thread& thread);  // at the start of a step
bool attend(Thread& thread);  // at an op that has taken the detour; true if it is to be looked at

// The module that this thread is calling, which gets its name now if it has none.
Module* current_module(Thread& thread);

// A thread numbers the nodes that it makes.
inline uint64_t node_key(uint64_t thread, uint64_t sequence) { return thread << 44 ^ sequence; }

// What Python needs to record an event at the end of a phase. False if it need not be called.
bool count_mark(Detail& detail);
Phase phase_on_device(const Thread& thread);

// After a compiled region, which Python has entered.
void region(Thread& thread, const Operator& op, int device) noexcept;

// Around a backward pass. PyTorch hands the callback on to the threads that work for this one.
class Pass {
 public:
  Pass();
  ~Pass();
  Pass(const Pass&) = delete;

 private:
  const uint64_t callback_;
  const int64_t start_ = ticks();
};

}  // namespace obsrt::detail
