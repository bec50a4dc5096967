// What every kernel of the probe shares: its keys, its thread state, and the timing of one op.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>

#include <bit>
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

constexpr uint64_t bit_of(DispatchKey key) { return std::bit_cast<uint64_t>(DispatchKeySet(key)); }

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

// Read with one instruction rather than a call. It takes 8 bytes of what glibc sets aside for this.
[[gnu::tls_model("initial-exec")]] inline thread_local Thread* thread_state = nullptr;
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
  // Inside an op that cannot involve a device, the kernels for copies are skipped as well.
  Outermost(Thread& thread, Operator& op, bool on_cpu_alone = false)
      : thread_(thread), bits_((on_cpu_alone ? kBoth : kOp) & ~thread.keys->excluded_) {
    thread.keys->excluded_ |= bits_;
    thread.running = &op;
  }
  ~Outermost() {
    thread_.keys->excluded_ &= ~bits_;
    thread_.running = nullptr;
  }
  Outermost(const Outermost&) = delete;

 private:
  static constexpr uint64_t kOp = bit_of(kOpKey), kBoth = kOp | bit_of(kTransferKey);
  Thread& thread_;
  const uint64_t bits_;
};

C10_ALWAYS_INLINE void book(const Operator& op, Cell& cell, int64_t elapsed, bool on_cpu,
                            bool failed) {
  cell.observe(elapsed);
  if (failed) {
    bump(cell.errors);
  } else if (on_cpu && elapsed > slow_host_op_ticks.load(std::memory_order_relaxed)) [[unlikely]] {
    report_slow_host_op(op, elapsed);
  }
}

// As Span, for an op on the CPU whose cell is at hand.
class HostSpan {
 public:
  HostSpan(const Operator& op, Cell& cell) : op_(op), cell_(cell), start_(ticks()) {}
  C10_ALWAYS_INLINE ~HostSpan() noexcept(false) {
    book(op_, cell_, ticks() - start_, true, failed_);
  }
  HostSpan(const HostSpan&) = delete;

  void fail() { failed_ = true; }

 private:
  const Operator& op_;
  Cell& cell_;
  bool failed_ = false;
  const int64_t start_;
};

// Counts and times one op, whether it returns or throws.
class Span {
 public:
  Span(Thread& thread, Operator& op, c10::Device device)
      : thread_(thread), op_(op), device_(device), start_(ticks()) {}
  C10_ALWAYS_INLINE ~Span() noexcept(false) {
    const int64_t elapsed = ticks() - start_;
    const int device = device_.is_cpu() ? kCpuSlot : device_slot(with_index(device_));
    book(op_, thread_.counters->cell(op_.slot(), device), elapsed, device == kCpuSlot, failed_);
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
  // The copies that a policy makes are the program's work, and not overhead.
  explicit Callback(const char* name, bool is_overhead = true)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")), is_overhead_(is_overhead) {}

  Stack operator()(Stack arguments) const {
    const int64_t start = ticks();
    op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &arguments);
    if (is_overhead_) callback_time->ticks += std::max<int64_t>(ticks() - start, 0);
    return arguments;
  }

 private:
  c10::OperatorHandle op_;
  bool is_overhead_;
};

}  // namespace obsrt
