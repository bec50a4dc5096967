// Device and pinned memory of the simulated GPUs, with each device's accounts.
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <map>
#include <mutex>

#include "sim.h"

namespace obsrt::sim {
namespace {

struct Account {
  std::atomic<int64_t> allocated = 0, peak = 0, limit = INT64_MAX;
};

Account* accounts = nullptr;
int64_t capacity = 0;
std::atomic<bool> used = false;
bool in_bad_fork = false;

void charge(c10::DeviceIndex device, int64_t bytes) {
  TORCH_CHECK(!in_bad_fork,
              "Cannot re-initialize CUDA in forked subprocess. A GPU that the parent ",
              "has used, simulated or real, needs the 'spawn' start method.");
  used.store(true, std::memory_order_relaxed);
  Account& account = accounts[device];
  const int64_t total = account.allocated += bytes;
  if (total > std::min(capacity, account.limit.load())) {
    account.allocated -= bytes;
    using c10::CachingAllocator::format_size;
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                     format_size(bytes), " on the simulated GPU sim:", int{device},
                     ", which has a total capacity of ", format_size(capacity), " of which ",
                     format_size(capacity - total + bytes), " is free.");
  }
  for (int64_t peak = account.peak; total > peak;) account.peak.compare_exchange_weak(peak, total);
}

// A device allocation. It owns the CPU storage that kernels see in its place.
struct Block {
  Block(c10::DeviceIndex device, int64_t bytes) : device(device), bytes(bytes) {
    charge(device, bytes);
  }
  ~Block() { accounts[device].allocated -= bytes; }

  c10::DeviceIndex device;
  int64_t bytes;
  c10::Storage host;
};

void free_block(void* block) { delete static_cast<Block*>(block); }

c10::DataPtr to_data_ptr(std::unique_ptr<Block> block) {
  void* data = block->host.mutable_data();
  const c10::Device device(kSim, block->device);
  return {data, block.release(), &free_block, device};
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto block = std::make_unique<Block>(resolve(kSim), bytes);
    block->host = c10::Storage({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    return to_data_ptr(std::move(block));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}  // nothing is cached
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const Account& account = accounts[resolve({kSim, device})];
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* kind : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                       &stats.requested_bytes}) {
      (*kind)[0].current = account.allocated;
      (*kind)[0].peak = account.peak;
    }
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    Account& account = accounts[resolve({kSim, device})];
    account.peak = account.allocated.load();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {capacity - accounts[resolve({kSim, device})].allocated, capacity};
  }
};

std::mutex pinned_mutex;
auto& pinned_blocks = *new std::map<const char*, std::pair<size_t, c10::DataPtr>>;

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr owner = c10::GetCPUAllocator()->allocate(std::max<size_t>(bytes, 1));
    void* data = owner.get();
    std::lock_guard lock(pinned_mutex);
    pinned_blocks.try_emplace(static_cast<char*>(data), bytes, std::move(owner));
    return {data, data, &unpin, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static void unpin(void* data) {
    std::lock_guard lock(pinned_mutex);
    pinned_blocks.erase(static_cast<char*>(data));
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceMemory;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedMemory;
  return allocator;
}

bool is_pinned(const void* data) {
  const char* byte = static_cast<const char*>(data);
  std::lock_guard lock(pinned_mutex);
  auto block = pinned_blocks.upper_bound(byte);
  if (block == pinned_blocks.begin()) return false;
  --block;
  return byte == block->first || byte < block->first + block->second.first;
}

c10::Storage host_view(const c10::Storage& storage) {
  const Block* block = storage.data_ptr().cast_context<Block>(&free_block);
  if (block && block->host.data() == storage.data()) return block->host;
  // A slice of a storage, or one that came through DLPack.
  return c10::Storage({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), c10::kCPU));
}

c10::DataPtr adopt(c10::Storage host, c10::DeviceIndex device) {
  auto block = std::make_unique<Block>(device, host.nbytes());
  block->host = std::move(host);
  return to_data_ptr(std::move(block));
}

void register_memory(int devices, int64_t bytes) {
  accounts = new Account[devices];
  capacity = bytes;
  c10::SetAllocator(kSim, device_allocator());
  // Loader workers are forked while the pin-memory thread runs.
  auto unlock = [] { pinned_mutex.unlock(); };
  pthread_atfork([] { pinned_mutex.lock(); }, unlock, unlock);
  pthread_atfork(nullptr, nullptr, [] { in_bad_fork = used; });
}

OBSRT_EXPORT int obsrt_sim_in_bad_fork() { return in_bad_fork; }

OBSRT_EXPORT void obsrt_sim_limit_memory(int device, int64_t bytes) {
  accounts[device].limit = bytes;
}

}  // namespace obsrt::sim
