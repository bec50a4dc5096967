// What every kernel of the probe shares: its keys, its thread state, and the timing of one op.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>

#include <unordered_set>

#include "clock.h"
#include "counters.h"
#include "labels.h"

namespace obsrt {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

// Both keys lie above autograd and autocast; obsrt/probe/keys.py says what each is for.
constexpr DispatchKey kOpKey = DispatchKey::TESTING_ONLY_GenericMode;
constexpr DispatchKey kTransferKey = DispatchKey::TESTING_ONLY_GenericWrapper;
constexpr DispatchKeySet kBelowOpKey(DispatchKeySet::FULL_AFTER, kOpKey);
constexpr DispatchKeySet kBelowTransferKey(DispatchKeySet::FULL_AFTER, kTransferKey);

inline std::atomic<bool> active = false;

// A CPU op that takes longer gets its source line looked up. The limit applies from the first copy
// between devices, so a program without an accelerator never pays for it.
inline std::atomic<int64_t> slow_host_op_ticks = INT64_MAX, slow_after_first_copy = INT64_MAX;
void report_slow_host_op(const Operator& op, int64_t elapsed);

using Registrations = std::vector<c10::RegistrationHandleRAII>;
using NameSet = std::unordered_set<std::string>;

// Ops with an argument that must be on the host, which one device for all inputs does not clear.
inline NameSet& ops_with_host_arguments = *new NameSet;

void register_typed_kernels(Registrations&);
void register_boxed_fallback(Registrations&);

// Handles any call; the typed kernels hand it the unusual ones.
void boxed_kernel(const c10::OperatorHandle&, DispatchKeySet, Stack*);

struct Thread {
  Counters* counters = Counters::claim();
  // Cached, because each access to another library's thread-local costs a call.
  c10::impl::PODLocalDispatchKeySet* keys = &c10::impl::raw_local_dispatch_key_set;
  Operator* running = nullptr;  // the op that the program called
  ska::flat_hash_map<c10::OperatorHandle, Operator*> operators;
  uint64_t operators_epoch = 0;
};

inline thread_local Thread* thread_state = nullptr;
Thread& adopt_thread();

inline Thread& this_thread() {
  Thread* thread = thread_state;
  return thread ? *thread : adopt_thread();
}

// True when every tensor and generator is on the CPU and no mode or subclass is involved.
inline bool plainly_on_cpu(DispatchKeySet keys) {
  const uint64_t others =
      (c10::full_backend_mask & ~DispatchKeySet(c10::BackendComponent::CPUBit).raw_repr()) |
      DispatchKeySet(DispatchKey::Python).raw_repr();
  return !(keys.raw_repr() & others);
}

// True for a call that is being traced rather than executed.
bool is_traced(DispatchKeySet keys);

// The devices of one call's arguments.
struct Devices {
  c10::Device chosen = c10::kCPU;  // the first that is not the CPU
  bool any_cpu = false;
  bool several = false;
  bool holds_input = false;  // `chosen` is an accelerator that is in use already

  bool mixed() const { return several || (any_cpu && !chosen.is_cpu()); }

  void add(c10::Device device) {
    if (device.is_cpu()) {
      any_cpu = true;
    } else if (chosen.is_cpu()) {
      chosen = device;
    } else if (device != chosen) {
      several = true;
    }
  }

  void add(const at::Tensor& tensor) {
    // A wrapped number is the 2.0 of `x * 2.0`.
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      add(tensor.device());
    }
  }

  // A generator need not have an index, so only its type has to agree.
  void add(const at::Generator& generator) {
    if (generator.defined() && generator.device().type() != chosen.type()) {
      several = true;
    }
  }

  // A `device=` argument. It names the op's device if no input is on an accelerator.
  void request(c10::Device device) {
    if (chosen.is_cpu() && !device.is_cpu()) {
      chosen = device;
      any_cpu = false;
    }
  }
};

// `cuda` as `cuda:0`. Called after the op, when the runtime is already up.
c10::Device with_index(c10::Device device) noexcept;

// Hides the ops that an op calls, for as long as it runs.
class Outermost {
 public:
  Outermost(Thread& thread, Operator& op) : thread_(thread) {
    thread.keys->excluded_ |= bit();
    thread.running = &op;
  }
  ~Outermost() {
    thread_.keys->excluded_ &= ~bit();
    thread_.running = nullptr;
  }
  Outermost(const Outermost&) = delete;

 private:
  static uint64_t bit() { return DispatchKeySet(kOpKey).raw_repr(); }
  Thread& thread_;
};

// Counts and times one op, whether it returns or throws.
class Span {
 public:
  Span(Thread& thread, Operator& op, c10::Device device)
      : thread_(thread), op_(op), device_(device), start_(ticks()) {}
  C10_ALWAYS_INLINE ~Span() noexcept(false) {
    const int64_t elapsed = ticks() - start_;
    const int device = device_.is_cpu() ? kCpuSlot : device_slot(with_index(device_));
    Cell& cell = thread_.counters->cell(op_.slot(), device);
    cell.observe(elapsed);
    if (failed_) {
      bump(cell.errors);
    } else if (elapsed > slow_host_op_ticks.load(std::memory_order_relaxed)) [[unlikely]] {
      if (device == kCpuSlot) report_slow_host_op(op_, elapsed);
    }
  }
  Span(const Span&) = delete;

  void fail() { failed_ = true; }

  // Forgets the time so far, which went to placement and not to the op.
  void restart(c10::Device device) {
    device_ = device;
    start_ = ticks();
  }

 private:
  Thread& thread_;
  Operator& op_;
  c10::Device device_;
  bool failed_ = false;
  int64_t start_;
};

// Calls one of the functions that obsrt/probe/native.py defines as `_obsrt::` ops. Going through
// the dispatcher needs no Python headers, and carries exceptions such as KeyboardInterrupt back.
class Callback {
 public:
  explicit Callback(const char* name)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  Stack operator()(Stack arguments) const {
    op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &arguments);
    return arguments;
  }

 private:
  c10::OperatorHandle op_;
};

}  // namespace obsrt
