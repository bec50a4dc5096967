// A thread of obsrt's that takes no signal, and little address space. It must not call malloc.
#pragma once

#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

namespace obsrt {

// Its owner keeps calls of `start` and `stop` apart.
class Background {
 public:
  Background(const char* name, void (*run)()) : name_(name), run_(run) {}

  // False if the process may have no more threads.
  bool start() {
    if (is_started_) return true;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    is_started_ = !pthread_create(&thread_, &attributes, enter, this);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    pthread_attr_destroy(&attributes);
    return is_started_;
  }

  void stop() {
    if (!is_started_) return;
    {
      std::lock_guard lock(mutex_);
      must_end_ = true;
    }
    woken_.notify_all();
    pthread_join(thread_, nullptr);
    is_started_ = must_end_ = false;
  }

  // On the thread itself. False once it must end.
  bool sleep(int64_t ns) {
    std::unique_lock lock(mutex_);
    return !woken_.wait_for(lock, std::chrono::nanoseconds(ns), [this] { return must_end_; });
  }

 private:
  static void* enter(void* self) {
    const auto& it = *static_cast<Background*>(self);
    pthread_setname_np(pthread_self(), it.name_);
    try {
      it.run_();
    } catch (const std::bad_alloc&) {
      // What memory is left is the program's.
    }
    return nullptr;
  }

  const char* const name_;
  void (*const run_)();
  pthread_t thread_ = {};
  std::mutex mutex_;
  std::condition_variable woken_;
  bool is_started_ = false, must_end_ = false;
};

}  // namespace obsrt
