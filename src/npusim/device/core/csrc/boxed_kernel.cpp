// The one kernel that runs every operator: check, lend the tensors to the CPU kernel, relabel its results.
#include <c10/util/ScopeExit.h>

#include "absence.h"
#include "call.h"
#include "recipe.h"

namespace npusim {
namespace {

// Above zero inside a composite operator that was checked as a whole.
thread_local int inside_composite = 0;

Survey survey(const c10::OperatorHandle& op, const Plan& plan, const c10::IValue* values, bool check_devices) {
  Survey found;
  for (const auto& argument : plan.arguments) {
    const auto& value = values[argument.position];
    if (value.isTensor()) {
      survey_tensor(op, plan, argument, value.toTensor(), check_devices, found);
    } else if (value.isList()) {
      for (const auto& item : value.toListRef()) {
        if (item.isTensor()) survey_tensor(op, plan, argument, item.toTensor(), check_devices, found);
      }
    } else if (value.isDevice() && value.toDevice().type() == kNpu) {
      found.device = checked_device(value.toDevice().index());
    } else if (value.isInt()) {  // a dtype or a memory format
      const uint64_t bit = uint64_t{1} << value.toInt();
      if (argument.kind == Argument::kDtype) found.dtypes |= bit;
      found.checked |= bit & argument.checked;
    }
  }
  if (found.device < 0) found.device = current_device();
  return found;
}

void check(const Plan& plan, const Survey& found, const c10::IValue* values) {
  if (C10_LIKELY(!needs_checking(plan, found)) || engine != Engine::kByStream) return;
  std::vector<c10::IValue> arguments{plan.name, inside_composite > 0, int64_t(found.dtypes), found.rank,
                                     found.internal_format};
  arguments.insert(arguments.end(), values, values + plan.argument_count);
  call_python("check", std::move(arguments));
}

void call_proxy(const Plan& plan, const char* role, c10::Stack& stack) {
  find_operator(call_python("proxy", {plan.name, role}).toStringRef())->redispatchBoxed(kEngineKeys, &stack);
}

// Of a tensor or a list of them.
bool is_on_one_card(const c10::IValue& value) {
  if (value.isTensor()) return is_npu(value.toTensor());
  const auto items = value.toListRef();
  return std::all_of(items.begin(), items.end(), [&](const c10::IValue& item) {
    return is_npu(item.toTensor()) && item.toTensor().device() == items.front().toTensor().device();
  });
}

// Runs the CPU kernel, and if that raises, the plan's rescue.
void run_or_rescue(const c10::OperatorHandle& op, const Plan& plan, Twins& twins, c10::Stack& stack) {
  const size_t base = stack.size() - plan.argument_count;
  c10::SmallVector<c10::IValue, 8> arguments(stack.begin() + base, stack.end());
  try {
    op.redispatchBoxed(kEngineKeys, &stack);
  } catch (const std::exception& error) {
    if (!plan.rescues(error)) throw;
    const auto first_error = std::current_exception();
    twins.stop_reuse();
    stack.resize(base);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    try {
      call_proxy(plan, "rescue", stack);
    } catch (const std::exception&) {
      std::rethrow_exception(first_error);
    }
  }
}

void run_unmetered(const c10::OperatorHandle& op, const Plan& plan, c10::Stack& stack) {
  ensure_started();
  const size_t base = stack.size() - plan.argument_count;
  if (plan.may_leave_card && !is_on_one_card(stack[base + plan.arguments.front().position])) {
    return op.redispatchBoxed(kEngineKeys, &stack);
  }
  const Survey found = survey(op, plan, stack.data() + base, true);
  check(plan, found, stack.data() + base);
  if (is_dry(found.device) && engine == Engine::kByStream) return call_proxy(plan, "without_values", stack);
  if (C10_UNLIKELY(kept_elements) && engine == Engine::kByStream) {
    if (!compute_if_small(op, stack, [&] { run_unmetered(op, plan, stack); }))
      call_proxy(plan, "without_values", stack);
    return;
  }

  const bool with_values = engine != Engine::kMeta;
  const bool stands_in = !with_values || needs_stand_in(plan, found);
  TORCH_CHECK_NOT_IMPLEMENTED(
      stands_in || plan.has_cpu_kernel || op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), "The operator '",
      plan.name, "' is not currently supported on the NPU backend, and has ", "no CPU kernel to fall back to.");
  std::unique_ptr<Observation> seen;
  if (C10_UNLIKELY(observing)) seen = std::make_unique<Observation>(plan, found.device, stack.data() + base);
  Twins twins(plan, found.device, !stands_in && plan.name.starts_with("aten::"), with_values);
  for (const auto& argument : plan.arguments) {
    auto& value = stack[base + argument.position];
    if (argument.kind == Argument::kGenerator) {
      value = with_values ? draw_host_generator(value.toOptional<at::Generator>(), found.device) : c10::IValue();
    } else if (argument.kind == Argument::kDevice) {
      value = c10::Device(with_values ? c10::kCPU : c10::kMeta);
    } else if (argument.kind == Argument::kTensor || argument.kind == Argument::kTensorList) {
      twins.lend(value, argument.written);
    }
  }

