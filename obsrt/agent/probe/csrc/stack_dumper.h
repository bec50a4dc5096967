// The thread that writes down where the process's other threads are, for the hub to read even when
// they hang or the process is stopped. It never takes the GIL.
#pragma once

namespace obsrt::stack_dumper {

// Any thread may call this. A fork ends the dumper, as it does the sampler, and this restarts
// it.
void resume();

}  // namespace obsrt::stack_dumper
