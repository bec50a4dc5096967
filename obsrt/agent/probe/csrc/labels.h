// Slots for op and device names, and what the probe remembers about each operator.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "arena.h"

namespace obsrt {

// obsrt/record/keys.py states the same limits for the Python probe and the manual.
constexpr int kOpSlots = 1024;    // slot 0 is `other`
constexpr int kDeviceSlots = 64;  // slot 0 is `other`, slot 1 is the CPU
constexpr int kCpuSlot = 1;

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
inline Names& op_names = *new Names({"other"}, kOpSlots);
inline Names& device_names = *new Names({"other", "cpu"}, kDeviceSlots);

// Slot + 1 by device type and index + 1; zero until first use.
inline std::atomic<uint8_t> device_slots[c10::COMPILE_TIME_MAX_DEVICE_TYPES][256];

[[gnu::always_inline]] inline int device_slot(c10::Device device) {
  if (device.is_cpu()) return kCpuSlot;
  auto& known =
      device_slots[static_cast<int>(device.type())][static_cast<uint8_t>(device.index() + 1)];
  if (!known.load(std::memory_order_relaxed)) [[unlikely]] {
    known.store(device_names.slot(device.str()) + 1, std::memory_order_relaxed);
  }
  return known.load(std::memory_order_relaxed) - 1;
}

using NameSet = std::unordered_set<std::string>;

// `SET_UP_OPS` of obsrt/agent/events/transfers.py.
inline NameSet& set_up_ops = *new NameSet;

// One overload of one op.
struct Operator {
  explicit Operator(const c10::OperatorName& qualified)
      : name(qualified.name),
        overload(qualified.overload_name),
        bookkeeping(name.starts_with("profiler::") || name.starts_with("prim::")),
        is_collective(name.starts_with("c10d::") || name.starts_with("_c10d_functional")),
        is_work(!set_up_ops.contains(name)) {}

  [[gnu::always_inline]] int slot() {
    int known = slot_.load(std::memory_order_relaxed);
    if (known < 0) [[unlikely]] {
      slot_.store(known = op_names.slot(name), std::memory_order_relaxed);
    }
    return known;
  }

  const std::string name, overload;
  const bool bookkeeping;  // a profiler mark or a query, not work
  const bool is_collective, is_work;
  // Asked of Python on the first call that needs them; see placement.h.
  std::atomic<const std::vector<int64_t>*> roles = nullptr;

 private:
  std::atomic<int> slot_ = -1;
};

inline Operator& operator_named(const c10::OperatorName& name) {
  static auto& known = *new std::unordered_map<c10::OperatorName, Operator>;
  std::lock_guard lock(shared_mutex);
  return known.try_emplace(name, name).first->second;
}

}  // namespace obsrt
