// A few steps are looked at op by op: to name the modules, to learn whose each part of the backward
// pass is, to time the phases on the device, and for a trace.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include "levels.h"
#include "sampler.h"
#include "stack_dumper.h"
#include "timeline.h"
#include "watch.h"

namespace obsrt::detail {

// Such an op costs about 2 us more. Each is followed by 2 ms without detail, so that is 0.1%.
constexpr int64_t kPauseForEachOp = 2'000'000, kMostSavedUp = 4000 * kPauseForEachOp;
constexpr int kFirstSteps = 3, kOpsForAName = 300, kCostOfACallback = 30, kMaxMarks = 256;
constexpr size_t kMaxNodes = 1 << 17;
constexpr double kKeptOfEarlierSteps = 0.7;

inline bool is_affordable(const Thread& thread, int64_t credit = 0) {
  return thread.detail.affordable_at <= steady_ns() + credit;
}

inline void turn(Thread& thread, bool on) {
  Detail& detail = thread.detail;
  if (detail.cost) {
    detail.affordable_at = std::max(detail.affordable_at, steady_ns() - kMostSavedUp) +
                           std::exchange(detail.cost, 0) * kPauseForEachOp;
  }
  if (on && !detail.is_on) detail.sequence = at::sequence_number::peek();
  if ((detail.is_on = on)) thread.takes_detour = true;
}

// At the start of a step.
inline void decide(Thread& thread) {
  Detail& detail = thread.detail;
  turn(thread, false);
  const bool is_first = detail.steps++ < kFirstSteps;
  // For a model that the sampler does not know, it borrows from the time to come.
  const int64_t credit = thread.has_unnamed_module ? kMostSavedUp : 0;
  if (session.anatomy == Anatomy::kOff || !(is_first || session.anatomy == Anatomy::kFull ||
                                            trace::is_on || is_affordable(thread, credit)))
    return;
  thread.has_unnamed_module = false;
  turn(thread, true);
  detail.cost = kCostOfACallback;
  std::lock_guard lock(shared.mutex);
  shared.backward_ns *= kKeptOfEarlierSteps;
  for (auto& [_, module] : shared.by_name) module.backward_ns *= kKeptOfEarlierSteps;
}

// At an op that has taken the detour. True if it is to be looked at.
inline bool attend(Thread& thread) {
  stack_dumper::resume();
  if (session.anatomy == Anatomy::kOff) return thread.takes_detour = bool(session.inspects), false;
  sampler::start();
  thread.python = frames::this_thread();
  if (!thread.is_in_step) {
    const bool goes_on = thread.detail.is_on && thread.detail.cost < kOpsForAName;
    if (!goes_on) turn(thread, thread.has_unnamed_module && is_affordable(thread));
    thread.has_unnamed_module = false;
  }
  const bool is_on = thread.detail.is_on || trace::is_on || session.anatomy == Anatomy::kFull;
  thread.takes_detour = is_on || session.inspects;
  return is_on;
}

// The module that this thread is calling, which gets its name now if it has none.
inline Module* current_module(Thread& thread) {
  frames::Address address = 0;
  frames::walk_frames([&](frames::Address code, frames::Address locals) {
    return code == module_call && (address = frames::InPlace::read(locals) & ~frames::kTags);
  });
  if (!address) return nullptr;
  auto find = [&] {
    std::lock_guard lock(shared.mutex);
    return shared.module_at(address);
  };
  if (Module* known = find()) return known;
  std::vector<int64_t> stack;
  frames::walk_frames([&](frames::Address code, frames::Address locals) {
    stack.insert(stack.end(), {int64_t(code), int64_t(locals)});
    return false;
  });
  static const Callback& name = *new Callback("_obsrt::name_modules");
  thread.detail.cost += kCostOfACallback;
  name({stack});
  return find();
}

// A thread numbers the nodes that it makes.
inline uint64_t node_key(uint64_t thread, uint64_t sequence) { return thread << 44 ^ sequence; }

// The nodes made since the last op, as by a custom function, are this module's too.
inline void claim_nodes(Thread& thread, Module* module) {
  const uint64_t next = at::sequence_number::peek(), id = at::RecordFunction::currentThreadId();
  const uint64_t first = std::exchange(thread.detail.sequence, next);
  if (!module || first == next || !thread.detail.is_on) return;
  std::lock_guard lock(shared.mutex);
  if (shared.by_node.size() > kMaxNodes) shared.by_node.clear();
  for (uint64_t each = first; each < next; ++each) shared.by_node[node_key(id, each)] = module;
}

// What Python needs to record an event at the end of a phase. False if it need not be called.
inline bool count_mark(Detail& detail) {
  detail.times_device &= detail.is_on && ++detail.marks <= kMaxMarks;
  if (detail.times_device) detail.cost += kCostOfACallback;
  return detail.times_device;
}

inline Phase phase_on_device(const Thread& thread) {
  const bool may_be_forward = thread.phase == kOther || thread.phase == kOptimizer;
  return may_be_forward && thread.detail.was_in_module ? kForward : Phase(thread.phase);
}

// Around an op.
class Op {
 public:
  Op(Thread& thread, const Operator& op, const Devices& devices) : thread_(thread), op_(op) {
    const timeline::Own ours(thread);
    Detail& detail = thread.detail;
    ++detail.cost;
    if (devices.holds_input) detail.device = devices.chosen.index();
    module_ = current_module(thread);
    if (thread.phase != kBackward && detail.was_in_module != bool(module_)) {
      static const Callback& mark = *new Callback("_obsrt::mark_phase");
      if (count_mark(detail))
        mark({int64_t{phase_on_device(thread)}, int64_t{detail.device}, false});
      detail.was_in_module = module_;
    }
    detail.last_module = module_ || detail.nodes.empty() ? module_ : detail.nodes.back().module;
    start_ = ticks();
  }
  ~Op() {
    const int64_t end = ticks();
    const timeline::Own ours(thread_);
    if (trace::is_on)
      trace::write(thread_, "op", op_.name, start_, thread_.detail.last_module, end);
    claim_nodes(thread_, module_);
    levels::look(thread_, false);
  }
  Op(const Op&) = delete;

