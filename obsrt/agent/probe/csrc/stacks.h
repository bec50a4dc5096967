// Reads any thread's stack as files, functions and lines, while that thread goes on running.
//
// Its frames, and the code that they run, can be freed at any moment. So all is read through copies
// that cannot fault, no reference is taken, and a stack that does not hold together is dropped.
#pragma once

#include <bit>
#include <cstdio>
#include <memory>

#include "frames.h"
#include "own.h"

namespace obsrt::stacks {

using frames::Address;
using frames::ByCopy;

inline uint64_t mix(uint64_t hash, uint64_t word) {
  return (std::rotl(hash, 29) ^ word) * 0x9E3779B97F4A7C15;
}

struct Code {
  own::String file, function;  // as JSON
  own::String lines;           // Python's own table
  int first_line;
  uint64_t hash = 0;  // of the two names, and so the same in every process

  // Zero where the instruction has none.
  int line_at(int64_t offset) const {
    const auto* at = reinterpret_cast<const uint8_t*>(lines.data());
    const auto* const end = at + lines.size();
    int line = first_line;
    if (frames::layout.position_bytes == 4) {  // pairs of a length and a step
      for (; at + 1 < end; at += 2) {
        const int step = static_cast<int8_t>(at[1]);
        if (step != -128) line += step;
        if ((offset -= at[0]) < 0) return step == -128 ? 0 : line;
      }
      return 0;
    }
    while (at < end) {  // entries that begin with their form and their length
      const int form = *at >> 3 & 15, length = (*at & 7) + 1;
      uint32_t number = 0;
      for (int i = 0; (form == 13 || form == 14) && i < 5 && at + i + 1 < end; ++i) {
        number |= (at[i + 1] & 63u) << 6 * i;
        if (!(at[i + 1] & 64)) break;
      }
      line += form == 11 || form == 12 ? form - 10 : number & 1 ? -int(number >> 1) : number >> 1;
      if ((offset -= 2 * length) < 0) return form == 15 ? 0 : line;
      for (++at; at < end && !(*at & 128);) ++at;
    }
    return 0;
  }
};

struct Frame {
  Address address, code_address;
  std::shared_ptr<const Code> code;
  int64_t offset;  // of its instruction, in bytes

  int line() const { return code->line_at(offset); }
  Address first_local() const {
    return ByCopy::read(address + frames::layout.locals) & ~frames::kTags;
  }
};

// Not for two threads at once.
class Reader {
 public:
  static constexpr size_t kMaxDepth = 2048;

  // Innermost first. Empty if the stack is torn, or deeper than kMaxDepth.
  const own::Vector<Frame>& read(Address thread) {
    const frames::Layout& in = frames::layout;
    stack_.clear();
    Address frame = frames::innermost<ByCopy>(thread);
    for (size_t depth = 0; frame && depth < kMaxDepth; ++depth) {
      char fields[kFieldBytes], code[kFieldBytes];
      if (!ByCopy::copy(fields, frame, std::max(in.position, in.previous) + 8)) break;
      const Address at = field(fields, in.code) & ~frames::kTags;
      // Where C calls Python there is a frame with no code.
      if (at != reinterpret_cast<Address>(&_Py_NoneStruct)) {
        if (!ByCopy::copy(code, at, in.lines + 8) || field(code, kType) != Address(in.code_type))
          break;
        const Address position = field(fields, in.position);
        const bool is_index = in.position_bytes == 4;
        const int64_t offset = is_index ? 2 * int32_t(position) : position - at - in.instructions;
        if (offset < -2 || (!is_index && offset > 2 * int64_t(field(code, kSize)))) break;
        auto described = describe(at, code);
        if (!described) break;
        if (described->file != R"("<shim>")" && described->first_line) {
          stack_.push_back({frame, at, std::move(described), std::max<int64_t>(offset, 0)});
        }
      }
      frame = field(fields, in.previous);
    }
    if (frame) stack_.clear();
    return stack_;
  }

 private:
  static constexpr int kType = 8, kSize = 16, kData = 32, kFieldBytes = 256;
  static constexpr size_t kMaxCodes = 4096, kMaxCharacters = 4096, kMaxTableBytes = 1 << 22;

  static Address field(const char* object, int64_t offset) {
    return frames::InPlace::read(reinterpret_cast<Address>(object + offset));
  }

  std::shared_ptr<const Code> describe(Address at, const char* code) {
    const frames::Layout& in = frames::layout;
    const Address file = field(code, in.file), name = field(code, in.name),
                  lines = field(code, in.lines);
    const int first_line = field(code, in.first_line);
    // Other code may take the address of code that has gone, but hardly with all of its parts.
    const uint64_t key = mix(mix(mix(mix(mix(0, at), file), name), lines), first_line);
    if (const auto known = codes_.find(key); known != codes_.end()) return known->second;
    Code made{text(file), text(name), "", first_line};
    const size_t bytes = ByCopy::read(lines + kSize);
    if (made.file.empty() || made.function.empty() || bytes > kMaxTableBytes) return nullptr;
    made.lines.resize(bytes);
    char again[kFieldBytes];
    if (!ByCopy::copy(made.lines.data(), lines + kData, bytes) ||
        !ByCopy::copy(again, at, in.lines + 8) || field(again, in.lines) != lines) {
      return nullptr;
    }
    made.hash = std::hash<std::string_view>()(made.file + made.function);
    if (codes_.size() >= kMaxCodes) codes_.clear();
    return codes_[key] = std::allocate_shared<Code>(own::Allocator<Code>(), std::move(made));
  }

  // As JSON. Empty if that is no string.
  static own::String text(Address string) {
    const size_t length = ByCopy::read(string + kSize);
    const Address state = ByCopy::read(string + kData);
    const size_t width = state >> 2 & 7;
    const bool is_compact = state & 32, is_ascii = state & 64;
    if (!is_compact || length > kMaxCharacters || !std::has_single_bit(width)) return "";
    own::String raw(length * width, 0), json = "\"";
    const Address data = string + (is_ascii ? frames::layout.ascii : frames::layout.wide);
    if (!ByCopy::copy(raw.data(), data, raw.size())) return "";
    for (size_t i = 0; i < length; ++i) {
      uint32_t c = 0;
      std::memcpy(&c, raw.data() + i * width, width);
      char escaped[16] = {char(c)};
      if (c > 0xFFFF) {
        std::snprintf(escaped, 16, "\\u%04x\\u%04x", 0xD7C0 + (c >> 10 & 0x7FF),
                      0xDC00 + (c & 0x3FF));
      } else if (c < ' ' || c > '~' || c == '"' || c == '\\') {
        std::snprintf(escaped, 16, "\\u%04x", c);
      }
      json += escaped;
    }
    return json + '"';
  }

  own::Vector<Frame> stack_;
  own::Map<uint64_t, std::shared_ptr<const Code>> codes_;
};

}  // namespace obsrt::stacks
