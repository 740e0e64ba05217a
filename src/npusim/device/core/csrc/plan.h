// How the boxed kernel treats one operator. device/plans.py decides, and documents the fields.
#pragma once

#include "runtime.h"

namespace npusim {

enum class DeviceCheck : int8_t { kNone, kScalars, kStrict };

// An argument that the boxed kernel must look at.
struct Argument {
  enum Kind : int8_t { kTensor, kTensorList, kGenerator, kDevice, kDtype, kMemoryFormat };

  size_t position;
  Kind kind;
  bool written;
  DeviceCheck check;
  uint64_t checked;  // a bit for each dtype, or memory format, that a check wants to see here, and kHostScalar
};

struct Plan {
  uint64_t epoch;
  std::string name;
  size_t argument_count, return_count;
  std::vector<Argument> arguments;
  uint64_t host_results;
  bool contiguous_results, fresh_results, saturate, bumps_versions, has_rescue, has_cpu_kernel, may_leave_card;

  bool check_always, check_internal_formats, check_mixed_dtypes, metered;
  int64_t check_above_rank;

  std::optional<c10::OperatorHandle> stand_in;
  bool repeatable;
  uint64_t stand_in_dtypes;
  int64_t stand_in_min_extent;
  bool stand_in_routes, rescues_float32;

  // A number that does not fit its dtype is no c10::Error, and only fill_ is known to take it on the chip.
  bool rescues(const std::exception& error) const {
    if (!has_rescue || dynamic_cast<const c10::OutOfMemoryError*>(&error)) return false;
    return dynamic_cast<const c10::Error*>(&error) || name == "aten::fill_.Scalar";
  }
};

extern std::atomic<uint64_t> plan_epoch;

class PlanSlot {
 public:
  const Plan& get(const c10::OperatorHandle& op) {
    const Plan* plan = plan_.load(std::memory_order_acquire);
    const bool current = plan && plan->epoch == plan_epoch.load(std::memory_order_relaxed);
    return C10_LIKELY(current) ? *plan : remake(op);
  }

  const Plan& remake(const c10::OperatorHandle& op);

 private:
  std::atomic<const Plan*> plan_{nullptr};
};

// The plan of an operator that has no kernel object to keep it in.
const Plan& look_up_plan(const c10::OperatorHandle& op);

// Finds `namespace::name` or `namespace::name.overload`.
std::optional<c10::OperatorHandle> find_operator(const std::string& name);

// Registers a kernel for the life of the process.
void register_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, c10::KernelFunction kernel);

}  // namespace npusim
