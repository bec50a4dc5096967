// Looks at ops' tensors for the tracking of memory and the check of numerics, and at their errors.
#include "inspect.h"

#include "export.h"
#include "levels.h"
#include "numerics.h"
#include "placement.h"
#include "search.h"

namespace obsrt {
namespace {

// Nobody sees the ops that are called meanwhile: not obsrt, autograd, a mode or the profiler.
struct Unseen {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset |
          DispatchKeySet({kOpKey, kTransferKey, DispatchKey::ADInplaceOrView})};
  at::DisableRecordFunctionGuard unrecorded;
};

void track(bool on) {
  tracking::is_on = on;
  tracking::ops_left = tracking::kMaxOps;
  session.inspects = on || numerics::checker;
  if (on) Thread::for_each([](Thread& each) { each.takes_detour = true; });
  tracking::state.load()->prune();
}

void report(const std::vector<numerics::Fault>& faults) {
  static const Callback& tell = *new Callback("_obsrt::nonfinite");
  for (const numerics::Fault& each : faults) {
    const Stack is_taken =
        tell({each.op, each.origin.id, each.origin.step, each.in_backward, each.flaws, each.why});
    if (!is_taken[0].toBool()) continue;
    numerics::checker = nullptr;  // all else may follow from it
    session.inspects = bool(tracking::is_on);
    return;
  }
}

// A fault of the check itself ends the check, and nothing else.
template <class Use>
void with_checker(Use use) {
  numerics::Checker* checker = numerics::checker;
  if (!checker || numerics::captures) return;
  std::vector<numerics::Fault> faults;
  try {
    const Unseen unseen;
    std::lock_guard lock(checker->mutex);
    faults = use(*checker);
  } catch (const c10::Error& error) {
    numerics::checker = nullptr;
    static const Callback& say = *new Callback("_obsrt::numerics_failed");
    say({error.what_without_backtrace()});
  }
  report(faults);
}

class Check {
 public:
  Check(const Operator& op, const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
        origins::Origin origin)
      : call_{&op, origin, origins::is_in_backward()} {
    const std::string& name = op.name;
    if (name.find("empty") != name.npos || name.starts_with("aten::resize") || name == "aten::set_")
      call_.given_flaws = numerics::kNan;
    const bool overwrites = name == "aten::copy_";
    std::vector<at::Tensor> inputs;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& declared = schema.arguments()[i];
      const bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
      if (arguments[i].isDouble()) call_.given_flaws |= numerics::flaws_of(arguments[i].toDouble());
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        if (is_written) written_.push_back(tensor);
        if (!declared.is_out() && !(is_written && overwrites)) inputs.push_back(tensor);
      });
    }
    with_checker([&](numerics::Checker& checker) {
      call_.epoch = checker.epoch;
      for (const at::Tensor& each : inputs) {
        if (!look(checker, each, call_.inputs)) call_.given_flaws = numerics::kNan;
      }
      return std::vector<numerics::Fault>();
    });
  }

  void finish(std::vector<at::Tensor> made) {
    // A kernel's later results may be its workspace, which is not initialized.
    if (!call_.in_backward && made.size() > 1) made.resize(1);
    with_checker([&](numerics::Checker& checker) {
      for (const auto* list : {&written_, &made}) {
        for (const at::Tensor& each : *list) look(checker, each, call_.outputs);
      }
      checker.add(std::move(call_));
      return checker.is_due() ? checker.read(false) : std::vector<numerics::Fault>();
    });
  }

 private:
  // False if it may hold a flaw, and cannot be looked at.
  static bool look(numerics::Checker& checker, const at::Tensor& tensor,
                   std::vector<numerics::Seen>& into) {
    if (!tensor.defined() || !(tensor.is_floating_point() || tensor.is_complex())) return true;
    if (!is_plain(tensor) || tensor.is_complex() || tensor.itemsize() == 1) return false;
    if (tensor.numel() && tensor.storage().nbytes()) checker.look(tensor, into);
    return true;
  }

  numerics::Call call_;
  std::vector<at::Tensor> written_;
};

std::vector<const at::Tensor*> plain_tensors(c10::ArrayRef<c10::IValue> values) {
  std::vector<const at::Tensor*> found;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (is_plain(tensor)) found.push_back(&tensor);
    });
  }
  return found;
}

bool is_out_of_memory(std::string_view message) {
  auto says = [&](const char* words) { return message.find(words) != message.npos; };
  return says("DefaultCPUAllocator") || says("error: out of memory") || says("_ALLOC_FAILED");
}

}  // namespace

