// Differences between the supported releases of torch that Python cannot bridge.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

// Without this, which torch 2.9 gives to every other device, an operator that has no gradient cannot be called at all.
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, m) {
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1)) {
    m.fallback(torch::autograd::basicAutogradNotImplementedFallback());
  }
}

// Older releases give Python no way to read the reduce operator that a collective's kernel receives.
TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("reduce_op_code", [](const c10::intrusive_ptr<c10d::ReduceOp>& op) { return static_cast<int64_t>(op->op_); });
}
