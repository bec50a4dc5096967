// The general path: ops with no typed kernel, mixed devices, modes and subclasses.
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <sys/syscall.h>

#include "detail.h"
#include "early.h"
#include "inspect.h"
#include "placement.h"

// Unlike at::get_num_threads, it never sets the number for a new thread.
extern "C" [[gnu::weak]] int omp_get_max_threads();

namespace obsrt {
namespace {

// Moves on whenever an op is deleted, since a new op may then reuse its handle.
std::atomic<uint64_t> operators_epoch = 0;

struct DeletionListener final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle&) override { ++operators_epoch; }
};

Operator& operator_of(Thread& thread, const c10::OperatorHandle& handle) {
  const uint64_t epoch = operators_epoch.load(std::memory_order_relaxed);
  if (thread.operators_epoch != epoch) [[unlikely]] {
    thread.operators.clear();
    thread.operators_epoch = epoch;
  }
  Operator*& known = thread.operators[handle];
  if (!known) known = &operator_named(handle.operator_name());
  return *known;
}

Devices devices_of(c10::ArrayRef<c10::IValue> arguments, bool scan_inputs) {
  Devices devices;
  if (scan_inputs) {
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor) { devices.add(tensor); });
    }
  }
  devices.holds_input = !devices.chosen.is_cpu() && devices.chosen.has_index();
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) devices.request(argument.toDevice());
  }
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) devices.add(argument.toGenerator());
  }
  return devices;
}

// Where an op runs once its inputs are placed: host arguments aside, they now agree.
c10::Device placed_device(const PlacedCall& call) {
  return devices_of(call.arguments(), true).chosen;
}

void run_mixed(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack, Operator& op,
               Span& span) {
  const size_t arity = handle.schema().arguments().size();
  PlacedCall call(op, torch::jit::last(*stack, arity));
  torch::jit::drop(*stack, arity);

  Stack results;
  auto run = [&](bool moved) {
    results = call.arguments();
    span.restart(placed_device(call));
    // Moved inputs have other dispatch keys, so the call has to start from the top.
    moved ? handle.callBoxed(&results) : handle.redispatchBoxed(keys, &results);
  };
  const bool moved = call.prepare();
  try {
    run(moved);
  } catch (const std::exception& error) {
    if (!call.recover(error)) throw;
    run(true);
  }
  call.finish(results);
  std::move(results.begin(), results.end(), std::back_inserter(*stack));
}

void run_timed(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack, Thread& thread,
               Operator& op, const Devices& devices) {
  Span span(thread, op, devices.chosen);
  std::optional<timeline::Doing> collective;
  if (op.is_collective) collective.emplace(thread, kInCollectives);
  try {
    if (devices.mixed() ||
        (!devices.chosen.is_cpu() && ops_with_host_arguments.contains(op.name))) {
      run_mixed(handle, keys, stack, op, span);
    } else {
      handle.redispatchBoxed(keys, stack);
    }
  } catch (...) {
    span.fail();
    throw;
  }
}

void run_watched(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack,
                 Thread& thread, Operator& op, const Devices& devices) {
  if (thread.checks_reads && devices.chosen.is_cpu()) [[unlikely]] {
    const auto arguments = torch::jit::last(*stack, handle.schema().arguments().size());
    const std::optional<Unfinished> read = early::among(thread, arguments);
    run_timed(handle, keys, stack, thread, op, devices);
    if (read) early::report(thread, *read, op, handle.schema(), *stack);
    return;
  }
  if (!devices.holds_input || --thread.until_sample > 0) {
    return run_timed(handle, keys, stack, thread, op, devices);
  }
  static const Callback &begin = *new Callback("_obsrt::begin_sample"),
                        &end = *new Callback("_obsrt::end_sample");
  thread.until_sample = begin({op.name, devices.chosen})[0].toInt();
  run_timed(handle, keys, stack, thread, op, devices);
  end({});
}

}  // namespace

void report_slow_host_op(const Operator& op, int64_t ns) {
  const int threads = omp_get_max_threads ? omp_get_max_threads() : 1;
  if (!session.has_copied && (threads == 1 || threads == session.harmless_threads)) return;
  static const Callback& report = *new Callback("_obsrt::slow_on_host");
  if (!report({op.name, ns / 1e9, threads})[0].toBool()) session.harmless_threads = threads;
}

bool is_traced(DispatchKeySet keys) {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  return keys.has(DispatchKey::Python) &&
         (keys.has_backend(c10::BackendComponent::MetaBit) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE).has_value() ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL).has_value());
}

c10::Device with_index(c10::Device device) noexcept {
  if (device.has_index() || device.is_meta() || !c10::impl::hasDeviceGuardImpl(device.type())) {
    return device;
  }
  try {
    return c10::impl::getDeviceGuardImpl(device.type())->getDevice();
  } catch (const std::exception&) {
    return device;  // the op failed for the same reason, and reports it
  }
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

void boxed_kernel(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
  const DispatchKeySet below = keys & kBelowOpKey;
  if (!is_active()) {
    // A thread's keys are its own to clear. From here on it dispatches as if never watched.
    c10::impl::tls_set_dispatch_key_included(kOpKey, false);
    c10::impl::tls_set_dispatch_key_included(kTransferKey, false);
    return handle.redispatchBoxed(below, stack);
  }
  Thread& thread = this_thread();
  Operator& op = operator_of(thread, handle);
  if (op.bookkeeping) return handle.redispatchBoxed(below, stack);
  if (is_traced(keys)) {
    const Unwatched traced(thread);
    c10::impl::ExcludeDispatchKeyGuard parts(kOpKey);
    return handle.redispatchBoxed(below, stack);
  }
  if (thread.running || !thread.join_session()) {
    c10::impl::ExcludeDispatchKeyGuard parts(kOpKey);
    return handle.redispatchBoxed(below, stack);
  }

  const auto arguments = torch::jit::last(*stack, handle.schema().arguments().size());
  const Devices devices = devices_of(arguments, !plainly_on_cpu(keys));
  Outermost outermost(thread, op);
  std::optional<detail::Op> detailed;
  if (thread.takes_detour && detail::attend(thread)) detailed.emplace(thread, op, devices);
  auto run = [&] { run_watched(handle, below, stack, thread, op, devices); };
  session.inspects ? inspect::around(thread, op, handle.schema(), *stack, run) : run();
}

void register_boxed_fallback(Registrations& registrations) {
  auto& dispatcher = c10::Dispatcher::singleton();
  ++operators_epoch;  // deletions went unheard while the probe was not installed
  registrations.push_back(dispatcher.addRegistrationListener(std::make_unique<DeletionListener>()));
  registrations.push_back(dispatcher.registerFallback(
      kOpKey, c10::KernelFunction::makeFromBoxedFunction<&boxed_kernel>(), "obsrt"));
}

}  // namespace obsrt
