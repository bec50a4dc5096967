// The life of a session and of each thread in it, and the names of ops and devices. Any thread may
// call any function of the C interface, which obsrt/agent/probe/native.py loads.
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "export.h"
#include "inspect.h"
#include "levels.h"
#include "sampler.h"
#include "steps.h"
#include "trace.h"

namespace obsrt {
namespace {

// Names in order of first use. Past `capacity`, every new name gets slot 0.
class Names {
 public:
  Names(std::vector<std::string> fixed, size_t capacity)
      : names_(std::move(fixed)), capacity_(capacity) {
    names_.reserve(capacity);  // keeps the pointers that name() returns valid
  }

  int slot(const std::string& name) {
    std::lock_guard lock(shared_mutex);
    const auto found = std::find(names_.begin(), names_.end(), name);
    if (found != names_.end()) return found - names_.begin();
    if (names_.size() == capacity_) return 0;
    names_.push_back(name);
    return names_.size() - 1;
  }

  const char* name(int slot) const {
    std::lock_guard lock(shared_mutex);
    return names_.at(slot).c_str();
  }

 private:
  std::vector<std::string> names_;
  size_t capacity_;
};

// Leaked, like all shared state here: daemon threads run ops while static destructors do.
Names& op_names = *new Names({"other"}, kOpSlots);

Names& device_names = *new Names({"other", "cpu"}, kDeviceSlots);

std::string key(int op, int device) {
  return std::string("\"") + op_names.name(op) + "\",\"" + device_names.name(device) + '"';
}

}  // namespace

void Clock::calibrate() {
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

int op_slot(const std::string& name) { return op_names.slot(name); }
const char* device_name(int slot) { return device_names.name(slot); }
int add_device(c10::Device device) { return device_names.slot(device.str()); }

Operator::Operator(const c10::OperatorName& qualified)
    : name(qualified.name),
      overload(qualified.overload_name),
      bookkeeping(name.starts_with("profiler::") || name.starts_with("prim::")),
      is_collective(name.starts_with("c10d::") || name.starts_with("_c10d_functional")),
      is_work(!set_up_ops.contains(name)) {}

Operator& operator_named(const c10::OperatorName& name) {
  static auto& known = *new std::unordered_map<c10::OperatorName, Operator>;
  std::lock_guard lock(shared_mutex);
  return known.try_emplace(name, name).first->second;
}

void Thread::count_error(int op, int device) {
  Counter*& row = rows.errors[op * kDeviceSlots + device];
  if (!row) row = arena->add_row<Counter>("op_errors", key(op, device));
  bump(*row);
}

void Thread::add_overhead(int64_t ns) {
  if (!rows.overhead) rows.overhead = arena->add_row<Seconds>("overhead");
  bump(rows.overhead->ns, ns);
}

Totals Thread::pass_on() {
  Totals since;
  for (int i = 0; i < kTotals; ++i) {
    const int64_t now = totals[i].load(std::memory_order_relaxed);
    since[i] = now - std::exchange(passed_on[i], now);
  }
  return since;
}

Thread* Thread::claim() {
  for (Thread* each = first_.load(); each; each = each->next_) {
    if (!each->taken_.exchange(true)) return each;
  }
  auto* made = new Thread;
  made->next_ = first_.load();
  while (!first_.compare_exchange_weak(made->next_, made)) {
  }
  return made;
}

void Thread::release() {
  python = 0;
  taken_.store(false);
}

void Thread::begin_afresh() {
  python = frames::this_thread();
  steps = open_steps = 0;
  is_in_step = is_marked = false;
  for (auto& each : recent) each = nullptr;
  phase = kOther;
  activity = kInPython;
  timeline.scopes.clear();
  std::memset(timeline.ns, 0, sizeof timeline.ns);
  detail = {.affordable_at = detail.affordable_at, .steps = detail.steps};
  takes_detour = true;
  has_worked = false;
  forget_downloads();
}

Totals Thread::read_totals() const {
  Totals now;
  for (int i = 0; i < kTotals; ++i) now[i] = totals[i].load(std::memory_order_relaxed);
  return now;
}

bool Thread::renew() {
  {
    std::lock_guard lock(shared_mutex);  // so that the arena cannot be unmapped in between
    if (!is_active()) return false;
    arena = session.arena.load();
  }
  rows = {};
  uploads.clear();
  download.reset();
  std::fill(std::begin(on_cpu_), std::end(on_cpu_), nullptr);
  until_sample = backward_ns = 0;
  detail.affordable_at = detail.steps = 0;
  for (auto& each : timeline.splits) {
    for (Timeline::Split& split : each) split.lately[0] = split.lately[1] = 0;
  }
  timeline.waits.lately[0] = timeline.waits.lately[1] = 0;
  begin_afresh();
  return arena;
}

Durations& Thread::add_cell(int op, int device) {
  rows.ops[device].resize(kOpSlots);
  Durations* made = rows.ops[device][op] = arena->add_row<Durations>("ops", key(op, device));
  if (device == kCpuSlot) on_cpu_[op] = made;
  if (device != kCpuSlot) note_device(device);
  return *made;
}

Thread& adopt_thread() {
  static const pthread_key_t at_exit = [] {
    pthread_key_t key;
    pthread_key_create(&key, [](void* state) {
      thread_state = nullptr;
      static_cast<Thread*>(state)->release();
    });
    return key;
  }();
  char name[16] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  Thread& thread = *(thread_state = Thread::claim());
  pthread_setspecific(at_exit, &thread);
  thread.keys = &c10::impl::raw_local_dispatch_key_set;
  thread.id = syscall(SYS_gettid);
  thread.running = nullptr;
  thread.backward_depth = 0;
  thread.begin_afresh();
  std::lock_guard lock(shared_mutex);
  thread.pass_on();  // what the last thread in its place has left
  thread.is_worker = std::string_view(name).starts_with("pt_autograd");
  return thread;
}

// Called once, before anything else.
OBSRT_EXPORT void obsrt_prepare(const SlowPath* slow_path) {
  obsrt::slow_path = slow_path;
  session.clock.calibrate();
  // A child must not inherit the lock from a thread that is adding a row.
  auto hold = [] { sampler::hold(), shared_mutex.lock(), own::mutex.lock(); };
  auto let_go = [] { own::mutex.unlock(), shared_mutex.unlock(), sampler::let_go(); };
  pthread_atfork(hold, let_go, let_go);
  pthread_atfork(nullptr, nullptr, [] {
    session.has_copied = false;  // it may be a loader's worker
    session.harmless_threads = 1;
    trace::is_on = false;
    sampler::forget();
    levels::begin_afresh();
    steps::begin_afresh();
    inspect::begin_afresh(inspect::checks_numerics());
    Thread::for_each([](Thread& each) { each.backward_caller = each.python = 0; });
    if (thread_state) thread_state->id = getpid(), thread_state->begin_afresh();
  });
}

// Adds one of Python's rows, under the lock that the probe takes for its own.
OBSRT_EXPORT int64_t obsrt_add_row(Arena* arena, const char* name, int64_t words) {
  return arena->append(name, words);
}

// Whether a thread may still write to this arena.
OBSRT_EXPORT bool obsrt_holds(const Arena* arena) {
  std::lock_guard lock(shared_mutex);
  bool held = arena == session.arena;
  Thread::for_each([&](const Thread& each) { held |= each.arena == arena; });
  return held;
}

// Starts counting into this arena. The bounds and the limit for a slow op are in seconds.
OBSRT_EXPORT void obsrt_start(Arena* arena, const double* op_bounds, const double* step_bounds,
                              double slow_host_op, Anatomy anatomy, bool checks_numerics) {
  levels::begin_afresh();
  steps::begin_afresh();
  inspect::begin_afresh(checks_numerics);
  shared.begin_afresh();
  session.anatomy = frames::are_copyable ? anatomy : Anatomy::kOff;
  session.has_steps = session.has_copied = trace::is_on = false;
  session.harmless_threads = 1;
  session.slow_ns = slow_host_op * 1e9;
  session.buckets.set(op_bounds);
  session.step_buckets.set(step_bounds);
  session.arena = arena;
}

// Frees nothing; ops in flight finish normally.
OBSRT_EXPORT void obsrt_stop() {
  session.arena = nullptr;
  sampler::stop();
}

// A name for obsrt_set_running. It takes a lock, so keep the result.
OBSRT_EXPORT Operator* obsrt_operator(const char* name) { return &operator_named({name, ""}); }

}  // namespace obsrt
