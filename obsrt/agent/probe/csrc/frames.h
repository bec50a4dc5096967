// Reads Python's frames, with neither the GIL nor Python's headers. It needs nothing of torch.
//
// While a thread is inside an op its own frames stand still, so they are read in place.
// obsrt/agent/probe/frames.py has the offsets of each version, and checks them before they are
// used.
#pragma once

#include <cstdint>
#include <cstring>

#include "python.h"

namespace obsrt::frames {

struct Layout {
  int64_t thread_frame, inner_frame, previous, code, position, position_bytes, locals;
  // Found at start-up. The rest are offsets in a code object, and of a string's characters.
  int64_t code_type, file, name, lines, first_line, instructions, ascii, wide;
};

// Set once, before any kernel is registered. All zero if the interpreter is not known.
inline Layout layout = {};
inline bool are_readable() { return layout.position_bytes; }

using Address = uint64_t;

struct InPlace {
  [[gnu::always_inline]] static Address read(Address at) {
    Address word;
    std::memcpy(&word, reinterpret_cast<void*>(at), sizeof word);
    return word;
  }
};

bool are_copyable();  // other threads' frames

// For memory that may not be there. It reads as zero if so.
struct ByCopy {
  static bool copy(void* to, Address from, size_t bytes);

  static Address read(Address at);
};

constexpr Address kTags = 7;  // of a reference, from 3.14

inline Address this_thread() { return reinterpret_cast<Address>(PyGILState_GetThisThreadState()); }

// A thread's innermost frame, or zero.
template <class Memory = InPlace>
[[gnu::always_inline]] inline Address innermost(Address thread = this_thread(),
                                                const Layout& in = layout) {
  const Address found = thread ? Memory::read(thread + in.thread_frame) : 0;
  return found && in.inner_frame >= 0 ? Memory::read(found + in.inner_frame) : found;
}

// Calls `visit(code, position)` from `frame` outwards, until it returns true. True if it did.
template <class Memory = InPlace, class Visit>
[[gnu::always_inline]] inline bool walk(Address frame, Visit visit, const Layout& in = layout) {
  const Address mask = in.position_bytes == 4 ? UINT32_MAX : UINT64_MAX;
  for (; frame; frame = Memory::read(frame + in.previous)) {
    if (visit(Memory::read(frame + in.code) & ~kTags, Memory::read(frame + in.position) & mask)) {
      return true;
    }
  }
  return false;
}

// Calls `visit(code, address of its locals)` for the calling thread's frames, until it returns
// true.
template <class Visit>
void walk_frames(Visit visit) {
  const auto none = reinterpret_cast<Address>(&_Py_NoneStruct);
  for (Address frame = innermost(); frame; frame = InPlace::read(frame + layout.previous)) {
    const Address code = InPlace::read(frame + layout.code) & ~kTags;
    if (code != none && visit(code, frame + layout.locals)) return;
  }
}

}  // namespace obsrt::frames
