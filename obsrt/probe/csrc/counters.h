// Per-thread latency histograms. The owning thread writes them, and any process may read them.
// Nothing here is ever freed, so an op in flight cannot outlive what it writes to.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "arena.h"
#include "labels.h"

namespace obsrt {

constexpr int kBuckets = 16;  // the last is +Inf

using Counter = std::atomic<uint64_t>;

// With one writer it needs no lock. It is one instruction, since the arena may be renewed between
// any two.
inline void bump(Counter& counter, uint64_t by = 1) {
#if defined(__x86_64__)
  asm("addq %1, %0" : "+m"(counter) : "er"(by));
#else
  counter.fetch_add(by, std::memory_order_relaxed);
#endif
}

// Upper bounds in ticks. Unused ones hold INT64_MAX, which ends the search.
inline std::atomic<int64_t> bucket_bounds[kBuckets];

struct Cell {
  Counter ticks, errors, buckets[kBuckets];

  void observe(int64_t elapsed) {
    if (elapsed < 0) [[unlikely]] {
      elapsed = 0;  // the thread moved to a core whose counter lags
    }
    int bucket = 0;
    while (elapsed > bucket_bounds[bucket].load(std::memory_order_relaxed)) ++bucket;
    bump(buckets[bucket]);
    bump(ticks, elapsed);
  }
};

// One thread's cells. When the thread ends, the next new thread adds to the same block: no count
// is lost, and memory follows the number of threads alive at once.
class Counters {
 public:
  Cell& cell(int op, int device) {
    Cell** row = rows_[device];
    Cell* found = row ? row[op] : nullptr;
    return found ? *found : add_cell(op, device);
  }

  // Counts down the ops on accelerators. True when the next should be timed on its device.
  bool sample_is_due() {
    const int64_t left = until_sample.load(std::memory_order_relaxed) - 1;
    until_sample.store(left, std::memory_order_relaxed);
    return left <= 0;
  }
  mutable std::atomic<int64_t> until_sample = 0;  // a new session resets it

  static Counters* claim() {
    for (Counters* block = first_.load(); block; block = block->next_) {
      if (!block->taken_.exchange(true)) return block;
    }
    auto* block = new Counters;
    block->next_ = first_.load();
    while (!first_.compare_exchange_weak(block->next_, block)) {
    }
    return block;
  }

  void release() { taken_.store(false); }

  template <class Visit>
  static void for_each(Visit visit) {
    for (const Counters* block = first_.load(); block; block = block->next_) visit(*block);
  }

 private:
  [[gnu::cold, gnu::noinline]] Cell& add_cell(int op, int device) {
    Cell**& row = rows_[device];
    if (!row) row = new Cell*[kOpSlots]();
    const std::string key =
        std::string("[\"") + op_names.name(op) + "\",\"" + device_names.name(device) + "\"]";
    std::lock_guard lock(labels_mutex);
    Cell* made = arena.add_row<Cell>("ops", key);
    return *(row[op] = made ? made : &discarded_);
  }

  Cell** rows_[kDeviceSlots] = {};
  std::atomic<bool> taken_ = true;
  Counters* next_ = nullptr;
  Cell discarded_ = {};
  static inline std::atomic<Counters*> first_ = nullptr;
};

}  // namespace obsrt