  c10::impl::ExcludeDispatchKeyGuard below_autograd(kAboveTheEngine);
  if (with_values && plan.name == "aten::copy_" &&
      gathers_from_target(stack[base].toTensor(), stack[base + 1].toTensor())) {
    stack[base + 1] = stack[base + 1].toTensor().clone();
  }
  if (!with_values) {
    call_proxy(plan, "outline", stack);
  } else if (stands_in && plan.repeatable) {
    run_repeatable(plan, stack);
  } else if (stands_in) {
    plan.stand_in->redispatchBoxed(kEngineKeys, &stack);
  } else if (may_need_rescue(plan, found)) {
    run_or_rescue(op, plan, twins, stack);
  } else {
    op.redispatchBoxed(kEngineKeys, &stack);
  }
  twins.write_back();
  for (size_t index = 0; index < plan.return_count; ++index) {
    if (!(plan.host_results >> index & 1)) twins.adopt(stack[base + index]);
  }
  if (seen) seen->report(stack.data() + base);
}

}  // namespace

void run(const c10::OperatorHandle& op, const Plan& plan, c10::Stack& stack) {
  if (C10_LIKELY(!plan.metered) || engine != Engine::kByStream) return run_unmetered(op, plan, stack);
  std::vector<c10::IValue> call{plan.name};
  call.insert(call.end(), stack.end() - plan.argument_count, stack.end());
  run_unmetered(op, plan, stack);
  call.insert(call.end(), stack.end() - plan.return_count, stack.end());
  call_python("meter", std::move(call));
}

namespace {

template <typename Kernel, typename... Arguments>
c10::KernelFunction boxed(Arguments... arguments) {
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(arguments...));
}

struct BoxedKernel final : c10::OperatorKernel {
  PlanSlot plan;
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    run(op, plan.get(op), *stack);
  }
};

void boxed_fallback(const c10::OperatorHandle& op, c10::Stack* stack) { run(op, look_up_plan(op), *stack); }

// For an operator that torch decomposes but the chip runs whole: it is checked here, and its parts are not.
struct CompositeKernel final : c10::OperatorKernel {
  PlanSlot slot;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    std::optional<c10::OperatorHandle> stand_in;
    const Plan& plan = slot.get(op);
    if (!keys.has(c10::DispatchKey::Python)) {  // tensors being traced have no values to check
      const auto* values = stack->data() + stack->size() - plan.argument_count;
      const Survey found = survey(op, plan, values, false);
      check(plan, found, values);
      if (needs_stand_in(plan, found)) stand_in = plan.stand_in;
    }
    if (plan.stand_in_routes) return plan.stand_in->redispatchBoxed(kEngineKeys, stack);
    ++inside_composite;
    const auto leave = c10::make_scope_exit([] { --inside_composite; });
    if (stand_in) return stand_in->redispatchBoxed(kEngineKeys, stack);
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
};

// Runs another key's kernel on device tensors as they are: right for kernels that touch no values.
struct BorrowedKernel final : c10::OperatorKernel {
  const c10::DispatchKeySet keys;
  explicit BorrowedKernel(c10::DispatchKey key) : keys(key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    op.redispatchBoxed(keys, stack);
  }
};

// Names that this release of torch lacks, or that have a kernel for `key` already, are passed over.
void register_all(const std::vector<std::string>& names, c10::DispatchKey key,
                  const std::function<c10::KernelFunction(const c10::OperatorHandle&)>& make) {
  for (const auto& name : names) {
    if (const auto op = find_operator(name); op && !op->hasKernelForDispatchKey(key)) {
      register_kernel(*op, key, make(*op));
    }
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&boxed_fallback>()); }

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  // The fallback is not enough for an operator that also has a composite kernel, which would win.
  m.def("box_operators", [](std::vector<std::string> names) {
    for (const auto& name : c10::Dispatcher::singleton().getRegistrationsForDispatchKey(c10::DispatchKey::CPU)) {
      if (name.name.starts_with("aten::"))
        names.push_back(name.name + (name.overload_name.empty() ? "" : "." + name.overload_name));
    }
    register_all(names, c10::DispatchKey::PrivateUse1, [](const auto& op) {
      const auto quicker = unboxed_kernel_for(op);
      return quicker ? *quicker : boxed<BoxedKernel>();
    });
  });
  m.def("check_composites", [](std::vector<std::string> names) {
    std::erase_if(names, [](const auto& name) {
      const auto op = find_operator(name);
      return !op || !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
             op->hasKernelForDispatchKey(c10::DispatchKey::CPU);
    });
    for (const auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
      register_all(names, key, [](const auto&) { return boxed<CompositeKernel>(); });
    }
  });
  m.def("borrow_kernels", [](std::vector<std::string> names, std::string key, std::string lender) {
    register_all(names, c10::parseDispatchKey(key),
                 [&](const auto&) { return boxed<BorrowedKernel>(c10::parseDispatchKey(lender)); });
  });
}

}  // namespace npusim
