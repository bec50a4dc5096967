// Makes PyTorch take a simulated device for CUDA where it decides above the dispatcher.
//
// Every device string, from `torch.device("cuda:1")` to `torch.autocast("cuda")`, goes through one
// constructor in libc10, which the other libraries reach through their import tables. Pointing
// those entries here covers every call on every thread at no cost. A TorchFunctionMode would miss
// generators, streams and storages, and would turn off nn's fast paths.
#include <ATen/ScalarOps.h>
#include <ATen/ops/lift_fresh.h>
#include <ATen/ops/scalar_tensor_ops.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <string_view>

#include "sim.h"

extern "C" __attribute__((visibility("default"))) int PyGILState_Check();

namespace obsrt::sim {
namespace {

constexpr std::string_view kDeviceFromString = "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_string";
constexpr std::string_view kScalarTensor = "_ZN2at4_ops13scalar_tensor4callE";

void parse_device(c10::Device* self, const std::string& name) {
  const c10::Device parsed(name);
  new (self) c10::Device(parsed.is_cuda() ? kSim : parsed.type(), parsed.index());
}

// `x[i] = 1.0` leaves its number on the host for CUDA alone, and what is copied follows from that.
// It is the one caller among Python's bindings that still holds the GIL.
at::Tensor wrap_number(const at::Scalar& number, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> layout, std::optional<at::Device> device,
                       std::optional<bool> pin) {
  if (device && device->type() == kSim && dtype && !number.isSymbolic() && PyGILState_Check()) {
    return at::lift_fresh(at::detail::scalar_tensor_static(number, dtype, at::kCPU));
  }
  return at::_ops::scalar_tensor::call(number, dtype, layout, device, pin);
}

template <class Function>
bool redirect(const dl_phdr_info& library, std::string_view symbol, Function* to) {
  ElfW(Xword) dynamic[DT_JMPREL + 1] = {};
  for (const ElfW(Phdr) & segment : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + segment.p_vaddr);
    for (; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag <= DT_JMPREL) dynamic[entry->d_tag] = entry->d_un.d_val;
    }
  }
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(dynamic[DT_STRTAB]);
  const std::span imports(reinterpret_cast<const ElfW(Rela)*>(dynamic[DT_JMPREL]),
                          dynamic[DT_PLTRELSZ] / sizeof(ElfW(Rela)));
  for (const ElfW(Rela) & import : imports) {
    const std::string_view name = names + symbols[ELF64_R_SYM(import.r_info)].st_name;
    if (!name.starts_with(symbol)) continue;
    const uintptr_t slot = library.dlpi_addr + import.r_offset, page = getpagesize();
    if (mprotect(reinterpret_cast<void*>(slot / page * page), page, PROT_READ | PROT_WRITE)) break;
    *reinterpret_cast<Function**>(slot) = to;
    return true;
  }
  return false;
}

}  // namespace

void alias_cuda() {
  int redirected = 0;
  auto visit = [](dl_phdr_info* library, size_t, void* count) {
    const std::string_view path = library->dlpi_name;
    const bool binds = path.ends_with("/libtorch_python.so");
    if (binds || path.ends_with("/libtorch_cpu.so")) {
      *static_cast<int*>(count) += redirect(*library, kDeviceFromString, &parse_device);
    }
    if (binds) *static_cast<int*>(count) += redirect(*library, kScalarTensor, &wrap_number);
    return 0;
  };
  dl_iterate_phdr(visit, &redirected);
  TORCH_CHECK(redirected == 3,
              "its parser of device names or its scalar_tensor could not be found");
}

}  // namespace obsrt::sim
