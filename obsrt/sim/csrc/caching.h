// The books that CUDA's caching allocator would keep for one GPU. No bytes lie behind them.
//
// Memory is reserved in segments, which are cut into spans. A freed span joins its free neighbours
// and waits in a pool for the next request that it fits best. The caller does the locking.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <cstdlib>
#include <set>
#include <string>
#include <vector>

namespace obsrt::sim {

class CachingAllocator {
  struct Pool;

 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;
  enum class State { kUsed, kFree, kUnmapped };  // the last, only in an expandable segment

  struct Span {
    Pool* pool;
    int64_t address, size;
    State state = State::kUsed;
    Span *before = nullptr, *after = nullptr;
    int64_t requested = 0;

    int64_t end() const { return address + size; }
    bool is_split() const { return before || after; }
  };

  // What the driver is asked for when the cache cannot serve a request.
  static int64_t segment_size(int64_t bytes) {
    const int64_t size = round_up(bytes, kGrain);
    if (size <= kLargestSmall) return kSmallSegment;
    return size < kOwnSegment ? kLargeSegment : round_up(size, 2 * kMiB);
  }

  // Null if the request does not fit in `limit` reserved bytes, even with the cache released.
  Span* take(int64_t bytes, c10::StreamId stream, int64_t limit) {
    if (!configured_) configure();
    const int64_t size = round_up(bytes, kGrain);
    Pool& pool = pools_[stream ? 1 + (stream - 1) % kSideStreams : 0][size > kLargestSmall];
    pool.is_small = size <= kLargestSmall;
    Span* span = cached(pool, size);
    if (!span) span = reserve(pool, size, limit);
    if (!span) {
      ++stats_.num_alloc_retries;
      release_cache();
      span = reserve(pool, size, limit);
    }
    if (!span) {
      ++stats_.num_ooms;
      return nullptr;
    }
    unlist(span);
    span->state = State::kUsed;
    span->requested = bytes;
    const int64_t spare = span->size - size;
    if (pool.is_small || expandable_ ? spare > 0 : spare > kLargestSmall && size < oversize_) {
      put(cut(span, size), State::kFree);
    }
    count_use(*span, 1);
    count_splits(pool);
    return span;
  }

  void give_back(Span* span) {
    count_use(*span, -1);
    count_splits(*put(span, State::kFree)->pool);
  }

  // Returns to the driver each segment, or page of an expandable one, that holds nothing.
  void release_cache() {
    for (auto& of_stream : pools_) {
      for (Pool& pool : of_stream) {
        for (Span* span : std::vector(pool.free.begin(), pool.free.end())) {
          expandable_ ? unmap(span) : release(span);
        }
      }
    }
  }

  const Stats& stats() const { return stats_; }
  int64_t allocated() const { return stats_.allocated_bytes[0].current; }
  int64_t reserved() const { return stats_.reserved_bytes[0].current; }

  void reset_peaks() {
    for_each_stat([](auto& stat) { stat.reset_peak(); });
  }
  void reset_totals() {
    for_each_stat([](auto& stat) { stat.reset_accumulated(); });
    stats_.num_alloc_retries = stats_.num_ooms = 0;
    stats_.num_device_alloc = stats_.num_device_free = 0;
  }

 private:
  static constexpr int64_t kMiB = 1 << 20;
  static constexpr int64_t kGrain = 512, kLargestSmall = kMiB, kOwnSegment = 10 * kMiB;
  static constexpr int64_t kSmallSegment = 2 * kMiB, kLargeSegment = 20 * kMiB;
  static constexpr int kSideStreams = 32;  // torch.cuda.Stream() hands out this many, in turn

  struct BySize {
    using is_transparent = void;
    bool operator()(const Span* a, const Span* b) const {
      return a->size != b->size ? a->size < b->size : a->address < b->address;
    }
    bool operator()(const Span* span, int64_t size) const { return span->size < size; }
  };