void inspect::around(Thread& thread, const Operator& op, const c10::FunctionSchema& schema,
                     Stack& stack, c10::function_ref<void()> run) {
  std::optional<timeline::Own> ours(std::in_place, thread);
  const origins::Origin origin = origins::of_this_op(thread);
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  std::optional<Check> check;
  if (numerics::checker && !op.is_collective) check.emplace(op, schema, arguments, origin);
  std::optional<tracking::Op> tracked;
  if (tracking::is_on) tracked.emplace(origin, plain_tensors(arguments));
  const Stack held = arguments.vec();  // in place of the stack's, which the op takes
  const std::vector<const at::Tensor*> given = plain_tensors(held);
  std::vector<const c10::StorageImpl*> old;
  for (const at::Tensor* each : given) old.push_back(each->storage().unsafeGetStorageImpl());
  std::ranges::sort(old);
  const uint64_t first_node = at::sequence_number::peek();

  ours.reset();
  run();
  ours.emplace(thread);

  origins::claim_nodes(first_node, origin);
  const auto results = plain_tensors(torch::jit::last(stack, schema.returns().size()));
  if (tracked) tracked->finish(given, results);
  tracked.reset();
  if (tracking::is_on && --tracking::ops_left < 0) track(false);
  if (!check) return;
  std::vector<at::Tensor> made;
  for (const at::Tensor* each : results) {
    if (!std::ranges::binary_search(old, each->storage().unsafeGetStorageImpl()))
      made.push_back(*each);
  }
  if (schema.is_mutable() || !made.empty()) check->finish(std::move(made));
}

bool inspect::checks_numerics() { return numerics::checker; }

// The old states are left alone, since another thread may be in them.
void inspect::begin_afresh(bool checks_numerics) {
  origins::state = new origins::State;
  tracking::state = new tracking::State;
  tracking::is_on = false;
  numerics::checker = checks_numerics ? new numerics::Checker : nullptr;
  session.inspects = checks_numerics;
}

void inspect::end_step() {
  try {
    with_checker([](numerics::Checker& checker) { return checker.read(true); });
  } catch (const std::exception&) {
    // A C function cannot pass it on.
  }
}

int64_t note_failure(Thread& thread, const Operator& op, int device) noexcept {
  const int64_t start = ticks();
  try {
    std::string message;
    try {
      throw;
    } catch (const c10::Error& error) {
      message = error.what_without_backtrace();
      if (!dynamic_cast<const c10::OutOfMemoryError*>(&error) && !is_out_of_memory(message))
        return 0;
    }
    const timeline::Own ours(thread);
    static const Callback& tell = *new Callback("_obsrt::out_of_memory");
    tell({op.name, device_names.name(device), origins::of_this_op(thread).id,
          origins::is_in_backward(), message});
  } catch (...) {
    // The program's own error is on its way.
  }
  return ticks() - start;
}

void note_device(int slot) noexcept {
  try {
    const c10::Device device(device_names.name(slot));
    if (!device.has_index() || device.index() >= levels::kGpus) return;
    levels::gpu_type = device.type();
    if (levels::gpus_in_use.fetch_or(1u << device.index()) >> device.index() & 1) return;
    static const Callback& tell = *new Callback("_obsrt::first_use");
    tell({device});
  } catch (...) {
    // It is `other`, or the op is on its way out with an error.
  }
}

// Turns the tracking of memory on or off. What it has found stays.
OBSRT_EXPORT void obsrt_track(bool on) { track(on); }

OBSRT_EXPORT bool obsrt_is_out_of_memory(const char* message) { return is_out_of_memory(message); }

// The number of blocks, and for each: its bytes, its GPU or -1, its role, its origin and step, and
// its holder's origin. They are the tracked ones, and with `tools` all that a search finds. The
// caller holds the GIL, and the words last until the next call.
OBSRT_EXPORT const int64_t* obsrt_blocks(PyObject* tools) {
  static auto& words = *new own::Vector<int64_t>;
  words = {0};
  auto add = [](const c10::StorageImpl& block, search::Role role, origins::Origin made,
                int64_t holder) {
    if (block.sym_nbytes().is_heap_allocated()) return;
    words.insert(words.end(), {int64_t(block.nbytes()), block.device().index(), role, made.id,
                               made.step, holder});
    ++words[0];
  };
  try {
    std::optional<search::Search> search;
    search::Search::Blocks found;
    if (!python::is_none(tools)) {
      // Another thread's backward pass lets go of what its graph has saved at any moment.
      int passes = -origins::is_in_backward();
      Thread::for_each(
          [&](const Thread& each) { passes += each.backward_depth && !each.is_worker; });
      found = search.emplace(tools).run(passes <= 0);
    }
    tracking::for_each_block([&](const c10::StorageImpl& block, auto made, int64_t holder) {
      const auto known = found.extract(&block);
      add(block,
          known        ? known.mapped()
          : holder < 0 ? search::kOtherTensor
                       : search::kSaved,
          made, std::max<int64_t>(holder, 0));
    });
    for (const auto& [block, role] : found) add(*block, role, {}, 0);
  } catch (const std::exception&) {
    words[0] = 0;  // there is no memory left even for this
  }
  return words.data();
}

// With 1 the capture of a CUDA graph begins, and with -1 it ends.
OBSRT_EXPORT void obsrt_note_capture(int change) { numerics::captures += change; }

// Reads what the check of numerics has left, as at the end of a step.
OBSRT_EXPORT void obsrt_read_numerics() {
  if (this_thread().join_session()) inspect::end_step();
}

}  // namespace obsrt
