// Autocast, with the operator lists supplied by npusim/aten/autocast.py.
#include "twins.h"

// Declared here because ATen/autocast_mode.h includes every operator, which would double the build time.
namespace at::autocast {
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& tensor, c10::DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}  // namespace at::autocast

namespace npusim {
namespace {

enum class CastPolicy { kLower, kFloat32, kFloat32UnlessGiven, kWidest };

bool is_castable(const at::Tensor& tensor) {
  return tensor.defined() && is_npu(tensor) && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

// Replaces each castable tensor among `values` by `change(tensor)`.
template <typename Change>
void map_castable(c10::IValue* values, size_t count, Change change) {
  for (auto* value = values; value != values + count; ++value) {
    if (value->isTensor() && is_castable(value->toTensor())) {
      *value = change(value->toTensor());
    } else if (value->isTensorList()) {
      auto list = value->toTensorVector();
      for (auto& tensor : list) tensor = is_castable(tensor) ? change(tensor) : tensor;
      *value = list;
    }
  }
}

struct AutocastKernel final : c10::OperatorKernel {
  const CastPolicy policy;
  const std::optional<int> dtype_position;

  AutocastKernel(CastPolicy policy, const c10::FunctionSchema& schema)
      : policy(policy), dtype_position(schema.argumentIndexWithName("dtype")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    const size_t count = op.schema().arguments().size();
    auto* values = stack->data() + stack->size() - count;
    if (policy == CastPolicy::kFloat32UnlessGiven && dtype_position) {
      if (values[*dtype_position].isNone() && is_castable(values[0].toTensor())) values[*dtype_position] = at::kFloat;
    } else {
      const auto lower = at::autocast::get_autocast_dtype(kNpu);
      auto target = policy == CastPolicy::kLower || policy == CastPolicy::kWidest ? lower : at::kFloat;
      if (policy == CastPolicy::kWidest) {
        map_castable(values, count, [&](const at::Tensor& tensor) {
          if (tensor.scalar_type() != lower) target = at::kFloat;
          return tensor;
        });
      }
      map_castable(values, count,
                   [&](const at::Tensor& tensor) { return at::autocast::cached_cast(target, tensor, kNpu); });
    }
    op.callBoxed(stack);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("set_autocast_policy", [](std::vector<std::string> names, int64_t policy) {
    for (const auto& name : names) {
      if (const auto op = find_operator(name)) {
        auto kernel = std::make_unique<AutocastKernel>(static_cast<CastPolicy>(policy), op->schema());
        register_kernel(*op, c10::DispatchKey::AutocastPrivateUse1,
                        c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)));
      }
    }
  });
}

}  // namespace npusim