 private:
  Thread& thread_;
  const Operator& op_;
  Module* module_;
  int64_t start_;
};

// After a compiled region, which Python has entered.
inline void region(Thread& thread, const Operator& op, int device) noexcept {
  Detail& detail = thread.detail;
  if (device >= 0) detail.device = device;
  ++detail.cost;
  try {
    const timeline::Own ours(thread);
    Module* module = current_module(thread);
    claim_nodes(thread, module);
    if (thread.phase != kBackward) detail.was_in_module = module;
    if (trace::is_on) trace::write(thread, "op", op.name, thread.region_start, module);
  } catch (const std::exception&) {
    // A C function cannot pass it on, and the module stays unnamed for now.
  }
}

inline std::unique_ptr<at::ObserverContext> begin_node(const at::RecordFunction& node) {
  Detail& detail = this_thread().detail;
  std::lock_guard lock(shared.mutex);
  // After a node, the engine sums its gradients into those that wait, which for a tied weight takes
  // longer than the node. If another thread or pass came between, this thread was waiting instead.
  if (detail.ended_in_turn == shared.turns++ && detail.ended.module) {
    const int64_t ns = ns_since(detail.ended.start);
    detail.ended.module->backward_ns += ns;
    if (!detail.nodes.empty()) detail.nodes.back().inner_ns += ns;
  }
  const auto known = shared.by_node.find(node_key(node.forwardThreadId(), node.seqNr()));
  // A gradient is accumulated straight after its node, and a checkpoint has nodes inside its own.
  Module* module = known != shared.by_node.end() ? known->second
                   : !detail.nodes.empty()       ? detail.nodes.back().module
                   : node.seqNr() < 0            ? detail.last_node_module
                                                 : nullptr;
  detail.nodes.push_back({detail.last_node_module = module, ticks(), 0});
  return nullptr;
}

inline void end_node(const at::RecordFunction& function, at::ObserverContext*) {
  Thread& thread = this_thread();
  auto& nodes = thread.detail.nodes;
  if (nodes.empty()) return;
  const Detail::Node node = nodes.back();
  nodes.pop_back();
  const int64_t ns = ns_since(node.start);
  if (!nodes.empty()) nodes.back().inner_ns += ns;
  if (trace::is_on) {
    const timeline::Own ours(thread, thread.running);
    trace::write(thread, "node", function.name(), node.start, node.module);
  }
  std::lock_guard lock(shared.mutex);
  if (node.module) node.module->backward_ns += ns - node.inner_ns;
  thread.detail.ended = {node.module, ticks(), 0};
  thread.detail.ended_in_turn = shared.turns;
}

// Around a backward pass. PyTorch hands the callback on to the threads that work for this one.
class Pass {
 public:
  Pass()
      : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(begin_node, end_node)
                                                 .scopes({at::RecordScope::BACKWARD_FUNCTION}))) {
    std::lock_guard lock(shared.mutex);
    ++shared.turns;
  }
  ~Pass() {
    at::removeCallback(callback_);
    std::lock_guard lock(shared.mutex);
    shared.backward_ns += ns_since(start_);
    ++shared.turns;
  }
  Pass(const Pass&) = delete;

 private:
  const at::CallbackHandle callback_;
  const int64_t start_ = ticks();
};

}  // namespace obsrt::detail
