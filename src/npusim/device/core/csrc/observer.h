// Shows `npusim check` which bytes each kernel touches. tools/check/races.py finds the races among them.
#pragma once

#include "plan.h"

namespace npusim {

extern std::atomic<bool> observing;

// One kernel's accesses.
class Observation {
 public:
  Observation(const Plan& plan, c10::DeviceIndex device, const c10::IValue* arguments);
  void report(const c10::IValue* results);

 private:
  enum Use { kRead, kWrite, kResult };

  void add(const c10::IValue& value, Use use);

  const Plan& plan_;
  const c10::DeviceIndex device_;
  c10::DeviceIndex other_device_;
  bool pageable_ = false;
  std::vector<c10::IValue> new_storages_, accesses_;
};

// Notes that the storage which an Observation gave this number is gone.
void observe_release(int64_t number);

}  // namespace npusim
