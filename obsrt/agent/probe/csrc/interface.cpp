// The C interface that obsrt/agent/probe/native.py loads. Any thread may call any function.
#include <sstream>

#include "export.h"
#include "guest.h"
#include "steps.h"
#include "termination.h"
#include "transfers.h"

using namespace obsrt;

namespace {

Registrations& registrations = *new Registrations;

constexpr std::string_view kCompiler = "torch.compile";

NameSet split_words(const char* text) {
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

}  // namespace

// Called once, before anything else.
OBSRT_EXPORT void obsrt_prepare(const locations::SlowPath* slow_path) {
  locations::slow_path = slow_path;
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
    steps::follows_memory = false;
    inspect::begin_afresh(inspect::checks_numerics());
    Thread::for_each([](Thread& each) { each.backward_caller = each.python = 0; });
    if (thread_state) thread_state->id = getpid(), thread_state->begin_afresh();
  });
}

// Tells the probe of `Module._wrapped_call_impl`'s code, of what records an event on a device, and
// of the directories whose frames are nobody's line: JSON strings with no closing quote, a line
// each.
OBSRT_EXPORT void obsrt_prepare_anatomy(frames::Address call, PyObject* mark,
                                        const char* directories) {
  module_call = call;
  Py_IncRef(steps::mark_on_device = mark);
  std::istringstream lines(directories);
  for (std::string line; std::getline(lines, line);) shared.own_directories.push_back(line);
}

// Tells the probe what to call when memory seems to grow.
OBSRT_EXPORT void obsrt_prepare_memory(PyObject* tell) { Py_IncRef(steps::tell_of_memory = tell); }

// Names the module at this address, or with null forgets it. `Module` describes the two texts.
OBSRT_EXPORT void obsrt_name_module(frames::Address address, const char* name, const char* chain) {
  std::lock_guard lock(shared.mutex);
  if (!name) return void(shared.by_address.erase(address));
  shared.by_address[address] = &shared.by_name.try_emplace(name, Module{name, chain}).first->second;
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

// Registers the kernels, in about 20 ms. Returns null, or why it failed.
OBSRT_EXPORT const char* obsrt_install(const char* host_argument_ops, const char* syncing_ops,
                                       const char* set_up) {
  static std::string failure;
  try {
    ops_with_host_arguments = split_words(host_argument_ops);
    if (set_up_ops.empty()) set_up_ops = split_words(set_up);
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

// Starts counting into this arena. The bounds and the limit for a slow op are in seconds.
OBSRT_EXPORT void obsrt_start(Arena* arena, const double* op_bounds, const double* step_bounds,
                              double slow_host_op, Anatomy anatomy, bool checks_numerics) {
  levels::begin_afresh();
  steps::follows_memory = false;
  inspect::begin_afresh(checks_numerics);
  {
    std::lock_guard lock(shared.mutex);
    shared.by_address.clear();
    shared.by_node.clear();
    shared.backward_ns = 0;
    for (auto& [_, module] : shared.by_name) {
      std::memset(module.rows, 0, sizeof module.rows);
      module.backward_ns = 0;
    }
  }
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

// Makes each thread ask again for the rows of each stack.
OBSRT_EXPORT void obsrt_forget_stacks() { ++locations::epoch; }

// Books a wait that is no op, at the caller's line.
OBSRT_EXPORT void obsrt_synced(const Operator* op, const char* device, double seconds) {
  try {
    Thread& thread = this_thread();
    if (!thread.join_session()) return;
    if (trace::is_on)
      trace::write(thread, kActivityNames[kInSyncs], op->name,
                   ticks() - session.clock.to_ticks(seconds * 1e9), nullptr);
    transfers::synced(thread, *op, c10::Device(device), seconds * 1e9);
  } catch (const std::exception&) {
    // A C function cannot pass it on, and the wait goes uncounted.
  }
}

// One of the functions of steps.h or guest.h, bound to `self`. The caller holds the GIL.
OBSRT_EXPORT PyObject* obsrt_function(const char* name, PyObject* self) {
  static PyMethodDef known[] = {
      {"begin", reinterpret_cast<void*>(steps::begin), python::kNoArguments},
      {"end", reinterpret_cast<void*>(steps::end), python::kOneArgument},
      {"phase", reinterpret_cast<void*>(steps::phase), python::kOneArgument},
      {"collective", reinterpret_cast<void*>(steps::collective), python::kOneArgument},
      {"waiting", reinterpret_cast<void*>(steps::waiting), python::kOneArgument},
      {"collection", reinterpret_cast<void*>(steps::collection), python::kAnyArguments},
      {"_engine_run_backward", reinterpret_cast<void*>(steps::run_backward), python::kAnyArguments},
      {"guest", reinterpret_cast<void*>(guest::call), python::kAnyArguments},
  };
  auto is_it = [&](const PyMethodDef& each) { return !std::strcmp(each.name, name); };
  return PyCFunction_NewEx(std::ranges::find_if(known, is_it), self, nullptr);
}

// Tells the hub at this address of a SIGTERM before it takes effect. Null undoes that.
OBSRT_EXPORT void obsrt_hold_sigterm(const char* hub) { termination::hold_for(hub); }

// A name for obsrt_set_running. It takes a lock, so keep the result.
OBSRT_EXPORT Operator* obsrt_operator(const char* name) { return &operator_named({name, ""}); }

// Makes the calling thread's ops parts of `op`: a compiled region, or the compiler. Returns what
// obsrt_leave needs.
OBSRT_EXPORT Operator* obsrt_enter(Operator* op) {
  Thread& thread = this_thread();
  if (thread.join_session() && op->name == kCompiler) timeline::enter(thread, kInCompiler);
  Operator* outer = thread.running;
  if (!outer) thread.region_start = ticks();
  thread.running = op;
  return outer;
}

// For a switch between greenlets. Returns the op that was running.
OBSRT_EXPORT Operator* obsrt_swap_op(Operator* op) {
  Thread& thread = this_thread();
  Operator* before = thread.running;
  thread.running = op;
  return before;
}

// Around the program's reset of its allocator's peak.
OBSRT_EXPORT void obsrt_read_levels() {
  levels::State& all = *levels::state;
  std::lock_guard lock(all.mutex);
  levels::read_gpus(all, false);
}

// `device` is the index of the region's accelerator, or -1.
OBSRT_EXPORT void obsrt_leave(Operator* outer, int device) {
  Thread& thread = this_thread();
  const Operator* op = thread.running;
  if (op && op->name == kCompiler) {
    timeline::leave(thread, kInCompiler);
  } else if (op && !outer && thread.is_current()) {
    thread.has_worked |= device >= 0;
    thread.count_op(*op);
    bump(thread.totals[kOpNs], ns_since(thread.region_start));
    if (thread.takes_detour && obsrt::detail::attend(thread))
      obsrt::detail::region(thread, *op, device);
  }
  thread.running = outer;
}
