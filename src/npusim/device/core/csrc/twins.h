// CPU twins of a call's tensors, and the way back to the device for its results.
#pragma once

#include "plan.h"
#include "storage.h"

namespace npusim {

// The CPU is the engine. These two, with the allocators in storage.cpp, are all that says so.
constexpr c10::DispatchKeySet kEngineKeys(c10::DispatchKey::CPU);
constexpr auto kEngineAutocastKey = c10::DispatchKey::AutocastCPU;

inline bool is_npu(const at::Tensor& tensor) {
  return tensor.key_set().has_backend(c10::BackendComponent::PrivateUse1Bit);
}

// One kernel's loan of device tensors to the CPU.
class Twins {
 public:
  // Twins that Python will see are never `reusable` for a later call. Those without values are Meta tensors.
  Twins(const Plan& plan, c10::DeviceIndex device, bool reusable, bool with_values = true);
  ~Twins();

  void lend(c10::IValue& argument, bool written);
  at::Tensor& lend(c10::MaybeOwned<at::Tensor> tensor, bool written);  // valid for a call's first few tensors only
  void stop_reuse() { reusable_ = false; }

  // Carries what the kernel did to written twins (a new shape, a larger storage) over to their originals.
  void write_back();
  void adopt(c10::IValue& result);
  at::Tensor adopt(at::Tensor result);

  // The device tensor whose bytes this CPU tensor of the running kernel is a view of, or null.
  static const at::Tensor* lender_of(const at::Tensor& tensor);

 private:
  struct Loan {
    c10::MaybeOwned<at::Tensor> original;
    at::Tensor twin;
    const c10::StorageImpl* host;
    bool written;
  };

  // Twins of this thread's earlier calls, and the call that it is in.
  struct PerThread {
    std::vector<at::Tensor> spares;
    Twins* running = nullptr;
  };
  static thread_local PerThread per_thread;

  at::Tensor make_twin(const at::Tensor& tensor, c10::Storage host);
  const Loan* find_loan(const at::Tensor& tensor);

  const Plan& plan_;
  PerThread& thread_;
  const c10::DeviceIndex device_, outer_device_;
  Twins* const outer_;
  bool reusable_;
  const bool with_values_;
  c10::SmallVector<Loan, 6> loans_;
  c10::SmallVector<std::pair<const c10::StorageImpl*, c10::Storage>, 0> foreign_;  // one twin storage for each
};

}  // namespace npusim
