// Writes to the block that obsrt/record/arena.py maps. The build makes shared_layout.h from
// obsrt/base/shared_layout.py.
#pragma once

#include <span>

#include "own.h"
#include "shared_layout.h"

namespace obsrt {

// It lies over the block itself.
class Arena : public shared::Block {
 public:
  // Returns the row's first counter, which with no room is a spare one. `name` is its table and
  // key, in JSON.
  int64_t append(std::string_view name, int64_t words);

  template <class Row>
  Row* add_row(std::string_view table, std::string_view key = "") {
    return static_cast<Row*>(add_row(table, key, sizeof(Row) / 8));
  }

  int64_t round() const { return header.round.load(std::memory_order_relaxed); }
  int64_t turn() const { return header.turn.load(std::memory_order_relaxed); }
  int64_t step() const { return header.step.load(std::memory_order_relaxed); }
  void begin_turn() { header.turn.store(turn() + 1, std::memory_order_relaxed); }
  void end_step() { ++header.step, ++header.round, ++header.turn; }

  void add_step(std::span<const int64_t> words);
  void add_event(std::string_view line);  // one thread at a time

 private:
  void* add_row(std::string_view table, std::string_view key, int64_t words);
};

}  // namespace obsrt
