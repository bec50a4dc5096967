// Finds reads of a non_blocking download that no wait has followed. After such a download, the
// thread's next CPU ops take the boxed kernel, which looks at their arguments.
#pragma once

#include "placement.h"

namespace obsrt::early {

constexpr size_t kMostDownloads = 64;
constexpr int64_t kOpsToCheck = 256;

// Changes with any wait, since another thread may wait on this one's behalf.
inline int64_t waits() {
  int64_t sum = 0;
  Thread::for_each([&](const Thread& each) {
    sum += each.totals[kSyncs].load() + each.totals[kCollectiveNs].load();
  });
  return sum;
}

inline const char* start_of(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

// Of a download that did not block, and so went to pinned memory.
inline void downloaded(Thread& thread, const at::Tensor& to, int64_t site) {
  if (!to.is_non_overlapping_and_dense()) return;
  auto& all = thread.unfinished;
  if (all.size() >= kMostDownloads) all.erase(all.begin());
  all.push_back(
      {to.storage().getWeakStorageImpl(), start_of(to), start_of(to) + to.nbytes(), site, waits()});
  thread.checks_reads = true;
  thread.reads_to_check = kOpsToCheck;
}

inline bool overlaps(const Unfinished& download, const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_nested() ||
      tensor.storage().unsafeGetStorageImpl() != download.storage._unsafe_get_target()) {
    return false;
  }
  const size_t known = tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : 1;
  return tensor.numel() && start_of(tensor) < download.end &&
         start_of(tensor) + known > download.begin;
}

inline bool overlaps(const Unfinished& download, c10::ArrayRef<c10::IValue> values) {
  bool found = false;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& each) { found |= overlaps(download, each); });
  return found;
}

inline std::optional<Unfinished> among(Thread& thread, c10::ArrayRef<c10::IValue> arguments) {
  std::erase_if(thread.unfinished, [now = waits()](const Unfinished& each) {
    return each.waits != now || each.storage.expired();
  });
  if (thread.unfinished.empty() || --thread.reads_to_check < 0) thread.forget_downloads();
  for (const Unfinished& each : thread.unfinished) {
    if (overlaps(each, arguments)) return each;
  }
  return std::nullopt;
}

// After an op that was given the download. A view of it, or a look at its shape, reads nothing.
inline void report(Thread& thread, const Unfinished& download, const Operator& op,
                   const c10::FunctionSchema& schema, const Stack& stack) {
  const std::string& name = op.name;
  if (name.ends_with("_like") || name.starts_with("aten::new_") || name == "aten::is_pinned" ||
      name == "aten::_has_compatible_shallow_copy_type" || name.starts_with("aten::set_")) {
    return;
  }
  const auto results = torch::jit::last(stack, schema.returns().size());
  bool is_kept = false;
  for (const c10::IValue& result : results) {
    for_each_tensor(result, [&](const at::Tensor& each) {
      is_kept |= each.defined() && each.has_storage() &&
                 each.storage().unsafeGetStorageImpl() == download.storage._unsafe_get_target();
    });
  }
  // numpy() and tolist() show only as resolve_conj.
  const bool reads_in_place = name == "aten::resolve_conj" || (schema.is_mutable() && op.is_work);
  if ((is_kept && !reads_in_place) || !thread.is_current()) return;
  std::erase_if(thread.unfinished, [&](const Unfinished& x) { return x.begin == download.begin; });
  static const Callback& tell = *new Callback("_obsrt::early_read");
  tell({reinterpret_cast<int64_t>(&*thread.arena), name, download.site});
}

}  // namespace obsrt::early
