#include "plan.h"

namespace npusim {

std::atomic<uint64_t> plan_epoch{0};

namespace {

std::optional<Argument::Kind> kind_of(c10::TypePtr type) {
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  if (const auto list = type->cast<c10::ListType>()) {
    return kind_of(list->getElementType()) == Argument::kTensor ? std::optional(Argument::kTensorList) : std::nullopt;
  }
  switch (type->kind()) {
    case c10::TypeKind::TensorType:
      return Argument::kTensor;
    case c10::TypeKind::GeneratorType:
      return Argument::kGenerator;
    case c10::TypeKind::DeviceObjType:
      return Argument::kDevice;
    case c10::TypeKind::ScalarTypeType:
      return Argument::kDtype;
    case c10::TypeKind::MemoryFormatType:
      return Argument::kMemoryFormat;
    default:
      return std::nullopt;
  }
}

}  // namespace

const Plan& PlanSlot::remake(const c10::OperatorHandle& op) {
  const auto& schema = op.schema();
  auto plan = std::make_unique<Plan>();
  plan->epoch = plan_epoch;
  plan->name = c10::toString(op.operator_name());
  plan->argument_count = schema.arguments().size();
  plan->return_count = schema.returns().size();
  plan->has_cpu_kernel = op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);

  std::unordered_map<std::string, c10::IValue> answer;
  const auto pairs = call_python("plan", {plan->name});
  for (const auto& pair : pairs.toTupleRef().elements()) {
    answer[pair.toTupleRef().elements()[0].toStringRef()] = pair.toTupleRef().elements()[1];
  }
  const auto lists = [&](const char* field, const std::string& name) {
    const auto& names = answer.at(field).toTupleRef().elements();
    return std::any_of(names.begin(), names.end(), [&](const auto& item) { return item.toStringRef() == name; });
  };
  for (size_t position = 0; position < plan->argument_count; ++position) {
    const auto& argument = schema.arguments()[position];
    if (const auto kind = kind_of(argument.real_type())) {
      const bool declared = argument.alias_info() && argument.alias_info()->isWrite();
      const auto check = static_cast<DeviceCheck>(answer.at("device_check").toInt());
      const uint64_t checked = answer.at("checked").toTupleRef().elements()[position].toInt();
      plan->arguments.push_back({position, *kind, declared || lists("hidden_writes", argument.name()),
                                 lists("host_arguments", argument.name()) ? DeviceCheck::kNone : check, checked});
    }
  }
  plan->host_results = answer.at("host_results").toInt();
  plan->contiguous_results = answer.at("contiguous_results").toBool();
  plan->fresh_results = answer.at("fresh_results").toBool();
  plan->bumps_versions = plan->fresh_results;  // ATen's operators have a kernel of their own for that
  plan->may_leave_card = answer.at("may_leave_card").toBool();
  plan->saturate = answer.at("saturate").toBool();
  plan->has_rescue = answer.at("has_rescue").toBool();
  plan->metered = answer.at("metered").toBool();
  plan->rescues_float32 = answer.at("rescues_float32").toBool();
  plan->check_always = answer.at("check_always").toBool();
  plan->check_internal_formats = answer.at("check_internal_formats").toBool();
  plan->check_mixed_dtypes = answer.at("check_mixed_dtypes").toBool();
  plan->check_above_rank = answer.at("check_above_rank").toInt();
  if (const auto& stand_in = answer.at("stand_in"); !stand_in.isNone()) {
    plan->stand_in = find_operator(stand_in.toStringRef());
  }
  plan->stand_in_routes = answer.at("stand_in_routes").toBool();
  plan->repeatable = answer.at("repeatable").toBool();
  plan->stand_in_dtypes = answer.at("stand_in_dtypes").toInt();
  plan->stand_in_min_extent = answer.at("stand_in_min_extent").toInt();

  // The outdated plan is left alive, as another thread may be running under it.
  plan_.store(plan.get(), std::memory_order_release);
  return *plan.release();
}

const Plan& look_up_plan(const c10::OperatorHandle& op) {
  static auto& slots = *new std::unordered_map<c10::OperatorHandle, PlanSlot>;
  static std::mutex mutex;
  PlanSlot& slot = (std::lock_guard(mutex), slots[op]);
  const Plan& plan = slot.get(op);
  // Another package may drop its operator and declare a new one at the same address.
  const bool same = plan.argument_count == op.schema().arguments().size() && plan.name.starts_with(op.schema().name());
  return same ? plan : slot.remake(op);
}

std::optional<c10::OperatorHandle> find_operator(const std::string& name) {
  const size_t dot = name.find('.');
  return c10::Dispatcher::singleton().findSchema({name.substr(0, dot), dot == name.npos ? "" : name.substr(dot + 1)});
}

void register_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, c10::KernelFunction kernel) {
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel),
                                                                    std::nullopt, nullptr, "npusim"));
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("replan", [] { ++plan_epoch; });
}

}  // namespace npusim
