// Which tensors have no values under `npusim size`. device/absence.py says what that means.
#pragma once

#include "plan.h"

namespace npusim {

// Above zero under `npusim size`, where only smaller tensors have values.
extern std::atomic<int64_t> kept_elements;

// From this size up, such a run maps a tensor's memory, which costs the host nothing until it is written.
constexpr size_t kSparedBytes = size_t{64} << 10;

// Runs a call whose operands all have their values. False, with the stack as it was, if it needs Python's answer.
bool compute_if_small(const c10::OperatorHandle& op, c10::Stack& stack, c10::function_ref<void()> compute);

// Marks `to` as `from` is marked, and says whether there are values to copy.
bool pass_on_absence(const c10::Storage& from, const c10::Storage& to);

}  // namespace npusim
