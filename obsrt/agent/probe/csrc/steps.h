// The marks of steps and phases, and the record of each step. The hooks call these as built-in
// functions, since they run cold, where each line of Python costs microseconds.
#pragma once

namespace obsrt::steps {

// For a new session, or a forked child.
void begin_afresh();

}  // namespace obsrt::steps
