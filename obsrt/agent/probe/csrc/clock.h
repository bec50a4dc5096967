// The probe's clock: the cycle counter where it ticks at a constant rate, else the steady clock.
#pragma once

#include <time.h>

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace obsrt {

inline int64_t ns_on(clockid_t clock) {
  timespec now = {};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

inline int64_t steady_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Clock {
 public:
  [[gnu::always_inline]] int64_t ticks() const {
#if defined(__x86_64__)
    if (scale_ != kSteady) [[likely]] {
      return static_cast<int64_t>(__builtin_ia32_rdtsc());
    }
#endif
    return steady_ns();
  }

  // Not below zero, where the thread has moved to a core whose counter lags.
  [[gnu::always_inline]] int64_t to_ns(int64_t elapsed) const {
    return static_cast<unsigned __int128>(std::max<int64_t>(elapsed, 0)) * scale_ >> 32;
  }

  [[gnu::always_inline]] int64_t ns_since(int64_t start) const { return to_ns(ticks() - start); }

  int64_t to_ticks(int64_t ns) const { return double(ns) * kSteady / scale_; }

  // Takes 2 ms. Called once, before any kernel is registered.
  void calibrate();

 private:
  static constexpr uint64_t kSteady = uint64_t{1} << 32;
  uint64_t scale_ = kSteady;  // the nanoseconds in 2^32 ticks
};

}  // namespace obsrt
