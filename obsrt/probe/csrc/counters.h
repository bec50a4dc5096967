// Per-thread latency histograms. The owning thread writes them and any thread may read them.
// Nothing here is ever freed, so an op in flight cannot outlive what it writes to.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

namespace obsrt {

// obsrt/snapshot.py states the same limits for the Python probe and the manual.
constexpr int kBuckets = 16;      // the last is +Inf
constexpr int kOpSlots = 1024;    // slot 0 is `other`
constexpr int kDeviceSlots = 64;  // slot 0 is `other`, slot 1 is the CPU
constexpr int kCpuSlot = 1;

using Counter = std::atomic<uint64_t>;

// With one writer, a load and a store are exact and need no locked instruction.
inline void bump(Counter& counter, uint64_t by = 1) {
  counter.store(counter.load(std::memory_order_relaxed) + by, std::memory_order_relaxed);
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
    Cell* row = rows_[device].load(std::memory_order_relaxed);
    if (!row) [[unlikely]] {
      // Slots are handed out in order of first use, so only the first pages are ever touched.
      row = static_cast<Cell*>(std::calloc(kOpSlots, sizeof(Cell)));
      if (!row) return discarded_;
      rows_[device].store(row, std::memory_order_release);
    }
    return row[op];
  }

  // Counts down the ops on accelerators. True when the next should be timed on its device.
  bool sample_is_due() {
    const int64_t left = until_sample.load(std::memory_order_relaxed) - 1;
    until_sample.store(left, std::memory_order_relaxed);
    return left <= 0;
  }
  mutable std::atomic<int64_t> until_sample = 0;  // a new session resets it

  const Cell* row(int device) const { return rows_[device].load(std::memory_order_acquire); }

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
  std::atomic<Cell*> rows_[kDeviceSlots] = {};
  std::atomic<bool> taken_ = true;
  Counters* next_ = nullptr;
  Cell discarded_ = {};
  static inline std::atomic<Counters*> first_ = nullptr;
};

}  // namespace obsrt
