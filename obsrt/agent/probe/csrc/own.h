// Containers whose memory is not malloc's.
//
// glibc reserves 64 MiB of address space for each thread that calls malloc, which ends a job under
// `ulimit -v`. And a small block that outlives its neighbours keeps a freed tensor's place in the
// program's heap from being used again.
#pragma once

#include <charconv>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace obsrt::own {

std::mutex& mutex();  // to hold around a fork
void* allocate(size_t bytes, size_t alignment);
void deallocate(void* at, size_t bytes, size_t alignment);

template <class T>
struct Allocator {
  using value_type = T;

  Allocator() = default;
  template <class Other>
  Allocator(const Allocator<Other>&) {}
  bool operator==(const Allocator&) const = default;

  T* allocate(size_t count) {
    return static_cast<T*>(own::allocate(count * sizeof(T), alignof(T)));
  }
  void deallocate(T* at, size_t count) { own::deallocate(at, count * sizeof(T), alignof(T)); }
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
String quoted(std::string_view name);

}  // namespace obsrt::own
