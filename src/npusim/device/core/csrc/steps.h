// Operator calls that the core keeps, to make them again without Python. Recipes and graphs are lists of them.
#pragma once

#include "runtime.h"

namespace npusim {

// Calls `visit(tensor, item)` for a value that is a tensor (item -1), or for each tensor in a list.
template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor(), -1);
  } else if (value.isList()) {
    const auto items = value.toListRef();
    for (int item = 0; item < int(items.size()); ++item) {
      if (items[item].isTensor() && items[item].toTensor().defined()) visit(items[item].toTensor(), item);
    }
  }
}

// Some values, with holes where their tensors were. The owner numbers the tensors, and gives them when asked.
class Form {
 public:
  Form() = default;
  Form(c10::ArrayRef<c10::IValue> values, c10::function_ref<int(const at::Tensor&)> number_of);

  void push(c10::Stack& stack, c10::function_ref<at::Tensor(int)> tensor_of) const;

  struct Hole {
    int position, item, number;
  };
  std::vector<c10::IValue> values;
  std::vector<Hole> holes;
};

// A tensor without its values.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor);
  bool describes(const at::Tensor& tensor) const;

  c10::SmallVector<int64_t, 5> sizes, strides;
  int64_t offset;
  caffe2::TypeMeta dtype;
};

// While one of these is this thread's, it takes each call that the thread makes, before any kernel does.
struct Listener {
  virtual void hear(const c10::OperatorHandle& op, c10::Stack& stack) = 0;
};

void set_listener(Listener* listener);  // or null
bool has_listener();

}  // namespace npusim
