#include "own.h"

#include <sys/mman.h>

#include <memory_resource>

namespace obsrt::own {
namespace {

class Pages final : public std::pmr::memory_resource {
  void* do_allocate(size_t bytes, size_t) override {
    void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return at == MAP_FAILED ? throw std::bad_alloc() : at;
  }
  void do_deallocate(void* at, size_t bytes, size_t) override { munmap(at, bytes); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

struct Heap {
  std::mutex mutex;
  std::pmr::unsynchronized_pool_resource pool{{0, 4096}, new Pages};
};

Heap& heap = *new Heap;

}  // namespace

std::mutex& mutex() { return heap.mutex; }

void* allocate(size_t bytes, size_t alignment) {
  std::lock_guard lock(heap.mutex);
  return heap.pool.allocate(bytes, alignment);
}

void deallocate(void* at, size_t bytes, size_t alignment) {
  std::lock_guard lock(heap.mutex);
  heap.pool.deallocate(at, bytes, alignment);
}

String quoted(std::string_view name) {
  String text = "\"";
  for (const char c : name) text += c < ' ' || c > '~' || c == '"' || c == '\\' ? '?' : c;
  return text += '"';
}

}  // namespace obsrt::own
