// The C interface that obsrt/probe/native.py loads. Any thread may call any function.
#include <sstream>

#include "transfers.h"
#include "watch.h"

#define OBSRT_EXPORT extern "C" __attribute__((visibility("default")))

using namespace obsrt;

namespace {

Registrations& registrations = *new Registrations;

NameSet split_words(const char* text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

void set_up_once() {
  static std::once_flag once;
  std::call_once(once, [] {
    calibrate_clock();
    // A child must not inherit the lock from a thread that is being scraped.
    auto unlock = [] { labels_mutex.unlock(); };
    pthread_atfork([] { labels_mutex.lock(); }, unlock, unlock);
    pthread_atfork(nullptr, nullptr, [] { slow_host_op_ticks = INT64_MAX; });  // loader workers
  });
}

}  // namespace

// Registers the kernels, in about 20 ms. Returns null, or why it failed.
OBSRT_EXPORT const char* obsrt_install(const char* host_argument_ops, const char* syncing_ops) {
  static std::string failure;
  try {
    set_up_once();
    ops_with_host_arguments = split_words(host_argument_ops);
    register_boxed_fallback(registrations);
    register_typed_kernels(registrations);
    register_transfer_kernels(registrations, split_words(syncing_ops));
    return nullptr;
  } catch (const std::exception& error) {
    registrations.clear();
    return (failure = error.what()).c_str();
  }
}

// Makes way for the Python probe. Unlike obsrt_stop, not safe while other threads run ops.
OBSRT_EXPORT void obsrt_uninstall() { registrations.clear(); }

// Starts counting into buckets with these upper bounds. All times are in seconds.
OBSRT_EXPORT void obsrt_start(const double* bounds, int count, double slow_host_op) {
  slow_host_op_ticks = INT64_MAX;
  slow_after_first_copy = slow_host_op * ticks_per_second;
  Counters::for_each([](const Counters& counters) { counters.until_sample = 0; });
  for (int i = 0; i < kBuckets; ++i) {
    const bool used = i < std::min(count, kBuckets - 1) && bounds[i] * ticks_per_second < 9e18;
    bucket_bounds[i] = used ? static_cast<int64_t>(bounds[i] * ticks_per_second) : INT64_MAX;
  }
  active = true;
}

// Frees nothing; ops in flight finish normally.
OBSRT_EXPORT void obsrt_stop() { active = false; }

// A name for obsrt_set_running. It takes a lock, so keep the result.
OBSRT_EXPORT Operator* obsrt_operator(const char* name) { return &operator_named({name, ""}); }

// Makes the calling thread's ops parts of `op`, or of none. Returns the previous one.
OBSRT_EXPORT Operator* obsrt_set_running(Operator* op) {
  return std::exchange(this_thread().running, op);
}

struct Reading {
  const char* op;
  const char* device;
  double seconds;
  uint64_t errors;
  uint64_t buckets[kBuckets];
};

// Sums all threads' cells since the library was loaded, without stopping any thread. Writes at
// most `capacity` readings and returns how many there are. Costs threads x devices x ops in use.
OBSRT_EXPORT int obsrt_read(Reading* readings, int capacity) {
  const int ops = op_names.size(), devices = device_names.size();
  int count = 0;
  for (int device = 0; device < devices; ++device) {
    std::vector<const Cell*> rows;
    Counters::for_each([&](const Counters& counters) {
      if (const Cell* row = counters.row(device)) rows.push_back(row);
    });
    for (int op = 0; op < ops; ++op) {
      Reading sum{};
      uint64_t calls = 0, elapsed = 0;
      for (const Cell* row : rows) {
        elapsed += row[op].ticks.load(std::memory_order_relaxed);
        sum.errors += row[op].errors.load(std::memory_order_relaxed);
        for (int i = 0; i < kBuckets; ++i) {
          const uint64_t in_bucket = row[op].buckets[i].load(std::memory_order_relaxed);
          sum.buckets[i] += in_bucket;
          calls += in_bucket;
        }
      }
      if (calls == 0 || count++ >= capacity) continue;
      sum.op = op_names.name(op);
      sum.device = device_names.name(device);
      sum.seconds = to_seconds(elapsed);
      readings[count - 1] = sum;
    }
  }
  return count;
}
