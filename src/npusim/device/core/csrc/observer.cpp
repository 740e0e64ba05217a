#include "observer.h"

#include "twins.h"

namespace npusim {

std::atomic<bool> observing{false};

namespace {

std::atomic<int64_t> storages_numbered{0};

// A destructor must not call Python, so releases wait here for the next report.
std::mutex& releases_mutex = fork_safe_mutex<Observation>();
auto& releases = *new std::vector<c10::IValue>;

c10::IValue tuple_of(std::vector<c10::IValue> items) { return c10::ivalue::Tuple::create(std::move(items)); }

int64_t lane_of(c10::DeviceIndex device, c10::StreamId stream) { return int64_t{device} << 8 | stream; }

}  // namespace

Observation::Observation(const Plan& plan, c10::DeviceIndex device, const c10::IValue* arguments)
    : plan_(plan), device_(device), other_device_(device) {
  for (const auto& argument : plan.arguments) add(arguments[argument.position], argument.written ? kWrite : kRead);
}

void Observation::add(const c10::IValue& value, Use use) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) add(item, use);
  }
  if (!value.isTensor()) return;
  const auto& tensor = value.toTensor();
  if (!tensor.defined() || !tensor.has_storage() || !tensor.numel()) return;
  if (!is_npu(tensor)) {
    pageable_ |= plan_.name == "aten::copy_" && !is_pinned(tensor.storage().data());
    return;
  }
  if (tensor.get_device() != device_) other_device_ = tensor.get_device();
  Memory* memory = memory_of(tensor.storage());
  if (!memory || !memory->block || (use == kResult && memory->number)) return;
  if (!memory->number) {
    const auto [stream, address, size] = describe_block(memory->block);  // which may raise
    memory->number = ++storages_numbered;
    new_storages_.push_back(tuple_of({memory->number, reinterpret_cast<int64_t>(memory->host.data()),
                                      lane_of(tensor.get_device(), stream), int64_t(address), int64_t(size)}));
  }
  std::vector<c10::IValue> access{memory->number, use != kRead};
  if (tensor.nbytes() != tensor.storage().nbytes() || !tensor.is_non_overlapping_and_dense()) {
    access.insert(access.end(), {int64_t(tensor.itemsize()), tensor.storage_offset()});
    access.insert(access.end(), tensor.sizes().begin(), tensor.sizes().end());
    access.insert(access.end(), tensor.strides().begin(), tensor.strides().end());
  }
  accesses_.push_back(tuple_of(std::move(access)));
}

void Observation::report(const c10::IValue* results) {
  for (size_t index = 0; index < plan_.return_count; ++index) add(results[index], kResult);
  std::vector<c10::IValue> released;
  (std::lock_guard(releases_mutex), released.swap(releases));
  call_python(
      "kernel",
      {plan_.name, lane_of(device_, current_stream(device_)), lane_of(other_device_, current_stream(other_device_)),
       pageable_, tuple_of(std::move(released)), tuple_of(std::move(new_storages_)), tuple_of(std::move(accesses_))});
}

void observe_release(int64_t number) {
  if (!started) return;  // a forked child reports nothing
  std::lock_guard lock(releases_mutex);
  releases.emplace_back(number);
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("observe_kernels", [] { observing = true; });
  // For work that reaches device memory without the boxed kernel.
  m.def("observe", [](std::string name, at::TensorList reads, at::TensorList writes) {
    if (reads.empty() && writes.empty()) return;
    const auto device = (reads.empty() ? writes : reads)[0].get_device();
    const Plan plan{.name = name, .arguments = {{0, Argument::kTensorList, false}, {1, Argument::kTensorList, true}}};
    const c10::IValue arguments[] = {reads, writes};
    Observation(plan, checked_device(device), arguments).report(nullptr);
  });
}

}  // namespace npusim
