#include "storage.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "absence.h"

namespace npusim {

thread_local c10::DeviceIndex kernel_device = -1;

void delete_memory(void* memory) { delete static_cast<Memory*>(memory); }

void* map_zeros(void* address, size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  void* data = mmap(address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "The card has room for ", bytes, " bytes, but the host that ",
                   "simulates it refused them. Use smaller tensors, or lift the process's memory limit.");
  return data;
}

namespace {

constexpr size_t kHuge = size_t{1} << 30;
constexpr size_t kMapped = size_t{32} << 20;  // from here up, malloc would map fresh pages too
constexpr size_t kLargeBlank = size_t{1} << 18;

c10::Storage make_storage(c10::DataPtr data, size_t bytes, c10::Allocator* allocator) {
  return c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, allocator != nullptr);
}

using Mapping = std::pair<void*, size_t>;

void unmap(void* context) {
  const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
  munmap(mapping->first, mapping->second);
}

size_t mapped_from() { return kept_elements ? kSparedBytes : kMapped; }

c10::DataPtr map_pages(size_t bytes) {
  void* data = map_zeros(nullptr, bytes);
  return {data, new Mapping(data, bytes), unmap, c10::kCPU};
}

// `zero_` for a twin. Whole pages of our own mapping are given back to the host, and not written.
at::Tensor& zero_pages_(at::Tensor& twin) {
  const bool is_ours = twin.has_storage() && twin.storage().data_ptr().get_deleter() == &unmap;
  if (!is_ours || twin.nbytes() < mapped_from() || !twin.is_non_overlapping_and_dense()) return twin.zero_();
  const uintptr_t page = getpagesize();
  char* const start = static_cast<char*>(twin.mutable_data_ptr());
  const size_t head = -reinterpret_cast<uintptr_t>(start) % page, tail = (twin.nbytes() - head) % page;
  std::memset(start, 0, head);
  map_zeros(start + head, twin.nbytes() - head - tail);
  std::memset(start + twin.nbytes() - tail, 0, tail);
  return twin;
}

// Every float dtype reads set bits as NaN. Pages that share one file of them cost nothing until they are written.
void fill_blank_with_ones(char* data, size_t bytes) {
  constexpr size_t kFileSize = size_t{4} << 20;
  if (bytes < kLargeBlank) return void(std::fill_n(data, bytes, '\xff'));
  static const int file = [] {
    const int file = memfd_create("npusim-nan", MFD_CLOEXEC);
    TORCH_CHECK(write(file, std::string(kFileSize, '\xff').data(), kFileSize) == kFileSize, std::strerror(errno));
    return file;
  }();
  for (size_t start = 0; start < bytes; start += kFileSize) {
    const int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    TORCH_CHECK(
        mmap(data + start, std::min(kFileSize, bytes - start), PROT_READ | PROT_WRITE, flags, file, 0) != MAP_FAILED,
        "The host refused to map ", bytes, " bytes (", std::strerror(errno), "). Raise vm.max_map_count.");
  }
}

// Bytes that went to shared memory. Their old addresses stay reserved for as long as the storage that had them lives.
struct Move {
  c10::DataPtr old;
  size_t bytes;
  c10::weak_intrusive_ptr<c10::StorageImpl> host;
};
using Moves = std::map<const char*, Move, std::greater<>>;
auto& moves = *new Moves;
std::mutex& moves_mutex = fork_safe_mutex<Move>();

// A DLPack capsule, a slice of a storage and `npu_change_data_ptr` all hold a bare address.
void* present_address(const void* data) {
  std::lock_guard lock(moves_mutex);
  const auto* address = static_cast<const char*>(data);
  if (const auto below = moves.lower_bound(address); below != moves.end()) {
    const auto host = below->second.host.lock();
    const size_t offset = address - below->first;
    if (host && offset < below->second.bytes) address = static_cast<const char*>(host->data()) + offset;
  }
  return const_cast<char*>(address);
}

c10::DataPtr label(std::unique_ptr<Memory> memory, c10::DeviceIndex device) {
  void* data = const_cast<void*>(memory->host.data());
  return {data, memory.release(), &delete_memory, {kNpu, device}};
}

c10::DataPtr allocate_on(c10::DeviceIndex device, size_t bytes) {
  ensure_started();
  auto memory = std::make_unique<Memory>();
  memory->block = reserve_block(device, bytes);
  memory->is_blank = is_dry(device);
  const bool mapped = bytes >= (memory->is_blank ? kLargeBlank : mapped_from());
  auto data = mapped ? map_pages(bytes) : c10::GetDefaultCPUAllocator()->allocate(bytes);
  if ((memory->is_blank || kept_elements) && !mapped && bytes) std::memset(data.get(), 0, bytes);
  memory->host = make_storage(std::move(data), bytes, c10::GetCPUAllocator());
  return label(std::move(memory), device);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(current_device(), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override { return data.get_deleter() == &delete_memory; }
  bool initialized() override { return started; }
  void emptyCache(c10::MempoolId_t) override { empty_cache(); }
  void resetAccumulatedStats(c10::DeviceIndex device) override { reset_memory_stats(checked_device(device), false); }
  void resetPeakStats(c10::DeviceIndex device) override { reset_memory_stats(checked_device(device), true); }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    notify("record_stream", stream.device_index(), stream.id(), data.get());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    return memory_stats(checked_device(device));
  }

  // Overrides a method that older releases of torch lack.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) {
    return free_and_total_memory(checked_device(device));
  }
};

