// Kernels for the few ops that copy between devices or wait for one, wherever they are called.
// On the CPU they only pass the call on. Otherwise they time it and book it at its line.
//
// They are on BackendSelect, the one key that is below Python's and on for every op. Inside a
// tensor subclass or a dispatch mode, PyTorch turns off all keys above that.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/copy_ops.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>

#include "early.h"
#include "trace.h"
#include "waste.h"

namespace obsrt::transfers {

inline bool is_accelerator(c10::Device device) { return !device.is_cpu() && !device.is_meta(); }

constexpr DispatchKey kKey = DispatchKey::BackendSelect;
constexpr DispatchKeySet kBelow(DispatchKeySet::FULL_AFTER, kKey);

C10_ALWAYS_INLINE bool is_watched() {
  const Thread* thread = thread_state;
  const auto& keys = thread ? *thread->keys : c10::impl::raw_local_dispatch_key_set;
  return keys.included_ & bit_of(kOpKey) && is_active() && this_thread().join_session();
}

C10_ALWAYS_INLINE bool worth_a_look(DispatchKeySet keys) {
  return !plainly_on_cpu(keys) && is_watched();
}

// A subclass gets here only with Python's key turned off, and may be a fake tensor.
inline bool is_real(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.key_set().has(DispatchKey::Python);
}

// Keeps the parts of a copy or a sync from being counted again.
class Once {
 public:
  Once(Thread& thread, Activity activity)
      : parts_(thread), thread_(thread), outer_(thread.activity) {
    thread.activity = activity;
  }
  ~Once() { thread_.activity = outer_; }

 private:
  const Unwatched parts_;
  Thread& thread_;
  const Activity outer_;
};

C10_ALWAYS_INLINE void book_sync(Thread& thread, const Location& location, int64_t ns) {
  if (!location.syncs) return;
  location.syncs->count(thread.now(), ns);
  bump(thread.totals[kSyncs]);
  thread.charge(kSyncNs, ns);
}

// The session may have ended during the wait, and Python after it.
C10_ALWAYS_INLINE void synced(Thread& thread, const Operator& op, c10::Device device, int64_t ns,
                              const char* kernel = "") {
  if (thread.is_current())
    book_sync(thread, locations::find(thread, {op, device, device, true, kernel}), ns);
}

inline void copied(Thread& thread, const at::Tensor& from, const at::Tensor& to, int64_t ns,
                   std::optional<int64_t> wait, const char* why) {
  if (!thread.is_current()) return;
  static const Operator& alone = operator_named({"aten::copy_", ""});
  const Operator& op = thread.running ? *thread.running : alone;
  const Location location =
      locations::find(thread, {op, from.device(), to.device(), wait.has_value(), why});
  if (!location.copies) return;
  const int64_t bytes = to.nbytes();
  location.copies->count(thread.now(), ns, bytes);
  location.copy_durations->observe(session.buckets, ns);
  bump(thread.totals[kCopies]);
  bump(thread.totals[kCopyBytes], bytes);
  thread.charge(kCopyNs, ns);
  book_sync(thread, location, wait.value_or(0));
  const at::Tensor& on_host = from.is_cpu() ? from : to;
  if (on_host.is_cpu() && on_host.has_storage() && !on_host.is_nested()) {
    (from.is_cpu() ? waste::uploaded : waste::downloaded)(thread, on_host, location);
    if (!wait && to.is_cpu()) early::downloaded(thread, to, location.site);
  }
}

// A blocking copy waits for the work queued before it. Events on either side tell that wait from
// the transfer. Waiting for the queue first would leave the device idle while the host converts a
// tensor.
class Queue {
 public:
  explicit Queue(c10::Device device) {
    try {
      const auto& backend = *c10::impl::getDeviceGuardImpl(device.type());
      stream_ = backend.getStream(device);
      if (backend.queryStream(*stream_)) return;
      // Touching an event from another device would create a CUDA context there on the way back.
      on_.reset_device(device);
      drained_.emplace(device.type(), c10::EventFlag::BACKEND_DEFAULT).record(*stream_);
    } catch (const c10::Error&) {
      drained_.reset();  // the backend has no events, or a fault that the copy is about to report
    }
  }

  bool is_busy() const { return drained_.has_value(); }

  // After the copy, which took so long in all. An event is silent under set_sync_debug_mode.
  int64_t wait_within(int64_t ns) const {
    try {
      if (!drained_) return 0;
      c10::Event copied(stream_->device_type(), c10::EventFlag::BACKEND_DEFAULT);
      copied.record(*stream_);
      copied.synchronize();
      return std::clamp<int64_t>(ns - drained_->elapsedTime(copied) * 1e6, 0, ns);
    } catch (const c10::Error&) {
      return 0;
    }
  }

