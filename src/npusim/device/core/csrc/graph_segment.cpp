// A run of a graph's calls, replayed without Python. graphs/segments.py builds one; `Run` in tasks.py is its model.
#include <c10/util/ScopeExit.h>

#include "steps.h"
#include "storage.h"

namespace npusim {
namespace {

class Segment final : public torch::CustomClassHolder, Listener {
 public:
  void add_slot(const c10::Storage& held, int64_t serial, int64_t nbytes) {
    slots_.push_back({held ? std::optional(held.getWeakStorageImpl()) : std::nullopt, serial, size_t(nbytes)});
  }

  // The thread's next call is kept, and not made. Its arguments are `models`, Meta tensors that stand for views of
  // these slots. So are the results, but for those in slot -1, which need no storing.
  void expect_call(at::TensorList models, at::IntArrayRef slots, int64_t results, std::vector<int64_t> released) {
    auto& call = calls_.emplace_back(Call{.released = std::move(released)});
    for (size_t index = 0; index < models.size(); ++index) {
      (index + results < models.size() ? call.views : call.results).push_back({slots[index], Geometry(models[index])});
    }
    models_ = models.vec();
    set_listener(this);
  }

  void give(int64_t slot, c10::Storage temporary) { slots_.at(slot).temporary = std::move(temporary); }

  // Returns each temporary that later tasks need, after its slot.
  c10::IValue run() {
    const auto let_go = c10::make_scope_exit([&] {
      for (auto& slot : slots_) slot.temporary = {};
    });
    c10::Stack stack;
    for (const auto& call : calls_) {
      call.arguments.push(stack,
                          [&](int number) { return number < 0 ? constants_[~number] : tensor(call.views[number]); });
      call.op->callBoxed(stack);
      size_t next = 0;
      for (const auto& returned : stack) {
        for_each_tensor(returned, [&](const at::Tensor& result, int) {
          if (next < call.results.size()) store(call.results[next++], result);
        });
      }
      stack.clear();
      for (const int64_t slot : call.released) slots_[slot].temporary = {};
    }
    std::vector<c10::IValue> left;
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (slots_[slot].temporary) left.insert(left.end(), {int64_t(slot), slots_[slot].temporary});
    }
    return c10::ivalue::Tuple::create(std::move(left));
  }

 private:
  struct Slot {
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    int64_t serial;
    size_t nbytes;
    c10::Storage temporary;

    c10::Storage held() const {
      c10::Storage own(storage ? storage->lock() : c10::intrusive_ptr<c10::StorageImpl>());
      const Memory* memory = own ? memory_of(own) : nullptr;
      return own && own.nbytes() >= nbytes && (memory ? memory->serial : 0) == serial ? own : c10::Storage();
    }
  };

  struct View {
    int64_t slot;
    Geometry geometry;
  };

  struct Call {
    std::optional<c10::OperatorHandle> op;
    Form arguments;  // numbered by view, or for a constant by the complement of its place
    std::vector<View> views, results;
    std::vector<int64_t> released;
  };

  void hear(const c10::OperatorHandle& op, c10::Stack& stack) override {
    const size_t base = stack.size() - op.schema().arguments().size();
    calls_.back().op = op;
    calls_.back().arguments = Form(c10::ArrayRef(stack).slice(base), [&](const at::Tensor& tensor) -> int {
      for (size_t index = 0; index < models_.size(); ++index) {
        if (models_[index].is_same(tensor)) return index;
      }
      constants_.push_back(tensor);
      return ~int(constants_.size() - 1);
    });
    models_.clear();
    stack.resize(base);
    stack.resize(base + op.schema().returns().size());
  }

  at::Tensor tensor(const View& view) {
    auto& slot = slots_[view.slot];
    c10::Storage storage = slot.held();
    if (!storage && !slot.temporary) slot.temporary = call_python("allocate_slot", {view.slot}).toTensor().storage();
    if (!storage) storage = slot.temporary;
    const c10::DispatchKeySet backend(c10::computeDispatchKey({}, {}, storage.device()));
    auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), backend, view.geometry.dtype);
    made.unsafeGetTensorImpl()->set_sizes_and_strides(view.geometry.sizes, view.geometry.strides, view.geometry.offset);
    return made;
  }

  void store(const View& view, const at::Tensor& result) {
    if (view.slot < 0) return;
    if (!view.geometry.describes(result) || result.scalar_type() == at::kFloat4_e2m1fn_x2)
      call_python("copy_result", {tensor(view), result});
    else if (slots_[view.slot].held())
      tensor(view).copy_(result, true);
    else
      slots_[view.slot].temporary = result.storage();
  }

  std::vector<Slot> slots_;
  std::vector<Call> calls_;
  std::vector<at::Tensor> constants_, models_;
};

using Values = c10::ArrayRef<c10::IValue>;

// The kernel of an operator whose first argument is a segment. Typed kernels would take seconds longer to compile.
template <auto kMethod>
void call_method(const c10::OperatorHandle&, c10::Stack* stack) {
  const auto values = std::exchange(*stack, {});
  kMethod(static_cast<Segment&>(*values[0].toCapsule()), Values(values).slice(1), *stack);
}

template <auto kMethod>
void define_method(torch::Library& library, const char* schema) {
  library.def(schema, torch::CppFunction::makeFromBoxedFunction<&call_method<kMethod>>());
}

void new_segment(const c10::OperatorHandle&, c10::Stack* stack) {
  stack->push_back(c10::IValue::make_capsule(c10::make_intrusive<Segment>()));
}

void add_slot(Segment& segment, Values given, c10::Stack&) {
  segment.add_slot(given[0].isNone() ? c10::Storage() : given[0].toStorage(), given[1].toInt(), given[2].toInt());
}

void expect_call(Segment& segment, Values given, c10::Stack&) {
  segment.expect_call(given[0].toTensorVector(), given[1].toIntVector(), given[2].toInt(), given[3].toIntVector());
}

void give_temporary(Segment& segment, Values given, c10::Stack&) {
  segment.give(given[0].toInt(), given[1].toStorage());
}

void run_segment(Segment& segment, Values, c10::Stack& results) { results.push_back(segment.run()); }

}  // namespace

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("new_segment() -> Capsule", torch::CppFunction::makeFromBoxedFunction<&new_segment>());
  define_method<add_slot>(m, "add_slot(Capsule segment, Storage? held, int serial, int nbytes) -> ()");
  define_method<expect_call>(
      m, "expect_call(Capsule segment, Tensor[] models, int[] slots, int results, int[] released) -> ()");
  define_method<give_temporary>(m, "give_temporary(Capsule segment, int slot, Storage storage) -> ()");
  define_method<run_segment>(m, "run_segment(Capsule segment) -> Any");
  m.def("stop_listening", [] { set_listener(nullptr); });
}

}  // namespace npusim
