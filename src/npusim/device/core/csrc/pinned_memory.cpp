// Pinned memory is ordinary host memory whose ranges are remembered.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>

#include <map>

#include "runtime.h"

namespace npusim {
namespace {

struct PinnedAllocator final : at::HostAllocator {
  std::mutex& mutex = fork_safe_mutex<PinnedAllocator>();
  std::map<const char*, size_t, std::greater<>> ranges;
  c10::CachingAllocator::Stat count, bytes;

  static PinnedAllocator& get() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }

  static void release(void* data) {
    auto& self = get();
    std::lock_guard lock(self.mutex);
    self.count.decrease(1);
    self.bytes.decrease(self.ranges.extract(static_cast<char*>(data)).mapped());
    c10::GetCPUAllocator()->raw_deallocate(data);
  }

  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::kCPU};
    void* data = c10::GetCPUAllocator()->raw_allocate(size);
    std::lock_guard lock(mutex);
    ranges[static_cast<char*>(data)] = size;
    count.increase(1);
    bytes.increase(size);
    return {data, data, &release, c10::kCPU};
  }

  bool contains(const void* data) {
    std::lock_guard lock(mutex);
    const auto below = ranges.lower_bound(static_cast<const char*>(data));
    return below != ranges.end() && data < below->first + below->second;
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  bool record_event(void* data, void*, c10::Stream) override { return contains(data); }
  void empty_cache() override {}  // nothing is cached

  at::HostStats get_stats() override {
    std::lock_guard lock(mutex);
    at::HostStats stats;
    stats.allocated_bytes = bytes;
    return stats;
  }

  void reset_accumulated_stats() override {
    std::lock_guard lock(mutex);
    count.reset_accumulated();
    bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    std::lock_guard lock(mutex);
    count.reset_peak();
    bytes.reset_peak();
  }
};

}  // namespace

c10::Allocator* pinned_allocator() { return &PinnedAllocator::get(); }
bool is_pinned(const void* data) { return PinnedAllocator::get().contains(data); }

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  at::setHostAllocator(kNpu, &PinnedAllocator::get());
  m.def("pinned_stats", [] {
    auto& self = PinnedAllocator::get();
    std::lock_guard lock(self.mutex);
    std::vector<int64_t> flat;
    for (const auto& stat : {self.count, self.bytes}) {
      flat.insert(flat.end(), {stat.current, stat.peak, stat.allocated, stat.freed});
    }
    return flat;
  });
  m.def("reset_pinned_stats", [](bool peaks) {
    peaks ? PinnedAllocator::get().reset_peak_stats() : PinnedAllocator::get().reset_accumulated_stats();
  });
}

}  // namespace npusim
