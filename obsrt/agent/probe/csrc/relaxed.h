// A value that one thread writes and others may read at any time.
#pragma once

#include <atomic>

namespace obsrt {

template <class T>
class Relaxed {
 public:
  Relaxed(T value = {}) : value_(value) {}
  [[gnu::always_inline]] operator T() const { return value_.load(std::memory_order_relaxed); }
  [[gnu::always_inline]] T operator->() const { return *this; }
  [[gnu::always_inline]] auto& operator*() const
    requires std::is_pointer_v<T>
  {
    return *T(*this);
  }
  [[gnu::always_inline]] T operator=(T value) {
    value_.store(value, std::memory_order_relaxed);
    return value;
  }

 private:
  std::atomic<T> value_;
};

}  // namespace obsrt