 private:
  std::optional<c10::Stream> stream_;
  c10::OptionalDeviceGuard on_;
  std::optional<c10::Event> drained_;
};

// Whether a download blocks even if it is told not to. Where the two layouts differ and the
// destination is not contiguous, CUDA goes through a pageable buffer of its own.
[[gnu::noinline]] inline bool lands_in_pageable(const at::Tensor& from, const at::Tensor& to) {
  if (!at::globalContext().isPinnedPtr(to.const_data_ptr(), from.device().type())) return true;
  return !to.is_contiguous() && !(to.is_non_overlapping_and_dense() && to.dtype() == from.dtype() &&
                                  from.layout() == c10::kStrided && to.strides() == from.strides());
}

inline at::Tensor& copy(DispatchKeySet keys, at::Tensor& to, const at::Tensor& from,
                        bool non_blocking) {
  auto run = [&]() -> at::Tensor& {
    return at::_ops::copy_::redispatch(keys & kBelow, to, from, non_blocking);
  };
  // Sparse and nested tensors copy their dense parts, which come through here one by one.
  const bool crosses = worth_a_look(keys) && is_real(to) && is_real(from) &&
                       to.device() != from.device() && !to.is_meta() && !from.is_meta() &&
                       to.layout() == c10::kStrided && !to.is_nested() && to.numel() > 0;
  if (!crosses) return run();
  const bool is_pageable = non_blocking && to.is_cpu() && lands_in_pageable(from, to);
  Thread& thread = this_thread();
  // CUDA copies a strided or converted tensor with further copy_ calls.
  const Once once(thread, kInCopies);
  std::optional<Queue> queue;
  if ((!non_blocking || is_pageable) && (to.is_cpu() || from.is_cpu())) {
    if (queue.emplace(to.is_cpu() ? from.device() : to.device()).is_busy())
      thread.activity = kInSyncs;
  }
  const int64_t start = ticks();
  run();
  const int64_t end = ticks(), ns = session.clock.to_ns(end - start);
  const int64_t wait = queue ? queue->wait_within(ns) : 0;
  const int64_t drained = wait ? start + session.clock.to_ticks(wait) : start;
  if (wait) trace::note(thread, kInSyncs, start, drained);
  trace::note(thread, kInCopies, drained, end);
  copied(thread, from, to, ns - wait, queue ? std::optional(wait) : std::nullopt,
         is_pageable ? "pageable" : "");
  return to;
}

// `name` is that of the op that waits, and lasts.
template <class Run>
C10_ALWAYS_INLINE void time_sync(const char* name, c10::Device device, Run run) {
  Thread& thread = this_thread();
  const Once once(thread, kInSyncs);
  const int64_t start = ticks();
  run();
  const int64_t ns = ns_since(start);
  trace::note(thread, kInSyncs, start);
  synced(thread, thread.running ? *thread.running : operator_named({name, ""}), device, ns, name);
}

inline bool waits(DispatchKeySet keys, const at::Tensor& tensor) {
  return worth_a_look(keys) && is_real(tensor) && is_accelerator(tensor.device());
}

// Typed, because optimizers call it on a CPU tensor for each parameter and step.
inline at::Scalar read_scalar(DispatchKeySet keys, const at::Tensor& tensor) {
  at::Scalar value;
  auto run = [&] { value = at::_ops::_local_scalar_dense::redispatch(keys & kBelow, tensor); };
  waits(keys, tensor) ? time_sync("aten::item", tensor.device(), run) : run();
  return value;
}

inline void syncing_op(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
  const auto& schema = handle.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  auto run = [&] { handle.redispatchBoxed(keys & kBelow, stack); };
  if (!arguments[0].isTensor() || !waits(keys, arguments[0].toTensor())) return run();
  // Only a count of what is set is fetched even for an empty input.
  const std::string& name = schema.name();
  if (!arguments[0].toTensor().numel() && name != "aten::nonzero" && name != "aten::masked_select")
    return run();
  time_sync(name.c_str(), arguments[0].toTensor().device(), run);
}

// A functional collective's wait, which a subclass makes when its result is first used.
inline void waiting_op(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
  std::optional<timeline::Doing> waiting;
  if (is_watched()) waiting.emplace(this_thread(), kInCollectives);
  handle.redispatchBoxed(keys & kBelow, stack);
}

}  // namespace obsrt::transfers

namespace obsrt {

inline void register_transfer_kernels(Registrations& registrations, const NameSet& syncing_ops) {
  using c10::KernelFunction;
  auto& dispatcher = c10::Dispatcher::singleton();
  auto add = [&](const std::string& qualified, KernelFunction kernel) {
    const size_t dot = std::min(qualified.find('.'), qualified.size());
    const c10::OperatorName name(qualified.substr(0, dot),
                                 qualified.substr(std::min(dot + 1, qualified.size())));
    registrations.push_back(dispatcher.registerImpl(name, transfers::kKey, std::move(kernel),
                                                    std::nullopt, nullptr, "obsrt"));
  };
  add("aten::copy_", KernelFunction::makeFromUnboxedFunction(TORCH_FN(transfers::copy)));
  add("_c10d_functional::wait_tensor",
      KernelFunction::makeFromBoxedFunction<&transfers::waiting_op>());
  for (const std::string& qualified : syncing_ops) {
    add(qualified, qualified == "aten::_local_scalar_dense"
                       ? KernelFunction::makeFromUnboxedFunction(TORCH_FN(transfers::read_scalar))
                       : KernelFunction::makeFromBoxedFunction<&transfers::syncing_op>());
  }
}

}  // namespace obsrt
