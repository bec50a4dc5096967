// Writes to the block of counters that obsrt/record/arena.py maps and describes.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <span>

#include "own.h"

namespace obsrt {

// A part of an arena that is mapped as it fills. obsrt/record/regions.py does the same.
class Region {
 public:
  static constexpr int64_t kChunk = 1 << 20;

  // Null past its end, or if the process has no address space left.
  char* at(int64_t offset);

  bool write(int64_t offset, std::string_view text);

 private:
  char* after(char* chunk) const;

  int64_t count_, is_shared_;
  char* chunks_[64];
};

// obsrt/record/stack_buffer.py describes it.
struct StackBuffer {
  std::atomic<int64_t> asked, written;
  struct Page {
    std::atomic<int64_t> answers, at, used;
    char text[1 << 20];
  } pages[2];
};

// It lies over the block itself.
class Arena {
 public:
  // Returns the row's first counter, which with no room is a spare one. `name` is its table and
  // key, in JSON.
  int64_t append(std::string_view name, int64_t words);

  template <class Row>
  Row* add_row(std::string_view table, std::string_view key = "") {
    const int64_t first = append(own::join("\"", table, "\",[", key, "]"), sizeof(Row) / 8);
    return reinterpret_cast<Row*>(values_.at(8 * first));
  }

  int64_t round() const { return round_.load(std::memory_order_relaxed); }
  int64_t turn() const { return turn_.load(std::memory_order_relaxed); }
  int64_t step() const { return step_.load(std::memory_order_relaxed); }
  void begin_turn() { turn_.store(turn() + 1, std::memory_order_relaxed); }
  void end_step() { ++step_, ++round_, ++turn_; }

  static constexpr int kStepSlots = 1024, kStepWords = 104;

  // Each store is a release, so that none is seen before the stamp is cleared.
  void add_step(std::span<const int64_t> words);

  struct Trace {
    std::atomic<int64_t> asked, steps, begun, done, used, dropped;
  };
  Trace& trace() { return trace_; }
  StackBuffer& stacks() { return stacks_; }

  // One thread at a time.
  void add_event(std::string_view line);

 private:
  static constexpr int64_t kDroppedRows = 24, kOtherOps = 32;

  Region keys_, values_, events_;
  char rest_of_page_[(1 << 16) - 3 * sizeof(Region)];
  std::atomic<int64_t> keys_used_;
  std::atomic<int64_t> values_used_, op_cost_, round_, turn_, step_, waiting_since_, unused_;
  Trace trace_;
  alignas(128) std::atomic<int64_t> steps_[1 + kStepSlots][kStepWords];
  StackBuffer stacks_;
};

}  // namespace obsrt
