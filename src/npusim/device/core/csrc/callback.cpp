#include "runtime.h"

namespace npusim {

c10::IValue call_python(const char* name, std::vector<c10::IValue> arguments) {
  static const auto callback = c10::Dispatcher::singleton().findSchemaOrThrow("npusim::callback", "");
  c10::impl::GenericList list(c10::AnyType::get());
  for (auto& argument : arguments) list.push_back(std::move(argument));
  c10::Stack stack{name, std::move(list)};
  callback.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return std::move(stack.back());
}

TORCH_LIBRARY_FRAGMENT(npusim, m) { m.def("callback(str name, Any[] arguments) -> Any"); }

}  // namespace npusim
