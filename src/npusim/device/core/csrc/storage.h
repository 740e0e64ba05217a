// Device memory is a CPU storage under another label.
#pragma once

#include "caching_allocator.h"
#include "observer.h"

namespace npusim {

// Values always lie in logical order. The tag says how the chip would hold them.
struct FormatTag {
  static constexpr int kByRank = -1;  // the base format that a fresh tensor of this rank gets

  int format = kByRank;
  int item_size = 0;  // 0 for raw bytes that no tensor has described
  c10::SmallVector<int64_t, 5> sizes;

  bool is_internal() const { return format > 2 && format != 30; }

  void describe(const c10::TensorImpl& tensor) {
    item_size = tensor.itemsize();
    sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  }
};

// What the DataPtr of a device storage owns.
struct Memory {
  c10::Storage host;
  Block* block = nullptr;
  FormatTag tag;
  int64_t number = 0;        // given by the first Observation that sees it
  bool is_borrowed = false;  // the bytes are another storage's
  bool is_blank = false;     // allocated without values
  const int64_t serial = serials.fetch_add(1, std::memory_order_relaxed);
  static inline std::atomic<int64_t> serials{1};

  ~Memory() {
    if (number) observe_release(number);
    release_block(block);
  }
};

void delete_memory(void* memory);

// Null for memory that came from elsewhere (DLPack, a slice of a storage) and for copy-on-write storages.
inline Memory* memory_of(const c10::Storage& storage) {
  const auto& data = storage.data_ptr();
  return data.get_deleter() == &delete_memory ? static_cast<Memory*>(data.get_context()) : nullptr;
}

inline int internal_format(const at::Tensor& tensor) {
  const Memory* memory = memory_of(tensor.storage());
  return memory && memory->tag.is_internal() ? memory->tag.format : 0;
}

c10::Allocator* device_allocator();

// Unreserved pages cost nothing until they are touched, so a card may be larger than the host.
void* map_zeros(void* address, size_t bytes);

c10::Storage allocate_storage(c10::DeviceIndex device, size_t bytes);

// Tags a new tensor's storage with its shape. Floats that were allocated without values then read as NaN.
void describe_new(const at::Tensor& tensor);

// Makes `host` the memory of a new device storage, without a copy. `charged` bytes are charged to the device.
c10::Storage adopt_storage(c10::Storage host, c10::DeviceIndex device, size_t charged);

// A CPU storage over the same bytes.
c10::Storage host_storage(const c10::Storage& storage, bool writing);

// Moves a storage's bytes into `shared`'s memory, which it takes over. Whatever points into them follows.
void move_to(const c10::Storage& storage, const c10::Storage& shared);

// Points a device storage at its host storage again after a kernel has grown that. Returns whether it had.
bool follow_host(const c10::Storage& storage);

void resize_storage(const c10::Storage& storage, size_t bytes);

// The device that this thread is running a kernel for, or -1.
extern thread_local c10::DeviceIndex kernel_device;

}  // namespace npusim
