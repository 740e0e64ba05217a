#include "twins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/VariableHooksInterface.h>

namespace npusim {
namespace {

constexpr size_t kSpareTwins = 16;
constexpr c10::DispatchKeySet kLazyKeys({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                         c10::DispatchKey::ZeroTensor});

// One past the last byte of its storage that a tensor reaches.
size_t extent(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) return 0;
  if (tensor.is_contiguous()) return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  int64_t last = tensor.storage_offset();
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return (last + 1) * tensor.itemsize();
}

bool same_geometry(const c10::TensorImpl& a, const c10::TensorImpl& b) {
  const auto sizes = a.sizes(), strides = a.strides(), other_sizes = b.sizes(), other_strides = b.strides();
  if (sizes.size() != other_sizes.size() || a.storage_offset() != b.storage_offset()) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] != other_sizes[dim] || strides[dim] != other_strides[dim]) return false;
  }
  return true;
}

void copy_geometry(const c10::TensorImpl& from, c10::TensorImpl& to) {
  if (same_geometry(from, to)) return;
  to.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

// `like`, but over `storage` and on its device.
at::Tensor rebase(const at::Tensor& like, c10::Storage storage) {
  const c10::DispatchKeySet backend(c10::computeDispatchKey({}, {}, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), backend | (like.key_set() & kLazyKeys),
                                                         like.dtype());
  copy_geometry(*like.unsafeGetTensorImpl(), *tensor.unsafeGetTensorImpl());
  return tensor;
}

void check_extent(const at::Tensor& tensor) {
  const auto& storage = tensor.storage();
  const size_t needed = extent(*tensor.unsafeGetTensorImpl()), held = storage.nbytes();
  TORCH_CHECK((needed <= held && (!needed || storage.data())) || tensor._is_zerotensor(), "A tensor of shape ",
              tensor.sizes(), " needs ", needed, " bytes, but its storage holds ", held,
              ". The storage was freed or shrunk; resize it before using the tensor.");
}

// Since torch 2.10 a tensor's Python object holds a reference to it even when Python has let go.
template <typename Tensor>
bool is_unshared(const Tensor& tensor) {
  size_t owners = 1;
  if constexpr (requires { tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference(); }) {
    owners += tensor.use_count() == 2 && tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference();
  }
  return tensor.use_count() == owners && tensor.storage().use_count() == 1;
}

// The status register that a saturating chip sets, as its results show no overflow.
std::atomic<bool> overflowed[kMaxDevices];

void saturate(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kHalf || tensor.isfinite().all().item<bool>()) return;
  overflowed[kernel_device] = true;
  tensor.nan_to_num_();
}

at::Tensor to_device(at::Tensor tensor, c10::DeviceIndex device) {
  if (tensor.is_meta()) {
    tensor = rebase(tensor, allocate_storage(device, tensor.storage().nbytes()));
    describe_new(tensor);
    return tensor;
  }
  auto* impl = tensor.unsafeGetTensorImpl();
  const bool in_use = tensor.use_count() > 1 || impl->autograd_meta() || !impl->allow_tensor_metadata_change();
  auto& host = const_cast<c10::Storage&>(impl->storage());
  const size_t charged = tensor._is_zerotensor() ? 0 : host.nbytes();
  auto storage = adopt_storage(in_use ? host : std::move(host), device, charged);
  memory_of(storage)->tag.describe(*impl);
  if (in_use) return rebase(tensor, std::move(storage));
  impl->_change_backend_component_keys({kNpu, device});
  impl->set_storage_keep_dtype(std::move(storage));
  return tensor;
}

}  // namespace

thread_local Twins::PerThread Twins::per_thread;

Twins::Twins(const Plan& plan, c10::DeviceIndex device, bool reusable, bool with_values)
    : plan_(plan),
      thread_(per_thread),
      device_(device),
      outer_device_(std::exchange(kernel_device, device)),
      outer_(std::exchange(thread_.running, this)),
      reusable_(reusable),
      with_values_(with_values) {}

Twins::~Twins() {
  thread_.running = outer_;
  kernel_device = outer_device_;
  auto& spares = thread_.spares;
  for (auto& loan : loans_) {
    if (!loan.host) continue;
    if (loan.written) follow_host(loan.original->storage());  // the kernel may have grown it and then raised
    auto* twin = loan.twin.unsafeGetTensorImpl();
    if (reusable_ && spares.size() < kSpareTwins && loan.twin.use_count() == 1 && !twin->key_set().has_any(kLazyKeys)) {
      twin->release_resources();
      spares.push_back(std::move(loan.twin));
    }
  }
}

