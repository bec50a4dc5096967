// Reads Python's frames, with neither the GIL nor Python's headers. It needs nothing of torch.
//
// While a thread is inside an op its own frames stand still, so they are read in place.
// obsrt/agent/probe/frames.py has the offsets of each version, and checks them before use.
#pragma once

#include <bit>
#include <cstring>
#include <memory>

#include "own.h"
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

// Calls `visit(code, address of its locals)` for this thread's frames, until it returns true.
template <class Visit>
void walk_frames(Visit visit) {
  const auto none = reinterpret_cast<Address>(&_Py_NoneStruct);
  for (Address frame = innermost(); frame; frame = InPlace::read(frame + layout.previous)) {
    const Address code = InPlace::read(frame + layout.code) & ~kTags;
    if (code != none && visit(code, frame + layout.locals)) return;
  }
}

}  // namespace obsrt::frames

namespace obsrt {

inline uint64_t mix(uint64_t hash, uint64_t word) {
  return (std::rotl(hash, 29) ^ word) * 0x9E3779B97F4A7C15;
}

// Reads any thread's stack as files, functions and lines, while that thread goes on running.
//
// Its frames, and the code that they run, can be freed at any moment. So all is read through copies
// that cannot fault, no reference is taken, and a stack that does not hold together is dropped.
namespace stacks {

using frames::Address;
using frames::ByCopy;

struct Code {
  own::String file, function;  // as JSON
  own::String lines;           // Python's own table
  int first_line;
  uint64_t hash = 0;  // of the two names, and so the same in every process

  // Zero where the instruction has none.
  int line_at(int64_t offset) const;
};

struct Frame {
  Address address, code_address;
  std::shared_ptr<const Code> code;
  int64_t offset;  // of its instruction, in bytes

  int line() const { return code->line_at(offset); }
  Address first_local() const;
};

// Not for two threads at once.
class Reader {
 public:
  static constexpr size_t kMaxDepth = 2048;

  // Innermost first. Empty if the stack is torn, or deeper than kMaxDepth.
  const own::Vector<Frame>& read(Address thread);

 private:
  std::shared_ptr<const Code> describe(Address at, const char* code);

  own::Vector<Frame> stack_;
  own::Map<uint64_t, std::shared_ptr<const Code>> codes_;
};

}  // namespace stacks
}  // namespace obsrt
