// Looks at the tensors of each copy for signs that it was needless or slow.
// obsrt/agent/events/waste.py does the same for the Python probe, and gives the reasons.
#pragma once

#include "locations.h"

namespace obsrt::waste {

enum Sign { kRoundTrip, kUnchanged, kUnpinned, kSigns };  // as in obsrt/record/keys.py

constexpr int64_t kWorthPinningBytes = 64 << 10;
constexpr size_t kRememberedUploads = 4000;

inline uint64_t shape_of(const at::Tensor& tensor) {
  uint64_t hash = 1;
  for (const int64_t size : tensor.sizes()) hash = locations::mix(hash, size);
  return hash;
}

inline void count(Thread& thread, Sign sign, int64_t site, int64_t bytes) {
  const auto known = thread.rows.signs.find(site * kSigns + sign);
  Tally* row = known == thread.rows.signs.end() ? nullptr : known->second;
  if (!row) [[unlikely]] {
    static const Callback& ask = *new Callback("_obsrt::sign_row", Callback::kInAnyOp);
    const auto answer =
        ask({reinterpret_cast<int64_t>(&*thread.arena), site, int64_t{sign}})[0].toIntVector();
    if (!(row = reinterpret_cast<Tally*>(answer[0]))) return;
    if (answer[1]) thread.rows.signs[site * kSigns + sign] = row;
  }
  row->count(*thread.arena, 0, bytes);
}

inline bool returns(Thread& thread, const Download& download, const at::Tensor& from,
                    const Location& here) {
  const Location& there = download.location;
  return download.round == thread.arena->round() &&
         (download.storage._unsafe_get_target() == from.storage().unsafeGetStorageImpl() ||
          (download.shape == shape_of(from) && here.function == there.function &&
           here.line >= there.line));
}

inline bool is_unchanged(Thread& thread, const at::Tensor& from) {
  const c10::Storage& storage = from.storage();
  if (!storage.resizable() || from.is_inference()) return false;
  const uint64_t content = locations::mix(
      locations::mix(shape_of(from),
                     from.unsafeGetTensorImpl()->version_counter().current_version()),
      from.storage_offset());
  const auto known = thread.uploads.find(storage.unsafeGetStorageImpl());
  if (known != thread.uploads.end())
    return std::exchange(known->second.content, content) == content;
  if (thread.uploads.size() >= kRememberedUploads) thread.uploads.clear();
  thread.uploads.emplace(storage.unsafeGetStorageImpl(),
                         Upload{storage.getWeakStorageImpl(), content});
  return false;
}

inline void downloaded(Thread& thread, const at::Tensor& to, const Location& location) {
  thread.download = {location, to.storage().getWeakStorageImpl(), shape_of(to),
                     thread.arena->round()};
}

inline void uploaded(Thread& thread, const at::Tensor& from, const Location& location) {
  const int64_t bytes = from.nbytes();
  if (thread.download && returns(thread, *thread.download, from, location)) {
    const int64_t other = thread.download->location.site;
    count(thread, kRoundTrip, location.site, bytes);
    if (other != location.site) count(thread, kRoundTrip, other, bytes);
  } else if (is_unchanged(thread, from)) {
    count(thread, kUnchanged, location.site, bytes);
  }
  thread.download.reset();
  if (bytes >= kWorthPinningBytes && !from.is_pinned())
    count(thread, kUnpinned, location.site, bytes);
}

}  // namespace obsrt::waste