at::Tensor Twins::make_twin(const at::Tensor& tensor, c10::Storage host) {
  auto& spares = thread_.spares;
  if (!reusable_ || spares.empty() || tensor.key_set().has_any(kLazyKeys)) return rebase(tensor, std::move(host));
  at::Tensor twin = std::move(spares.back());
  spares.pop_back();
  twin.unsafeGetTensorImpl()->set_storage_and_dtype(std::move(host), tensor.dtype());
  copy_geometry(*tensor.unsafeGetTensorImpl(), *twin.unsafeGetTensorImpl());
  return twin;
}

at::Tensor& Twins::lend(c10::MaybeOwned<at::Tensor> tensor, bool written) {
  if (!loans_.empty() && loans_.back().original->is_same(*tensor) && loans_.back().written >= written) {
    return loans_.back().twin;
  }
  if (!is_npu(*tensor)) {
    at::Tensor itself = *tensor;
    return loans_.emplace_back(Loan{std::move(tensor), std::move(itself), nullptr, written}).twin;
  }
  check_extent(*tensor);
  const auto& storage = tensor->storage();
  c10::Storage host = with_values_ ? host_storage(storage, written && !tensor->_is_zerotensor())
                                   : c10::Storage({}, storage.nbytes(), c10::GetAllocator(c10::kMeta), true);
  if (const Memory* memory = memory_of(storage); !with_values_ || !memory || memory->is_borrowed) {
    const auto* key = storage.unsafeGetStorageImpl();
    const auto known =
        std::find_if(foreign_.begin(), foreign_.end(), [&](const auto& item) { return item.first == key; });
    host = known == foreign_.end() ? foreign_.emplace_back(key, host).second : known->second;
  }
  const auto* host_impl = host.unsafeGetStorageImpl();
  at::Tensor twin = make_twin(*tensor, std::move(host));
  return loans_.emplace_back(Loan{std::move(tensor), std::move(twin), host_impl, written}).twin;
}

void Twins::lend(c10::IValue& argument, bool written) {
  const auto replace = [&](at::Tensor& tensor) {
    if (tensor.defined() && (written || is_npu(tensor))) {
      tensor = lend(c10::MaybeOwned<at::Tensor>::owned(std::move(tensor)), written);
    }
  };
  if (argument.isTensor()) {
    replace(argument.toTensor());
  } else if (argument.isList()) {
    auto list = argument.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      if (auto item = list.get(index); item.isTensor()) {
        replace(item.toTensor());
        list.set(index, std::move(item));
      }
    }
    argument = std::move(list);
  }
}

void Twins::write_back() {
  for (const auto& [original, twin, host, written] : loans_) {
    if (!written || !host) continue;
    if (plan_.saturate && with_values_) saturate(twin);
    auto* impl = original->unsafeGetTensorImpl();
    if (plan_.bumps_versions && !impl->is_inference()) impl->bump_version();
    const bool replaced = twin.storage().unsafeGetStorageImpl() != host;
    if (replaced) {
      const auto copy = to_device(twin.clone(), device_);
      impl->set_storage_keep_dtype(copy.storage());
      copy_geometry(*copy.unsafeGetTensorImpl(), *impl);
      continue;
    }
    if (!with_values_ && host->nbytes() > impl->storage().nbytes()) {
      impl->storage().set_nbytes(0);  // there is nothing to keep
      resize_storage(impl->storage(), host->nbytes());
      copy_geometry(*twin.unsafeGetTensorImpl(), *impl);
      describe_new(*original);
    }
    const bool grown = follow_host(impl->storage());
    copy_geometry(*twin.unsafeGetTensorImpl(), *impl);
    if (impl->is_conj() != twin.is_conj()) impl->_set_conj(twin.is_conj());
    if (grown) {
      Memory& memory = *memory_of(impl->storage());
      memory.tag = {};
      memory.tag.describe(*impl);
      release_block(std::exchange(memory.block, reserve_block(device_, memory.host.nbytes())));
    }
  }
}

const Twins::Loan* Twins::find_loan(const at::Tensor& tensor) {
  const Loan* alias = nullptr;
  for (const auto& loan : loans_) {
    if (loan.twin.is_same(tensor) && (loan.host || loan.written)) return &loan;
    if (loan.host == tensor.storage().unsafeGetStorageImpl() && (!alias || loan.written)) alias = &loan;
  }
  return alias;
}

at::Tensor Twins::adopt(at::Tensor result) {
  if (!result.defined() || !(result.is_cpu() || (result.is_meta() && !with_values_))) return result;
  if (result.layout() != c10::kStrided || result.is_quantized()) return result.to(c10::Device(kNpu, device_));
  bool keep = is_unshared(result);
  if (!keep) {
    const Loan* loan = find_loan(result);
    if (loan && (loan->written || !plan_.fresh_results)) {
      return loan->twin.is_same(result) ? *loan->original : rebase(result, loan->original->storage());
    }
  } else if (plan_.fresh_results) {
    keep = result.storage().nbytes() == result.nbytes();  // a slice would pin, and be charged for, all of a temporary
  }
  if (!keep || (plan_.contiguous_results && !result.is_contiguous())) {
    result = result.clone(plan_.contiguous_results ? c10::MemoryFormat::Contiguous : c10::MemoryFormat::Preserve);
  }
  if (plan_.saturate && with_values_) saturate(result);
  return to_device(std::move(result), device_);
}

