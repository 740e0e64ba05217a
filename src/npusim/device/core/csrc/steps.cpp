#include "steps.h"

namespace npusim {
namespace {

// The one key that no part of torch uses, and that sees a composite operator before its parts.
constexpr auto kListenerKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
thread_local Listener* thread_listener = nullptr;

void tell_listener(const c10::OperatorHandle& op, c10::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard deaf_to_its_parts(kListenerKey);
  if (thread_listener) return thread_listener->hear(op, *stack);
  op.callBoxed(stack);  // a worker thread, which has inherited the key
}

}  // namespace

void set_listener(Listener* listener) {
  c10::impl::tls_set_dispatch_key_included(kListenerKey, listener != nullptr);
  thread_listener = listener;
}

bool has_listener() { return thread_listener; }

Form::Form(c10::ArrayRef<c10::IValue> given, c10::function_ref<int(const at::Tensor&)> number_of) {
  for (int position = 0; position < int(given.size()); ++position) {
    auto& value = values.emplace_back(given[position].isList() ? given[position].toList().copy() : given[position]);
    for_each_tensor(given[position], [&](const at::Tensor& tensor, int item) {
      holes.push_back({position, item, number_of(tensor)});
      if (item < 0)
        value = c10::IValue();
      else
        value.toList().set(item, c10::IValue());
    });
  }
}

void Form::push(c10::Stack& stack, c10::function_ref<at::Tensor(int)> tensor_of) const {
  const size_t base = stack.size();
  stack.insert(stack.end(), values.begin(), values.end());
  for (const auto& [position, item, number] : holes) {
    auto& value = stack[base + position];
    if (item < 0) {
      value = tensor_of(number);
    } else {
      if (value.is(values[position])) value = value.toList().copy();
      value.toList().set(item, tensor_of(number));
    }
  }
}

Geometry::Geometry(const at::Tensor& tensor)
    : sizes(tensor.sizes()), strides(tensor.strides()), offset(tensor.storage_offset()), dtype(tensor.dtype()) {}

bool Geometry::describes(const at::Tensor& tensor) const {
  return tensor.sizes() == c10::IntArrayRef(sizes) && tensor.strides() == c10::IntArrayRef(strides) &&
         tensor.storage_offset() == offset && tensor.dtype() == dtype;
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&tell_listener>());
}

}  // namespace npusim
