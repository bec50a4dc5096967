#include "arena.h"

#include <sys/mman.h>

#include "session.h"

namespace obsrt {

char* Region::at(int64_t offset) {
  const int64_t index = offset / kChunk;
  if (index >= count_) return nullptr;
  if (index > 0 && !chunks_[index]) chunks_[index] = after(chunks_[index - 1]);
  return chunks_[index] ? chunks_[index] + offset % kChunk : nullptr;
}

bool Region::write(int64_t offset, std::string_view text) {
  while (!text.empty()) {
    char* to = at(offset);
    if (!to) return false;
    const size_t bytes = text.copy(to, kChunk - offset % kChunk);
    offset += bytes, text.remove_prefix(bytes);
  }
  return true;
}

char* Region::after(char* chunk) const {
  void* made = is_shared_ ? mremap(chunk, 0, 2 * kChunk, MREMAP_MAYMOVE)
                          : mmap(nullptr, 2 * kChunk, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (made == MAP_FAILED) return nullptr;
  munmap(made, kChunk);
  return static_cast<char*>(made) + kChunk;
}

int64_t Arena::append(std::string_view name, int64_t words) {
  constexpr int64_t kChunkWords = Region::kChunk / 8;
  std::lock_guard lock(session.mutex);
  int64_t first = values_used_;
  if (first % kChunkWords + words > kChunkWords) first += kChunkWords - first % kChunkWords;
  const own::String line = own::join("[", first, ",", name, "]\n");
  if (!values_.at(8 * first) || !keys_.write(keys_used_, line)) {
    ++*reinterpret_cast<std::atomic<int64_t>*>(values_.at(8 * kDroppedRows));
    return name.starts_with(R"("ops",)") ? kOtherOps : 0;
  }
  values_used_ = first + (words + 7) / 8 * 8;
  keys_used_ += line.size();
  return first;
}

void Arena::add_step(std::span<const int64_t> words) {
  const int64_t index = steps_[0][0]++;
  std::atomic<int64_t>* slot = steps_[1 + index % kStepSlots];
  slot[0] = 0;
  int64_t check = index;
  for (size_t i = 0; i < kStepWords - 2; ++i) {
    const int64_t word = i < words.size() ? words[i] : 0;
    slot[2 + i].store(word, std::memory_order_release);
    check ^= word;
  }
  slot[1].store(check, std::memory_order_release);
  slot[0].store(index + 1, std::memory_order_release);
}

void Arena::add_event(std::string_view line) {
  if (!trace_.dropped && events_.write(trace_.used, line)) {
    trace_.used += line.size();
  } else {
    ++trace_.dropped;
  }
}

void Buckets::set(const double seconds[kBuckets]) {
  for (int i = 0; i < kBuckets; ++i) {
    bounds_[i] = seconds[i] > 0 && seconds[i] < 9e9 ? int64_t(seconds[i] * 1e9) : INT64_MAX;
  }
  for (int bits = 0; bits < kBits; ++bits) {
    int bucket = 0;
    while ((int64_t{1} << bits) > bound(bucket)) ++bucket;
    first_[bits] = bucket;
  }
}

}  // namespace obsrt
