// The C interface that obsrt/agent/probe/frames.py uses. It builds on its own, as its tests do.
#include "frames.h"

#include "export.h"
#include "stacks.h"

using namespace obsrt::frames;

// Writes the code and position of up to `most` of the caller's frames, and returns their number.
// No `candidate` can make it fault. Without one, it reads as the probe does.
OBSRT_EXPORT int obsrt_try_frames(const Layout* candidate, Address* words, int most) {
  int count = 0;
  auto write = [&](Address code, Address position) {
    *words++ = code;
    *words++ = position;
    return ++count == most;
  };
  candidate ? walk<ByCopy>(innermost<ByCopy>(this_thread(), *candidate), write, *candidate)
            : walk(innermost(), write);
  return count;
}

OBSRT_EXPORT void obsrt_use_frames(const Layout* checked) { layout = *checked; }

// Copies go through this pipe from now on, or with -1 no longer.
OBSRT_EXPORT void obsrt_copy_through(int read_end, int write_end) {
  pipe_ends[0] = read_end, pipe_ends[1] = write_end;
}

OBSRT_EXPORT bool obsrt_try_copying() {
  const Address word = 1;
  return are_copyable = are_readable() && ByCopy::read(reinterpret_cast<Address>(&word));
}

// A thread's stack as JSON, innermost first: each frame's file, function, line and first local.
OBSRT_EXPORT const char* obsrt_describe_stack(Address thread) {
  static thread_local obsrt::own::String json;
  json = "[";
  obsrt::stacks::Reader reader;
  for (const auto& frame : reader.read(thread)) {
    json +=
        obsrt::own::join(json.size() > 1 ? ",[" : "[", frame.code->file, ",", frame.code->function,
                         ",", frame.line(), ",", frame.first_local(), "]");
  }
  return (json += "]").c_str();
}