  struct Pool {
    std::set<Span*, BySize> free;
    bool is_small = false;
    Span* first = nullptr;                        // of its expandable segment
    int64_t new_splits = 0, new_split_bytes = 0;  // since count_splits

    int64_t page() const { return is_small ? kSmallSegment : kLargeSegment; }
  };

  static int64_t round_up(int64_t bytes, int64_t unit) { return (bytes + unit - 1) / unit * unit; }

  // Read here, since PyTorch's own parser refuses CUDA's other options in a CPU build.
  void configure() {
    configured_ = true;
    const char* given = std::getenv("PYTORCH_CUDA_ALLOC_CONF");
    if (!given) given = std::getenv("PYTORCH_ALLOC_CONF");
    std::string options = given ? given : "";
    std::erase(options, ' ');
    expandable_ = options.find("expandable_segments:True") != options.npos;
    constexpr std::string_view key = "max_split_size_mb:";
    if (const size_t at = options.find(key); at != options.npos) {
      oversize_ = std::max(kLargeSegment, std::atoi(&options[at + key.size()]) * kMiB);
      stats_.max_split_size = oversize_;
    }
  }

  Span* cached(Pool& pool, int64_t size) const {
    auto best = pool.free.lower_bound(size);
    if (best == pool.free.end()) return nullptr;
    // A span that could grow into unmapped pages counts as that large.
    auto reach = [](const Span* span) {
      const bool can_grow = span->after && span->after->state == State::kUnmapped;
      return span->size + (can_grow ? span->after->size : 0);
    };
    while (expandable_ && std::next(best) != pool.free.end() &&
           reach(*std::next(best)) < reach(*best)) {
      ++best;
    }
    return (*best)->size < (size < oversize_ ? oversize_ : size + kLargeSegment) ? *best : nullptr;
  }

  // A free span of at least `size`, with new memory from the driver.
  Span* reserve(Pool& pool, int64_t size, int64_t limit) {
    if (expandable_) return expand(pool, size, limit);
    const int64_t bytes = segment_size(size);
    if (bytes > limit - reserved()) return nullptr;
    count_reserve(pool, bytes);
    next_address_ += bytes;
    return put(new Span{&pool, next_address_ - bytes, bytes}, State::kFree);
  }

  void release(Span* span) {
    if (span->is_split()) return;
    unlist(span);
    count_reserve(*span->pool, -span->size);
    delete span;
  }

  // Maps the missing pages of the lowest unused stretch that is long enough.
  Span* expand(Pool& pool, int64_t size, int64_t limit) {
    if (size > limit) return nullptr;
    if (!pool.first) pool.first = new Span{&pool, 0, INT64_MAX / 2, State::kUnmapped};
    Span* start = pool.first;
    for (Span* span = start; span->state == State::kUsed || span->end() - start->address < size;
         span = span->after) {
      if (span->state == State::kUsed) start = span->after;
    }
    const int64_t end = round_up(start->address + size, pool.page());
    int64_t missing = 0;
    for (Span* span = start; span && span->address < end; span = span->after) {
      if (span->state == State::kUnmapped) missing += std::min(span->end(), end) - span->address;
    }
    if (missing > limit - reserved()) return nullptr;
    while (start->state == State::kUnmapped || start->size < size) {
      Span* gap = start->state == State::kUnmapped ? start : start->after;
      if (gap->end() > end) cut(gap, end - gap->address)->state = State::kUnmapped;
      count_reserve(pool, gap->size);
      start = put(gap, State::kFree);
    }
    return start;
  }

  void unmap(Span* span) {
    const int64_t page = span->pool->page();
    const int64_t from = round_up(span->address, page), to = span->end() / page * page;
    if (from >= to) return;
    unlist(span);
    Span* pages = from > span->address ? cut(span, from - span->address) : span;
    pages->state = State::kUsed;  // so that neither end joins it again
    if (pages->end() > to) put(cut(pages, to - from), State::kFree);
    if (pages != span) list(span);
    count_reserve(*span->pool, from - to);
    put(pages, State::kUnmapped);
  }

