// A device generator is a seed and an offset. Each kernel draws from a CPU generator derived from the two.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "runtime.h"

namespace npusim {
namespace {

constexpr uint64_t kOffsetPerKernel = 12;

struct Generator final : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };
  std::shared_ptr<State> state;  // shared by graphsafe_get_state and graphsafe_set_state

  explicit Generator(c10::DeviceIndex device, std::shared_ptr<State> initial = std::make_shared<State>())
      : GeneratorImpl({kNpu, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), state(std::move(initial)) {}

  static c10::DeviceType device_type() { return kNpu; }
  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  uint64_t get_offset() const override { return state->offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4, but got ", offset);
    state->offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State) || bytes.numel() == sizeof(uint64_t),
                "RNG state is wrong size: expected 16 or 8 bytes, but got ", bytes.numel());
    State loaded;
    std::memcpy(&loaded, bytes.data(), bytes.numel());
    set_offset(loaded.offset);
    state->seed = loaded.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    state = at::check_generator<Generator>(at::Generator(other))->state;
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), state);
  }

  Generator* clone_impl() const override { return new Generator(device().index(), std::make_shared<State>(*state)); }
};

uint64_t split_mix(uint64_t value) {
  value += 0x9e3779b97f4a7c15;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) { return at::make_generator<Generator>(checked_device(device)); }

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < kMaxDevices; ++index) all->push_back(at::make_generator<Generator>(index));
    return all;
  }();
  return (*generators)[checked_device(device)];
}

at::Generator draw_host_generator(const std::optional<at::Generator>& generator, c10::DeviceIndex device) {
  auto* source = at::get_generator_or_default<Generator>(generator, default_generator(device));
  std::lock_guard lock(source->mutex_);
  const auto [seed, offset] = *source->state;
  source->state->offset += kOffsetPerKernel;
  return at::detail::createCPUGenerator(split_mix(split_mix(seed) + offset));
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("default_generator", [](int64_t device) -> at::Generator { return default_generator(checked_device(device)); });
}

}  // namespace npusim
