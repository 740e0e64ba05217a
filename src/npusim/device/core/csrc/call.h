// What the boxed and the unboxed kernels share: a look over one call's arguments, and what follows from it.
#pragma once

#include "twins.h"

namespace npusim {

constexpr uint64_t kFloat32 = uint64_t{1} << static_cast<int>(at::kFloat);
constexpr uint64_t kHostScalar = uint64_t{1} << 62;
constexpr auto kAboveTheEngine =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::DispatchKeySet(kEngineAutocastKey);

// What one pass over a call's arguments finds.
struct Survey {
  c10::DeviceIndex device = -1;
  uint64_t dtypes = 0;
  uint64_t checked = 0;
  int64_t rank = 0;
  int64_t min_extent = INT64_MAX;
  bool internal_format = false;
};

// torch's own check and CANN's word this differently. The second sees only host tensors that the first lets through.
[[noreturn]] inline void raise_mixed_devices(const c10::OperatorHandle& op, const Argument& argument, c10::Device found,
                                             c10::DeviceIndex expected) {
  const auto devices = c10::str(
      ", but found at least two devices, npu:", int{expected < 0 ? current_device() : expected}, " and ", found, "! ");
  C10_THROW_ERROR(Error, c10::str("Expected all tensors to be on the same device",
                                  found.is_cpu() && argument.check != DeviceCheck::kStrict ? ". " : devices,
                                  found.is_cpu() ? "Expected NPU tensor, but argument '" : "Argument '",
                                  op.schema().arguments()[argument.position].name(), "' of ", op.operator_name(),
                                  " is on ", found, ". Move it with .to(device)."));
}

inline void survey_tensor(const c10::OperatorHandle& op, const Plan& plan, const Argument& argument,
                          const at::Tensor& tensor, bool check_devices, Survey& found) {
  if (!tensor.defined()) return;
  const auto& impl = *tensor.unsafeGetTensorImpl();
  if (impl.is_wrapped_number()) return;
  const auto check = check_devices ? argument.check : DeviceCheck::kNone;
  const int64_t rank = impl.dim();
  if (is_npu(tensor)) {
    const auto device = impl.device();
    if (found.device < 0) found.device = device.index();
    if (found.device != device.index() && check != DeviceCheck::kNone)
      raise_mixed_devices(op, argument, device, found.device);
    if (plan.check_internal_formats && impl.has_storage() && check_devices)
      found.internal_format |= internal_format(tensor) != 0;
  } else if (check == DeviceCheck::kStrict || (check == DeviceCheck::kScalars && (rank > 0 || argument.written))) {
    raise_mixed_devices(op, argument, impl.device(), found.device);
  } else {
    found.checked |= argument.checked & kHostScalar;
  }
  const uint64_t dtype = uint64_t{1} << static_cast<int>(tensor.scalar_type());
  found.dtypes |= dtype;
  found.checked |= dtype & argument.checked;
  found.rank = std::max(found.rank, rank);
  if (plan.stand_in_min_extent && rank >= 2 && check_devices) {
    found.min_extent = std::min({found.min_extent, impl.size(-1), impl.size(-2)});
  }
}

inline bool needs_checking(const Plan& plan, const Survey& found) {
  return plan.check_always || found.checked || found.rank > plan.check_above_rank || found.internal_format ||
         (plan.check_mixed_dtypes && (found.dtypes & (found.dtypes - 1)));
}

// Most rescues only widen dtypes, and being ready for one costs a copy of the arguments.
inline bool may_need_rescue(const Plan& plan, const Survey& found) {
  return plan.has_rescue && (found.dtypes != kFloat32 || plan.rescues_float32);
}

inline bool needs_stand_in(const Plan& plan, const Survey& found) {
  return plan.stand_in && (plan.stand_in_dtypes == UINT64_MAX || (plan.stand_in_dtypes & found.dtypes)) &&
         found.min_extent >= plan.stand_in_min_extent;
}

// The chip's `copy_` reads a strided source whole before it writes, so the two may overlap. sgl-kernel-npu's tests of
// `conv_state_rollback` rely on that.
inline bool gathers_from_target(const at::Tensor& target, const at::Tensor& source) {
  return !source.is_contiguous() && source.has_storage() && target.has_storage() && source.is_alias_of(target);
}

// Runs any call, whose arguments are on top of the stack.
void run(const c10::OperatorHandle& op, const Plan& plan, c10::Stack& stack);

std::optional<c10::KernelFunction> unboxed_kernel_for(const c10::OperatorHandle& op);

}  // namespace npusim
