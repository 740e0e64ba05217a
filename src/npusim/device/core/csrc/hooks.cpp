// What PyTorch asks of an accelerator outside the dispatcher.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <torch/csrc/jit/serialization/pickler_helper.h>

#include "storage.h"

namespace npusim {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return started; }
  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { exchangeDevice(device); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override { return exchangeDevice(device); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return new_generator(device); }
  at::Device getDeviceFromPtr(void*) const override { return {kNpu, current_device()}; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return c10::impl::getDeviceGuardImpl(kNpu)->exchangeDevice({kNpu, device}).index();
  }
};

using Metadata = std::unordered_map<std::string, bool>;

void save_format(const at::Tensor& tensor, Metadata& metadata) {
  if (!tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python) || !tensor.storage().data()) return;
  const auto keys = call_python("format_metadata", {tensor});
  for (const auto& key : keys.toListRef()) metadata[key.toStringRef()] = true;
}

void load_format(const at::Tensor& tensor, Metadata& metadata) {
  c10::List<std::string> keys;
  for (const auto& [key, set] : metadata) keys.push_back(key);
  call_python("restore_format", {tensor, keys});
}

const bool hooks_registered = [] {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  torch::jit::TensorBackendMetaRegistry(kNpu, save_format, load_format);
  // Without an answer here attention takes the math path, whose memory is quadratic in the length.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
  return true;
}();

}  // namespace
}  // namespace npusim
