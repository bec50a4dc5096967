// Simulated GPUs: PrivateUse1 devices whose memory is host memory.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

namespace obsrt::sim {

constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;

// runtime.cpp

// The device's index, or the current one if it has none. Throws past the device count.
c10::DeviceIndex resolve(c10::Device device);
// Blocks until the device has done its queued work.
void wait_until_idle(c10::DeviceIndex device);
// The CPU generator that draws the numbers for `generator`, or for the device's default one.
at::Generator engine_of(const std::optional<at::Generator>& generator, c10::DeviceIndex device);
void register_runtime(int devices);

// memory.cpp

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
// A CPU storage over the same bytes.
c10::Storage host_view(const c10::Storage& storage);
// Charges a CPU storage's bytes to the device, without copying them.
c10::DataPtr adopt(c10::Storage host, c10::DeviceIndex device);
void register_memory(int devices, int64_t capacity);

// kernels.cpp, autocast.cpp, alias.cpp

void register_kernels();
void register_autocast();
void alias_cuda();

}  // namespace obsrt::sim

#define OBSRT_EXPORT extern "C" __attribute__((visibility("default")))
