// Numbers for the lines and modules of ops. obsrt/agent/events/op_lines.py has their names.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include "detail.h"

namespace obsrt::origins {

constexpr size_t kMaxNodes = 1 << 18;

struct Origin {
  int64_t id = 0, step = 0;
};

struct State {
  std::mutex mutex;  // never held around Python code
  own::Map<uint64_t, int64_t> by_stack;
  own::Map<uint64_t, Origin> by_node;  // of autograd's graph
};

inline std::atomic<State*> state = new State;

inline int64_t of_this_stack(Thread& thread) {
  static const Callback& ask = *new Callback("_obsrt::origin");
  State& known = *state;
  const Module* module = frames::are_readable() ? detail::current_module(thread) : nullptr;
  uint64_t hash = 0;
  if (frames::are_readable()) {
    frames::walk(frames::innermost(), [&](frames::Address code, frames::Address position) {
      hash = stacks::mix(stacks::mix(hash, code), position);
      return false;
    });
  }
  if (hash) {
    hash = stacks::mix(hash, reinterpret_cast<uint64_t>(module));
    std::lock_guard lock(known.mutex);
    if (const auto found = known.by_stack.find(hash); found != known.by_stack.end())
      return found->second;
  }
  const int64_t id = ask({module ? module->name : ""})[0].toInt();
  std::lock_guard lock(known.mutex);
  if (hash && id) known.by_stack[hash] = id;
  return id;
}

inline Origin of_node(uint64_t thread, uint64_t sequence) {
  State& known = *state;
  std::lock_guard lock(known.mutex);
  const auto found = known.by_node.find(detail::node_key(thread, sequence));
  return found == known.by_node.end() ? Origin{} : found->second;
}

inline bool is_in_backward() { return bool(torch::autograd::get_current_node()); }

// In a backward pass, that of the op which is being differentiated.
inline Origin of_this_op(Thread& thread) {
  int64_t id = 0;
  if (const auto node = torch::autograd::get_current_node(); node && !at::GradMode::is_enabled())
    id = of_node(node->thread_id(), node->sequence_nr()).id;
  return {id ? id : of_this_stack(thread), thread.arena->step()};
}

// The nodes that this thread has made from number `first` on.
inline void claim_nodes(uint64_t first, Origin origin) {
  State& known = *state;
  std::lock_guard lock(known.mutex);
  if (known.by_node.size() > kMaxNodes) known.by_node.clear();
  for (uint64_t each = first; each < at::sequence_number::peek(); ++each)
    known.by_node[detail::node_key(at::RecordFunction::currentThreadId(), each)] = origin;
}

}  // namespace obsrt::origins