// Results are charged after their kernel. A huge one is checked here first, before the kernel fills the host with it.
struct WatchedCpuAllocator final : c10::Allocator {
  c10::Allocator* const inner = c10::GetCPUAllocator();

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes >= kHuge && kernel_device >= 0) ensure_room(kernel_device, bytes);
    return inner->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
  void copy_data(void* to, const void* from, size_t bytes) const override { inner->copy_data(to, from, bytes); }
};

c10::Allocator* const the_device_allocator = [] {
  c10::SetCPUAllocator(new WatchedCpuAllocator);
  auto* allocator = new DeviceAllocator;
  c10::SetAllocator(kNpu, allocator);
  return allocator;
}();

}  // namespace

c10::Allocator* device_allocator() { return the_device_allocator; }

c10::Storage allocate_storage(c10::DeviceIndex device, size_t bytes) {
  return make_storage(allocate_on(device, bytes), bytes, the_device_allocator);
}

void describe_new(const at::Tensor& tensor) {
  Memory& memory = *memory_of(tensor.storage());
  memory.tag.describe(*tensor.unsafeGetTensorImpl());
  if (memory.is_blank && !kept_elements && (tensor.is_floating_point() || tensor.is_complex())) {
    fill_blank_with_ones(static_cast<char*>(memory.host.mutable_data()), memory.host.nbytes());
  }
}

c10::Storage adopt_storage(c10::Storage host, c10::DeviceIndex device, size_t charged) {
  const size_t bytes = host.nbytes();
  auto memory = std::make_unique<Memory>();
  memory->block = reserve_block(device, charged);
  memory->host = std::move(host);
  return make_storage(label(std::move(memory), device), bytes, the_device_allocator);
}

c10::Storage host_storage(const c10::Storage& storage, bool writing) {
  if (writing) storage.mutable_data();  // materialises copy-on-write
  if (const Memory* memory = memory_of(storage); memory && !memory->is_borrowed) return memory->host;
  const auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  return make_storage({present_address(storage.data()), new c10::Storage(storage), drop, c10::kCPU}, storage.nbytes(),
                      nullptr);
}

void move_to(const c10::Storage& storage, const c10::Storage& shared) {
  Memory& memory = *memory_of(storage);
  const size_t bytes = storage.nbytes();
  std::memcpy(shared.mutable_data(), present_address(storage.data()), bytes);
  auto old = memory.host.set_data_ptr(shared.set_data_ptr({}));
  shared.set_nbytes(0);
  follow_host(storage);
  // Borrowed bytes stay their owner's, and are only kept alive.
  const bool borrowed = std::exchange(memory.is_borrowed, false);
  const auto* key = static_cast<const char*>(borrowed ? old.get_context() : old.get());
  std::vector<Moves::node_type> ended;  // freed after the lock, as they may hold other storages
  std::lock_guard lock(moves_mutex);
  for (auto next = moves.begin(); next != moves.end();) {
    if (const auto each = next++; each->second.host.expired()) ended.push_back(moves.extract(each));
  }
  moves.emplace(key, Move{std::move(old), borrowed ? 0 : bytes, memory.host.getWeakStorageImpl()});
}

bool follow_host(const c10::Storage& storage) {
  Memory* memory = memory_of(storage);
  if (!memory || (memory->host.data() == storage.data() && memory->host.nbytes() == storage.nbytes())) return false;
  const auto device = storage.device().index();
  storage.mutable_data_ptr().release_context();
  storage.set_data_ptr_noswap(label(std::unique_ptr<Memory>(memory), device));
  storage.set_nbytes(memory->host.nbytes());
  return true;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const Memory* old = memory_of(storage);
  TORCH_CHECK(!old || !old->tag.is_internal(),
              "Cannot resize storage without base format. Cast the tensor to ND first.");
  auto data = allocate_on(storage.device().index(), bytes);
  Memory& fresh = *static_cast<Memory*>(data.get_context());
  if (old) fresh.tag = old->tag;
  if (bytes && storage.data() && (!kept_elements || !old || pass_on_absence(old->host, fresh.host)))
    std::memcpy(data.get(), present_address(storage.data()), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr(std::move(data));
  storage.set_nbytes(bytes);
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("zero_pages_(Tensor(a!) self) -> Tensor(a!)", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(zero_pages_)));
}

}  // namespace npusim
