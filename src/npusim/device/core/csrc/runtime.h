// What every part of the core shares: the way back into Python, and the state of the devices.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>

namespace npusim {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

// Calls the Python function of that name in `bridge.callbacks`. Never call it with a lock held: it takes the GIL.
c10::IValue call_python(const char* name, std::vector<c10::IValue> arguments = {});

// A lock that no other thread holds at a fork, so that the child can take it. There is one for each `Owner`.
template <typename Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  static const int handlers = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

extern std::atomic<bool> started;

// Starts the runtime on first use, and raises in a child forked after that.
inline void ensure_started() {
  if (C10_UNLIKELY(!started.load(std::memory_order_relaxed))) call_python("start");
}

c10::DeviceIndex device_count();
c10::DeviceIndex current_device();
c10::DeviceIndex checked_device(int64_t index);  // -1 is the current device
c10::StreamId current_stream(c10::DeviceIndex device);

// Where this thread's calls go. device/dry_runs.py sets it while it handles a call without values.
enum class Engine : int8_t { kByStream, kMeta, kCpu };
extern thread_local Engine engine;
extern std::atomic<int> dry_streams;

// Whether a call on the device's current stream would have no values.
bool is_dry(c10::DeviceIndex device);

// Tells Python's stream watchers, if there are any. `subject` identifies an event or an allocation.
void notify(const char* action, c10::DeviceIndex device, c10::StreamId stream, const void* subject = nullptr);

// Advances a device generator (the default one if none is given) and returns a CPU generator for one kernel.
at::Generator draw_host_generator(const std::optional<at::Generator>& generator, c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace npusim
