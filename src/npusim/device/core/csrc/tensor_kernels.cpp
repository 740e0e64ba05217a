// Kernels that make, view and re-point tensors. They touch no values, so they need no twins.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/clone_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DeviceGuard.h>

#include "twins.h"

namespace npusim {
namespace {

using OptionalDtype = std::optional<at::ScalarType>;
using OptionalLayout = std::optional<at::Layout>;
using OptionalDevice = std::optional<at::Device>;
using OptionalFormat = std::optional<at::MemoryFormat>;

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

// Lets Python's rules see a situation that no boxed kernel does. True if the chip's oddity applies.
bool consult(const char* situation, const char* op) { return call_python("consult", {situation, op}).toBool(); }

bool is_channels_last(OptionalFormat format) {
  return format == at::MemoryFormat::ChannelsLast || format == at::MemoryFormat::ChannelsLast3d;
}

// Whether a copy of `tensor` in this layout should keep its internal format.
bool may_keep_format(const at::Tensor& tensor, OptionalFormat format) {
  return is_npu(tensor) && internal_format(tensor) && !is_channels_last(format);
}

void tag(const at::Tensor& tensor) {
  if (Memory* memory = memory_of(tensor.storage())) memory->tag.describe(*tensor.unsafeGetTensorImpl());
}

at::Tensor described(at::Tensor tensor) {
  describe_new(tensor);
  return tensor;
}

c10::Device prepare_factory(OptionalDtype dtype, OptionalDevice device, std::optional<bool> pin_memory) {
  ensure_started();
  // Keeps backward on the calling thread, which makes its first gradient here. See integration/patches/eager.py.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  if (dtype && c10::isComplexType(*dtype)) consult("complex_allocation", "aten::empty");
  return {kNpu, checked_device(device ? device->index() : -1)};
}

at::Tensor empty(at::IntArrayRef size, OptionalDtype dtype, OptionalLayout, OptionalDevice device,
                 std::optional<bool> pin_memory, OptionalFormat format) {
  const c10::DeviceGuard guard(prepare_factory(dtype, device, pin_memory));
  if (is_channels_last(format)) consult("channels_last", "aten::empty");
  return described(
      at::detail::empty_generic(size, device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, OptionalDtype dtype, OptionalLayout,
                         OptionalDevice device, std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(prepare_factory(dtype, device, pin_memory));
  return described(
      at::detail::empty_strided_generic(size, stride, device_allocator(), kDeviceKeys, c10::dtype_or_default(dtype)));
}

at::Tensor empty_like(const at::Tensor& self, OptionalDtype dtype, OptionalLayout layout, OptionalDevice device,
                      std::optional<bool> pin_memory, OptionalFormat format) {
  if (may_keep_format(self, format) && device.value_or(self.device()) == self.device()) {
    const auto kept = call_python("empty_in_format", {self, dtype.value_or(self.scalar_type())});
    if (kept.isTensor()) return kept.toTensor();
  }
  return at::native::empty_like(self, dtype, layout, device, pin_memory, format);
}

at::Tensor clone(const at::Tensor& self, OptionalFormat format) {
  if (may_keep_format(self, format) && self.is_contiguous())
    return empty_like(self, {}, {}, {}, {}, format).copy_(self);
  if (is_channels_last(format) && consult("channels_last", "aten::clone")) format = at::MemoryFormat::Contiguous;
  return at::native::clone(self, format);
}

at::Tensor to_copy(const at::Tensor& self, OptionalDtype dtype, OptionalLayout layout, OptionalDevice device,
                   std::optional<bool> pin_memory, bool non_blocking, OptionalFormat format) {
  const bool widens_in_place = dtype == at::kDouble && self.scalar_type() != at::kDouble && !layout && !device;
  if (widens_in_place && consult("double_cast", "aten::_to_copy")) dtype = at::kFloat;
  if (is_channels_last(format)) consult("channels_last", "aten::_to_copy");
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

at::Tensor as_strided(const at::Tensor& self, at::IntArrayRef size, at::IntArrayRef stride,
                      std::optional<int64_t> offset) {
  const at::Tensor& source =
      internal_format(self) ? call_python("view_source", {self, int64_t(size.size())}).toTensor() : self;
  return at::native::as_strided_tensorimpl(source, size, stride, offset);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef size, OptionalFormat format) {
  const c10::DeviceGuard guard(self.device());
  if (internal_format(self) && self.sizes() != size) call_python("drop_internal_format", {self});
  const void* before = self.storage().data();
  at::native::resize_(self, size, format);
  if (self.storage().data() != before) tag(self);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset, at::IntArrayRef size,
                        at::IntArrayRef stride) {
  const c10::DeviceGuard guard(self.device());
  at::native::set_storage_cpu_(self, std::move(storage), offset, size, stride);
  const Memory* memory = memory_of(self.storage());
  if (memory && !memory->tag.item_size && self.nbytes() == self.storage().nbytes()) tag(self);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, empty({0}, self.scalar_type(), {}, self.device(), {}, {}).storage(), 0, {0}, {1});
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  return target.copy_(source, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return target.resize_(source.sizes()).copy_(source);
}

void record_stream(at::Tensor& self, at::Stream stream) {
  notify("record_stream", stream.device_index(), stream.id(), self.storage().data());
}

// True lets Module.to keep its Parameters, and with them tied weights and any optimizer made earlier.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || is_npu(tensor)) && tensor.key_set().has(c10::DispatchKey::Dense);
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("empty_like", TORCH_FN(empty_like));
  m.impl("clone", TORCH_FN(clone));
  m.impl("_to_copy", TORCH_FN(to_copy));
  m.impl("as_strided", TORCH_FN(as_strided));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("resize_", TORCH_FN(resize));
  m.impl("set_", TORCH_FN(set_empty));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("_copy_from", TORCH_FN(copy_from));
  m.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
  m.impl("record_stream", TORCH_FN(record_stream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace npusim
