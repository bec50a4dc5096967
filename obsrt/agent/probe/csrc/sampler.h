// The thread that samples the program's stacks by wall time. It never takes the GIL.
#pragma once

namespace obsrt::sampler {

// Any thread may call these. A fork stops it too, so that it is never one of several threads that a
// child inherits from. The next op of either process starts it again.
void start();
void stop();

// Around a fork.
void hold();
void let_go();
void forget();  // in the child, what it has seen of the parent

}  // namespace obsrt::sampler
