// A short cut past the boxed kernel, for plain calls of operators with the commonest signatures. Putting a small
// call's arguments on a stack and taking them off again would cost more than its arithmetic.
#include "call.h"

namespace npusim {
namespace {

// `Self` is mutable for an in-place operator. A call that needs anything but the CPU kernel goes to `run`.
template <typename Self, typename... Rest>
struct UnboxedKernel final : c10::OperatorKernel {
  static constexpr bool kInPlace = std::is_same_v<Self, at::Tensor&>;
  using Result = std::conditional_t<kInPlace, at::Tensor&, at::Tensor>;

  const c10::TypedOperatorHandle<Result(Self, Rest...)> op;
  PlanSlot slot;

  explicit UnboxedKernel(const c10::OperatorHandle& handle) : op(handle.typed<Result(Self, Rest...)>()) {}

  Result operator()(Self self, Rest... rest) {
    const Plan& plan = slot.get(op);
    Survey found;
    const Argument* next = plan.arguments.data();
    const auto look_at = [&]<typename T>(const T& value) {
      if constexpr (std::is_same_v<T, at::Tensor>) survey_tensor(op, plan, *next++, value, true, found);
      if constexpr (std::is_same_v<T, std::optional<at::ScalarType>>) found.checked |= value.has_value();
    };
    look_at(self), (look_at(rest), ...);
    if constexpr (kInPlace && std::is_same_v<std::tuple<Rest...>, std::tuple<const at::Tensor&, bool>>) {
      found.checked |= gathers_from_target(self, std::get<0>(std::tie(rest...)));
    }
    if (started && found.device >= 0 && plan.has_cpu_kernel && !observing && !dry_streams && !plan.metered &&
        !needs_checking(plan, found) && !needs_stand_in(plan, found)) {
      try {
        return run_plainly(plan, found.device, self, rest...);
      } catch (const std::exception& error) {
        if (!plan.rescues(error) || !may_need_rescue(plan, found)) throw;
      }
    }
    c10::Stack stack{self, rest...};
    run(op, plan, stack);
    if constexpr (kInPlace)
      return self;
    else
      return std::move(stack.back()).toTensor();
  }

  Result run_plainly(const Plan& plan, c10::DeviceIndex device, Self self, Rest... rest) {
    Twins twins(plan, device, true);
    const auto lent = [&]<typename T>(const T& value, bool written = false) -> decltype(auto) {
      if constexpr (std::is_same_v<T, at::Tensor>)
        return twins.lend(c10::MaybeOwned<T>::borrowed(value), written);
      else
        return value;
    };
    at::Tensor& first = lent(self, kInPlace);
    c10::impl::ExcludeDispatchKeyGuard below_autograd(kAboveTheEngine);
    Result result = op.redispatch(kEngineKeys, first, lent(rest)...);
    if constexpr (kInPlace)
      return twins.write_back(), self;
    else
      return twins.adopt(std::move(result));
  }
};

template <typename Kernel>
c10::KernelFunction unboxed(const c10::OperatorHandle& op) {
  return c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(std::make_unique<Kernel>(op));
}

// The signature, in short: Tensor, Scalar, bool, optional dtype; `!` is written. Empty for any other.
std::string spell(const c10::FunctionSchema& schema) {
  if (schema.returns().size() != 1 || schema.returns()[0].type()->kind() != c10::TypeKind::TensorType) return "";
  std::string letters;
  for (const auto& argument : schema.arguments()) {
    const auto& type = *argument.real_type();
    const auto* optional = type.castRaw<c10::OptionalType>();
    if (type.kind() == c10::TypeKind::TensorType)
      letters += 'T';
    else if (type.kind() == c10::TypeKind::NumberType)
      letters += 'S';
    else if (type.kind() == c10::TypeKind::BoolType)
      letters += 'b';
    else if (optional && optional->getElementType()->kind() == c10::TypeKind::ScalarTypeType)
      letters += 'd';
    else
      return "";
    if (argument.alias_info()) letters += argument.alias_info()->isWrite() ? '!' : '@';
  }
  return letters;
}

}  // namespace

std::optional<c10::KernelFunction> unboxed_kernel_for(const c10::OperatorHandle& op) {
  using T = const at::Tensor&;
  using S = const at::Scalar&;
  using Written = at::Tensor&;
  static const std::unordered_map<std::string, c10::KernelFunction (*)(const c10::OperatorHandle&)> makers{
      {"T", unboxed<UnboxedKernel<T>>},
      {"TT", unboxed<UnboxedKernel<T, T>>},
      {"TS", unboxed<UnboxedKernel<T, S>>},
      {"TTS", unboxed<UnboxedKernel<T, T, S>>},
      {"Td", unboxed<UnboxedKernel<T, std::optional<at::ScalarType>>>},
      {"T!", unboxed<UnboxedKernel<Written>>},
      {"T!T", unboxed<UnboxedKernel<Written, T>>},
      {"T!S", unboxed<UnboxedKernel<Written, S>>},
      {"T!TS", unboxed<UnboxedKernel<Written, T, S>>},
      {"T!Tb", unboxed<UnboxedKernel<Written, T, bool>>},
  };
  const auto maker = makers.find(spell(op.schema()));
  return maker == makers.end() ? std::nullopt : std::optional(maker->second(op));
}

}  // namespace npusim