  // Leaves an unlisted span its first `size` bytes, and returns the rest.
  static Span* cut(Span* span, int64_t size) {
    Span* rest = new Span{span->pool, span->address + size, span->size - size, State::kUsed,
                          span,       span->after};
    if (span->after) span->after->before = rest;
    span->after = rest;
    span->size = size;
    return rest;
  }

  // Gives an unlisted span a state, and returns what it makes with its neighbours in that state.
  Span* put(Span* span, State state) {
    span->state = state;
    if (span->after && span->after->state == state) {
      unlist(span->after);
      join_next(span);
    }
    if (span->before && span->before->state == state) {
      unlist(span = span->before);
      join_next(span);
    }
    list(span);
    return span;
  }

  static void join_next(Span* span) {
    const Span* next = span->after;
    span->size += next->size;
    span->after = next->after;
    if (span->after) span->after->before = span;
    delete next;
  }

  void list(Span* span) {
    if (span->state != State::kFree) return;
    span->pool->free.insert(span);
    note_split(*span, 1);
  }

  void unlist(Span* span) {
    if (span->state != State::kFree) return;
    span->pool->free.erase(span);
    note_split(*span, -1);
  }

  void note_split(const Span& span, int sign) const {
    if (expandable_ || !span.is_split()) return;
    span.pool->new_splits += sign;
    span.pool->new_split_bytes += sign * span.size;
  }

  static void add(c10::CachingAllocator::Stat& stat, int64_t amount) {
    amount < 0 ? stat.decrease(-amount) : stat.increase(amount);
  }

  static void add(c10::CachingAllocator::StatArray& stats, const Pool& pool, int64_t amount) {
    using enum c10::CachingAllocator::StatType;
    add(stats[size_t(AGGREGATE)], amount);
    add(stats[size_t(pool.is_small ? SMALL_POOL : LARGE_POOL)], amount);
  }

  void count_use(const Span& span, int sign) {
    add(stats_.allocation, *span.pool, sign);
    add(stats_.active, *span.pool, sign);
    add(stats_.allocated_bytes, *span.pool, sign * span.size);
    add(stats_.active_bytes, *span.pool, sign * span.size);
    add(stats_.requested_bytes, *span.pool, sign * span.requested);
    if (span.size >= oversize_) add(stats_.oversize_allocations, sign);
  }

  void count_splits(Pool& pool) {
    add(stats_.inactive_split, pool, std::exchange(pool.new_splits, 0));
    add(stats_.inactive_split_bytes, pool, std::exchange(pool.new_split_bytes, 0));
  }

  void count_reserve(const Pool& pool, int64_t bytes) {
    add(stats_.reserved_bytes, pool, bytes);
    ++(bytes > 0 ? stats_.num_device_alloc : stats_.num_device_free);
    if (expandable_) return;
    add(stats_.segment, pool, bytes > 0 ? 1 : -1);
    if (std::abs(bytes) >= oversize_) add(stats_.oversize_segments, bytes > 0 ? 1 : -1);
  }

  template <class Visit>
  void for_each_stat(Visit visit) {
    for (auto* stats : {&stats_.allocation, &stats_.segment, &stats_.active, &stats_.inactive_split,
                        &stats_.allocated_bytes, &stats_.reserved_bytes, &stats_.active_bytes,
                        &stats_.inactive_split_bytes, &stats_.requested_bytes}) {
      for (auto& stat : *stats) visit(stat);
    }
    visit(stats_.oversize_allocations);
    visit(stats_.oversize_segments);
  }

  Stats stats_ = [] {
    Stats none;
    none.max_split_size = -1;
    return none;
  }();
  Pool pools_[1 + kSideStreams][2];
  int64_t next_address_ = 0;
  int64_t oversize_ = INT64_MAX;  // a span of this size or more is never split
  bool configured_ = false, expandable_ = false;
};

}  // namespace obsrt::sim