void Twins::adopt(c10::IValue& result) {
  if (result.isTensor()) {
    auto& tensor = result.toTensor();
    tensor = adopt(std::move(tensor));
  } else if (result.isTensorList() || result.isOptionalTensorList()) {
    auto list = result.toList();
    for (size_t index = 0; index < list.size(); ++index) {
      auto item = list.extract(index);
      adopt(item);
      list.set(index, std::move(item));
    }
  }
}

const at::Tensor* Twins::lender_of(const at::Tensor& tensor) {
  Twins* running = per_thread.running;
  const Loan* loan = running && tensor.has_storage() ? running->find_loan(tensor) : nullptr;
  return loan && loan->host ? &*loan->original : nullptr;
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("to_host", [](const at::Tensor& tensor) {
    if (!is_npu(tensor)) return tensor;
    check_extent(tensor);
    return rebase(tensor, host_storage(tensor.storage(), true));
  });
  m.def("to_device", [](const at::Tensor& tensor, int64_t device) {
    TORCH_CHECK(tensor.is_cpu() && tensor.layout() == c10::kStrided, "to_device takes a dense CPU tensor");
    ensure_started();
    return to_device(tensor, checked_device(device));
  });
  // Which allocation a tensor is in, and whether that was made without values. Foreign memory is number 0.
  m.def("allocation_of", [](const at::Tensor& tensor) {
    const Memory* memory = memory_of(tensor.storage());
    return std::tuple(memory ? memory->serial : 0, memory && memory->is_blank);
  });
  m.def("serial_of",
        [](c10::Storage storage) -> int64_t { return memory_of(storage) ? memory_of(storage)->serial : 0; });
  // True if the bytes were another storage's, which keeps its own.
  m.def("move_to", [](const at::Tensor& tensor, c10::Storage shared) {
    const bool borrowed = memory_of(tensor.storage())->is_borrowed;
    move_to(tensor.storage(), shared);
    return borrowed;
  });
  m.def("point_storage_at", [](const at::Tensor& tensor, const at::Tensor& other, int64_t offset) {
    const auto host = host_storage(other.storage(), true);
    host.unsafeGetStorageImpl()->set_resizable(false);  // or a kernel's `out=` could free the bytes
    const auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    c10::DataPtr data(static_cast<char*>(host.mutable_data()) + offset, new c10::Storage(host), drop, tensor.device());
    tensor.storage().set_data_ptr(std::move(data));
  });
  m.def("read_overflow_flag", [](int64_t device, bool clear) {
    auto& flag = overflowed[checked_device(device)];
    return clear ? flag.exchange(false) : flag.load();
  });
  m.def("kernel_generator", [](std::optional<at::Generator> generator) {
    // A call without values draws nothing, so the device's generator stays where it is.
    return engine == Engine::kMeta ? at::detail::createCPUGenerator() : draw_host_generator(generator, kernel_device);
  });

  // The format, the item size, then the base sizes. Empty for a tensor with no tag.
  m.def("format_tag", [](const at::Tensor& tensor) {
    const at::Tensor* owner = is_npu(tensor) ? &tensor : Twins::lender_of(tensor);
    const bool real = owner && owner->has_storage() && !owner->key_set().has(c10::DispatchKey::Python);
    const Memory* memory = real ? memory_of(owner->storage()) : nullptr;
    if (!memory) return std::vector<int64_t>();
    std::vector<int64_t> flat{memory->tag.format, memory->tag.item_size};
    flat.insert(flat.end(), memory->tag.sizes.begin(), memory->tag.sizes.end());
    return flat;
  });
  m.def("set_format_tag", [](const at::Tensor& tensor, int64_t format, int64_t item_size, std::vector<int64_t> sizes) {
    const auto& storage = tensor.storage();
    auto host = host_storage(storage, true);
    if (!memory_of(storage)) {  // foreign memory gets an owner that can hold the tag
      auto* foreign = new c10::DataPtr(storage.set_data_ptr({}));
      host.set_data_ptr(
          {foreign->get(), foreign, [](void* data) { delete static_cast<c10::DataPtr*>(data); }, c10::kCPU});
      storage.set_data_ptr(adopt_storage(host, tensor.get_device(), 0).set_data_ptr({}));
      memory_of(storage)->is_borrowed = true;
    }
    memory_of(storage)->tag = {int(format), int(item_size), {sizes.begin(), sizes.end()}};
  });
}

}  // namespace npusim
