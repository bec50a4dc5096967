// Autocast for the simulated devices, by the same op lists as CUDA's.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

#include "host_call.h"
#include "sim.h"

namespace obsrt::sim {
namespace {

using at::autocast::CastPolicy;
using c10::DispatchKey;
using torch::jit::Stack;

template <CastPolicy policy>
void cast_and_call(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(DispatchKey::AutocastPrivateUse1);
  const std::span arguments(stack->end() - op.schema().arguments().size(), stack->end());

  if (policy == CastPolicy::fp32_set_opt_dtype) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kSim)) {
      dtype = at::kFloat;
    }
    return op.callBoxed(stack);
  }

  c10::ScalarType target =
      policy == CastPolicy::fp32 ? at::kFloat : at::autocast::get_autocast_dtype(kSim);
  for (c10::IValue& argument : arguments) {
    if (policy == CastPolicy::promote && argument.isTensor()) {
      target = at::autocast::prioritize(target, argument.toTensor(), kSim);
    }
  }
  for (c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(target, tensor, kSim);
    });
  }
  op.callBoxed(stack);
}

void refuse(const c10::OperatorHandle&, Stack*) {
  TORCH_CHECK(false, "binary_cross_entropy and BCELoss are unsafe to autocast on a GPU. ",
              "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss.");
}

}  // namespace

void register_autocast() {
  using torch::CppFunction;
  using torch::Library;
  constexpr DispatchKey key = DispatchKey::AutocastPrivateUse1;
  auto& any = *new Library(Library::IMPL, "_", key, __FILE__, __LINE__);
  auto& aten = *new Library(Library::IMPL, "aten", key, __FILE__, __LINE__);
  any.fallback(CppFunction::makeFallthrough());

#define OBSRT_CAST(policy, op, ...)           \
  aten.impl(#op __VA_OPT__("." #__VA_ARGS__), \
            CppFunction::makeFromBoxedFunction<&cast_and_call<CastPolicy::policy>>());
#define OBSRT_LOWER(...) OBSRT_CAST(lower_precision_fp, __VA_ARGS__)
#define OBSRT_FP32(...) OBSRT_CAST(fp32, __VA_ARGS__)
#define OBSRT_FP32_RESULT(...) OBSRT_CAST(fp32_set_opt_dtype, __VA_ARGS__)
#define OBSRT_WIDEST(...) OBSRT_CAST(promote, __VA_ARGS__)
  AT_FORALL_LOWER_PRECISION_FP(OBSRT_LOWER)
  AT_FORALL_FP32(OBSRT_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(OBSRT_FP32_RESULT)
  AT_FORALL_PROMOTE(OBSRT_WIDEST)
  OBSRT_FP32(norm, Scalar)
  OBSRT_FP32(norm, ScalarOpt_dim)
  aten.impl("binary_cross_entropy", CppFunction::makeFromBoxedFunction<&refuse>());
}

}  // namespace obsrt::sim
