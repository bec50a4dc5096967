// From a copy or a sync to its rows, by the Python stack that led to it.
//
// A site depends only on the frames up to the first that is the user's own. So the walk hashes
// frame after frame, and ends at the first hash that the thread knows. For a stack that it does not
// know, obsrt/agent/probe/locations.py finds the rows, and says which frame decided them.
#pragma once

#include "stacks.h"
#include "watch.h"

namespace obsrt::locations {

// obsrt/agent/slow_path.py sets these.
struct SlowPath {
  Counter blocks, in_backward;
};
inline const SlowPath* slow_path = nullptr;

// Moves on before Python lets go of the code whose addresses went into the hashes.
inline std::atomic<uint64_t> epoch = 0;

constexpr frames::Address kWholeStack = 0, kAskAgain = -1;

using stacks::mix;

// Calls `visit(hash, code)` for each frame and for the stack's end, until it returns true.
template <class Visit>
C10_ALWAYS_INLINE void walk(Thread& thread, uint64_t hash, Visit visit) {
  auto step = [&](frames::Address code, frames::Address position) {
    return visit(hash = mix(mix(hash, code), position), code);
  };
  if (frames::walk(frames::innermost(), step) || step(kWholeStack, 0) || !thread.is_worker) return;
  // Autograd's threads go on with the frames of the one thread that waits in backward(). It cannot
  // leave that call while the mutex is held.
  std::lock_guard lock(shared_mutex);
  int callers = 0;
  frames::Address caller = 0;
  Thread::for_each([&](const Thread& each) {
    if (each.backward_caller) ++callers, caller = each.backward_caller;
  });
  if (callers == 1) frames::walk(caller, step);
}

struct Event {
  const Operator& op;
  c10::Device from, to;  // the same, for a sync alone
  bool blocks;
  const char* kernel = "";  // as in OriginKey

  uint64_t hash() const {
    auto bits = [](c10::Device device) { return uint64_t{std::bit_cast<uint16_t>(device)}; };
    return mix(mix(reinterpret_cast<uint64_t>(kernel), reinterpret_cast<uint64_t>(&op)),
               bits(from) << 32 | bits(to) << 8 | blocks);
  }
};

[[gnu::cold, gnu::noinline]] inline Location ask(Thread& thread, const Event& event,
                                                 bool remember) {
  static const Callback& rows = *new Callback("_obsrt::place_rows", Callback::kInAnyOp);
  const auto arena = reinterpret_cast<int64_t>(&*thread.arena);
  const auto answer =
      rows({arena, event.op.name, event.from, event.to, event.blocks, event.kernel})[0]
          .toIntVector();
  if (answer.size() < 7) return {};
  const Location location{reinterpret_cast<Tally*>(answer[0]),
                          reinterpret_cast<Durations*>(answer[1]),
                          reinterpret_cast<Tally*>(answer[2]),
                          answer[3],
                          answer[4],
                          answer[5]};
  if (location.copies) session.has_copied = true;
  const frames::Address deciding = answer[6];
  if (remember && deciding != kAskAgain) {
    walk(thread, event.hash(), [&](uint64_t hash, frames::Address code) {
      return code == deciding && (thread.rows.locations[hash] = location, true);
    });
  }
  return location;
}

C10_ALWAYS_INLINE Location find(Thread& thread, const Event& event) {
  const bool is_special = slow_path->blocks.load(std::memory_order_relaxed) ||
                          (slow_path->in_backward.load(std::memory_order_relaxed) &&
                           (thread.is_worker || thread.backward_depth));
  if (is_special || !frames::are_readable()) [[unlikely]]
    return ask(thread, event, false);
  auto& known = thread.rows.locations;
  if (const uint64_t now = epoch.load(); thread.rows.locations_epoch != now) [[unlikely]] {
    known.clear();
    thread.rows.locations_epoch = now;
  }
  const Location* found = nullptr;
  walk(thread, event.hash(), [&](uint64_t hash, frames::Address) {
    const auto entry = known.find(hash);
    return entry != known.end() && (found = &entry->second);
  });
  return found ? *found : ask(thread, event, true);
}

}  // namespace obsrt::locations
