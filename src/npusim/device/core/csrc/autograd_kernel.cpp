// Takes a custom operator past its Python kernel for autograd when there is nothing to record.
#include <c10/core/GradMode.h>

#include "plan.h"
#include "steps.h"

namespace npusim {
namespace {

void skip_unless_recorded(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  bool is_recorded = keys.has(c10::DispatchKey::Python);
  if (c10::GradMode::is_enabled()) {
    for (const auto& value : c10::ArrayRef(*stack).slice(stack->size() - op.schema().arguments().size()))
      for_each_tensor(value, [&](const at::Tensor& tensor, int) { is_recorded |= tensor.requires_grad(); });
  }
  if (is_recorded) return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset);
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("skip_idle_autograd", [](std::string name) {
    register_kernel(*find_operator(name), c10::DispatchKey::AutogradPrivateUse1,
                    c10::KernelFunction::makeFromBoxedFunction<&skip_unless_recorded>());
  });
}

}  // namespace npusim
