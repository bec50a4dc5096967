// The probe's clock: the cycle counter where it ticks at a constant rate, else the steady clock.
#pragma once

#include <chrono>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace obsrt {

inline int64_t steady_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Both are set once, by calibrate_clock, before any kernel is registered.
inline bool use_cycle_counter = false;
inline double ticks_per_second = 1e9;

inline int64_t ticks() {
#if defined(__x86_64__)
  if (use_cycle_counter) [[likely]] {
    return static_cast<int64_t>(__builtin_ia32_rdtsc());
  }
#endif
  return steady_ns();
}

inline double to_seconds(int64_t elapsed) { return elapsed / ticks_per_second; }

// Takes 2 ms.
inline void calibrate_clock() {
#if defined(__x86_64__)
  unsigned a, b, c, features;
  constexpr unsigned kInvariantCounter = 1 << 8;
  if (!__get_cpuid(0x80000007, &a, &b, &c, &features) || !(features & kInvariantCounter)) return;
  use_cycle_counter = true;

  struct Reading {
    int64_t ticks, ns, slack;
  };
  // The tightest of several tries, so that losing the CPU between two reads skews nothing.
  auto read_both = [] {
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
  ticks_per_second = 1e9 * (last.ticks - first.ticks) / (last.ns - first.ns);
#endif
}

}  // namespace obsrt
