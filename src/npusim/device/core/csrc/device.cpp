// Devices, streams and events. Work runs as it is issued, so nothing here ever waits.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "runtime.h"

namespace npusim {

std::atomic<bool> started{false};
std::atomic<int> dry_streams{0};
thread_local Engine engine = Engine::kByStream;

namespace {

constexpr int kStreamsPerPool = 32;

std::atomic<c10::DeviceIndex> visible_devices{0};
std::atomic<bool> watched{false};
std::atomic<bool> dry[kMaxDevices][256];
thread_local c10::DeviceIndex thread_device = 0;
thread_local c10::StreamId thread_streams[kMaxDevices] = {};

struct Event {
  std::chrono::steady_clock::time_point recorded;
  c10::DeviceIndex device;
};

c10::Stream make_stream(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, device), id);
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return visible_devices; }
  c10::Device getDevice() const override { return {kNpu, thread_device}; }
  void setDevice(c10::Device device) const override { thread_device = checked_device(device.index()); }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < kMaxDevices) thread_device = device.index();
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    const auto index = checked_device(device.index());
    return make_stream(index, thread_streams[index]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(checked_device(device.index()), 0);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    static std::atomic<uint32_t> handed_out[kMaxDevices][2];
    ensure_started();
    const auto index = checked_device(device.index());
    const int slot = handed_out[index][high_priority]++ % kStreamsPerPool;
    return make_stream(index, 1 + slot + (high_priority ? kStreamsPerPool : 0));
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto previous = getStream(stream.device());
    thread_streams[previous.device_index()] = stream.id();
    return previous;
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {std::chrono::steady_clock::now(), stream.device_index()};
    notify("record_event", stream.device_index(), stream.id(), *event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event) notify("wait_event", stream.device_index(), stream.id(), event);
  }

  bool queryEvent(void* event) const override {
    if (event) notify("query_event", static_cast<Event*>(event)->device, 0, event);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) notify("synchronize_event", static_cast<Event*>(event)->device, 0, event);
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    const auto span = static_cast<Event*>(end)->recorded - static_cast<Event*>(start)->recorded;
    return std::chrono::duration<double, std::milli>(span).count();
  }

  bool queryStream(const c10::Stream& stream) const override {
    notify("query_stream", stream.device_index(), stream.id());
    return true;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    notify("synchronize_stream", stream.device_index(), stream.id());
  }

  void synchronizeDevice(c10::DeviceIndex device) const override {
    ensure_started();
    notify("synchronize_device", checked_device(device), 0);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    notify("record_stream", stream.device_index(), stream.id(), data.get());
  }

  // Overrides a method that older releases of torch lack.
  bool isStreamCapturing(const c10::Stream& stream) const {
    return watched && call_python("is_capturing", {int64_t{stream.device_index()}, stream.id()}).toBool();
  }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

c10::DeviceIndex device_count() { return visible_devices; }
c10::DeviceIndex current_device() { return thread_device; }
c10::StreamId current_stream(c10::DeviceIndex device) { return thread_streams[device]; }

bool is_dry(c10::DeviceIndex device) {
  return C10_UNLIKELY(dry_streams.load(std::memory_order_relaxed)) && engine != Engine::kCpu &&
         dry[device][uint8_t(thread_streams[device])];
}

c10::DeviceIndex checked_device(int64_t index) {
  if (index == -1) return thread_device;
  TORCH_CHECK(index >= 0 && index < visible_devices, "Invalid device ID: npu:", index, " does not exist, as ",
              int{visible_devices}, " devices are visible. Use a lower index, or see NPUSIM_DEVICES and ",
              "ASCEND_RT_VISIBLE_DEVICES.");
  return static_cast<c10::DeviceIndex>(index);
}

void notify(const char* action, c10::DeviceIndex device, c10::StreamId stream, const void* subject) {
  if (watched) call_python("stream_action", {action, int64_t{device}, stream, reinterpret_cast<int64_t>(subject)});
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("set_device_count", [](int64_t count) { visible_devices = std::min<int64_t>(count, kMaxDevices); });
  m.def("set_started", [](bool value) { started = value; });
  m.def("watch_streams", [](bool value) { watched = value; });
  m.def("set_dry", [](int64_t index, int64_t id, bool value) {
    dry_streams += value - dry[checked_device(index)][uint8_t(id)].exchange(value);
  });
  m.def("set_engine", [](int64_t value) { engine = static_cast<Engine>(value); });
  m.def("current_device", []() -> int64_t { return thread_device; });
  m.def("set_device", [](int64_t index) { thread_device = checked_device(index); });
  m.def("current_stream", [](int64_t index) -> int64_t { return thread_streams[checked_device(index)]; });
  m.def("set_stream", [](int64_t index, int64_t id) { thread_streams[checked_device(index)] = id; });
}

}  // namespace npusim
