// Containers whose memory is not malloc's.
//
// glibc reserves 64 MiB of address space for each thread that calls malloc, which ends a job under
// `ulimit -v`. And a small block that outlives its neighbours keeps a freed tensor's place in the
// program's heap from being used again.
#pragma once

#include <sys/mman.h>

#include <charconv>
#include <map>
#include <memory_resource>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace obsrt::own {

class Pages final : public std::pmr::memory_resource {
  void* do_allocate(size_t bytes, size_t) override {
    void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return at == MAP_FAILED ? throw std::bad_alloc() : at;
  }
  void do_deallocate(void* at, size_t bytes, size_t) override { munmap(at, bytes); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

inline std::mutex mutex;  // the last to be taken
inline auto& pool = *new std::pmr::unsynchronized_pool_resource({0, 4096}, new Pages);

template <class T>
struct Allocator {
  using value_type = T;

  Allocator() = default;
  template <class Other>
  Allocator(const Allocator<Other>&) {}
  bool operator==(const Allocator&) const = default;

  T* allocate(size_t count) {
    std::lock_guard lock(mutex);
    return static_cast<T*>(pool.allocate(count * sizeof(T), alignof(T)));
  }
  void deallocate(T* at, size_t count) {
    std::lock_guard lock(mutex);
    pool.deallocate(at, count * sizeof(T), alignof(T));
  }
};

using String = std::basic_string<char, std::char_traits<char>, Allocator<char>>;
template <class T>
using Vector = std::vector<T, Allocator<T>>;
template <class Key, class T>
using Map =
    std::unordered_map<Key, T, std::hash<Key>, std::equal_to<>, Allocator<std::pair<const Key, T>>>;
template <class Key, class T>
using SortedMap = std::map<Key, T, std::less<>, Allocator<std::pair<const Key, T>>>;

inline void append(String& text, std::string_view part) { text += part; }

inline void append(String& text, std::integral auto number) {
  char digits[24];
  text.append(digits, std::to_chars(digits, std::end(digits), number).ptr);
}

// Of texts and whole numbers.
template <class... Parts>
String join(const Parts&... parts) {
  String text;
  (append(text, parts), ...);
  return text;
}

// As a JSON string. A custom op's or function's name is anyone's.
inline String quoted(std::string_view name) {
  String text = "\"";
  for (const char c : name) text += c < ' ' || c > '~' || c == '"' || c == '\\' ? '?' : c;
  return text += '"';
}

}  // namespace obsrt::own
