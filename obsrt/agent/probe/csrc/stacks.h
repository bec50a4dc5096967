// Reads any thread's stack as files, functions and lines, while that thread goes on running.
//
// Its frames, and the code that they run, can be freed at any moment. So all is read through copies
// that cannot fault, no reference is taken, and a stack that does not hold together is dropped.
#pragma once

#include <bit>
#include <memory>

#include "frames.h"
#include "own.h"

namespace obsrt {

inline uint64_t mix(uint64_t hash, uint64_t word) {
  return (std::rotl(hash, 29) ^ word) * 0x9E3779B97F4A7C15;
}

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
