// The probe's clock: the cycle counter where it ticks at a constant rate, else the steady clock.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace obsrt {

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

  void calibrate();

 private:
  static constexpr uint64_t kSteady = uint64_t{1} << 32;
  uint64_t scale_ = kSteady;  // the nanoseconds in 2^32 ticks
};

// Takes 2 ms. Called once, before any kernel is registered.
inline void Clock::calibrate() {
#if defined(__x86_64__)
  unsigned a, b, c, features;
  constexpr unsigned kInvariantCounter = 1 << 8;
  if (!__get_cpuid(0x80000007, &a, &b, &c, &features) || !(features & kInvariantCounter)) return;
  scale_ = 0;

  struct Reading {
    int64_t ticks, ns, slack;
  };
  // The tightest of several tries, so that losing the CPU between two reads skews nothing.
  auto read_both = [this] {
    Reading best{0, 0, INT64_MAX};
    for (int i = 0; i < 8; ++i) {
      const int64_t before = ticks(), ns = steady_ns(), slack = ticks() - before;
      if (slack < best.slack) best = {before + slack / 2, ns, slack};
    }
    return best;
  };
  const Reading first = read_both();
  while (steady_ns() - first.ns < 2'000'000) {
  }
  const Reading last = read_both();
  scale_ = (double(kSteady) * (last.ns - first.ns) / (last.ticks - first.ticks));
  scale_ += scale_ == kSteady;
#endif
}

}  // namespace obsrt
