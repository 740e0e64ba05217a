// Shows `npusim check` the CPU's operators on pinned memory that a copy may still be using.
#include <ATen/record_function.h>

#include <unordered_set>

#include "runtime.h"

namespace npusim {
namespace {

struct HostWatch {
  std::mutex& mutex = fork_safe_mutex<HostWatch>();
  std::unordered_set<const void*> storages;
  // It slows every operator, so it is enabled only while there are storages.
  const at::CallbackHandle callback = at::addGlobalCallback(
      at::RecordFunctionCallback(&on_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));

  static HostWatch& get() {
    static auto* watch = new HostWatch;
    return *watch;
  }

  void set(const void* storage, bool watched) {
    std::lock_guard lock(mutex);
    const bool was_idle = storages.empty();
    watched ? void(storages.insert(storage)) : void(storages.erase(storage));
    if (was_idle != storages.empty()) was_idle ? at::reenableCallback(callback) : at::disableCallback(callback);
  }

  // Adds the argument's position and the storage's address, then the item size, offset, sizes and strides.
  void add(const c10::IValue& value, int64_t position, std::vector<c10::IValue>& touches, bool& is_on_device) {
    if (value.isList()) {
      for (const auto& item : value.toListRef()) add(item, position, touches, is_on_device);
    }
    if (!value.isTensor()) return;
    const auto& tensor = value.toTensor();
    if (!tensor.defined() || !tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python)) return;
    is_on_device |= tensor.is_privateuseone();
    if (!tensor.is_cpu() || !tensor.numel()) return;
    const void* storage = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
    if (std::lock_guard lock(mutex); !storages.contains(storage)) return;
    std::vector<c10::IValue> touch{position, reinterpret_cast<int64_t>(storage), int64_t(tensor.itemsize()),
                                   tensor.storage_offset()};
    touch.insert(touch.end(), tensor.sizes().begin(), tensor.sizes().end());
    touch.insert(touch.end(), tensor.strides().begin(), tensor.strides().end());
    touches.push_back(c10::ivalue::Tuple::create(std::move(touch)));
  }

  static std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& call) {
    if (!started || !std::string_view(call.name()).starts_with("aten::")) return nullptr;
    std::vector<c10::IValue> touches;
    bool is_on_device = false;
    int64_t position = 0;
    for (const auto& value : call.inputs()) get().add(value, position++, touches, is_on_device);
    if (!touches.empty() && !is_on_device) {  // otherwise a stream orders it
      call_python("host_operator", {call.name(), call.overload_name(), c10::ivalue::Tuple::create(std::move(touches))});
    }
    return nullptr;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("watch_host_storage",
        [](int64_t address, bool watched) { HostWatch::get().set(reinterpret_cast<const void*>(address), watched); });
}

}  // namespace npusim
