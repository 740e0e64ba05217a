#include "recipe.h"

#include <c10/util/ScopeExit.h>

#include "twins.h"

namespace npusim {
namespace {

constexpr size_t kMostSteps = 256;  // a longer call is a large one, which gains nothing
constexpr size_t kMostKeptBytes = 1 << 17;

thread_local bool is_spoilt = false;

std::string contents_of(const at::Tensor& tensor) {
  const auto dense = tensor.contiguous();
  return tensor.numel() ? std::string(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()) : "";
}

bool is_same_number(const c10::IValue& a, const c10::IValue& b) {
  if (a.isDouble() && b.isDouble())
    return a.toDouble() == b.toDouble() && std::signbit(a.toDouble()) == std::signbit(b.toDouble());
  return a.isInt() ? b.isInt() && a.toInt() == b.toInt() : a.isBool() && b.isBool() && a.toBool() == b.toBool();
}

bool has_shapes_from_metadata(const c10::OperatorHandle& op) {
  const auto& name = op.schema().name();
  return op.schema().hasAnyAliasInfo() || op.hasTag(at::Tag::pointwise) || name.starts_with("npusim::") ||
         name.find("empty") != name.npos;
}

}  // namespace

class Recipe::Recorder final : public Listener {
 public:
  Recorder(Recipe& recipe, c10::ArrayRef<c10::IValue> arguments) : recipe_(recipe) {
    for (const auto& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& tensor, int) {
        add(tensor);
        given_.push_back(tensor.storage());
      });
    }
  }

  void hear(const c10::OperatorHandle& op, c10::Stack& stack) override {
    const auto& schema = op.schema();
    const auto& name = schema.name();
    is_spoilt |= recipe_.steps_.size() >= kMostSteps || !(name.starts_with("aten::") || name.starts_with("npusim::"));
    if (!is_spoilt) {
      // `tolist` and `numpy` make the first call just before they read, and `torch.tensor` the second after it wrote.
      if (name == "aten::resolve_conj")
        note_reading(stack.back().toTensor());
      else if (name == "aten::lift_fresh")
        note_literal(stack.back().toTensor());
      else
        return make_call(op, stack);
    }
    op.callBoxed(stack);
  }

  void finish(c10::ArrayRef<c10::IValue> results) {
    recipe_.results_ = form_of(results);
    // A tensor from nowhere is a constant if Python keeps it. Otherwise it was made out of our hearing.
    for (const auto& stranger : strangers_) is_spoilt |= stranger.expired();
    for (const auto& [tensor, bytes] : read_) is_spoilt |= contents_of(tensor) != bytes;  // NumPy may write too
    std::vector<bool> is_needed(recipe_.constants_.size());
    for (const auto& hole : recipe_.results_.holes) {
      is_needed[hole.number] = true;
      is_spoilt |= recipe_.constants_[hole.number].defined();
    }
    for (auto step = recipe_.steps_.rbegin(); step != recipe_.steps_.rend(); ++step) {
      for (const Form* form : {&step->results, &step->arguments}) {
        for (const auto& hole : form->holes) {
          if (!is_needed[hole.number]) step->last_used.push_back(hole.number);
          is_needed[hole.number] = true;
        }
      }
    }
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  int add(const at::Tensor& tensor, at::Tensor constant = {}) {
    is_spoilt |= !tensor.is_cpu() || tensor.layout() != c10::kStrided;
    pinned_.emplace_back(tensor.getIntrusivePtr());  // so that no later tensor gets its address
    recipe_.constants_.push_back(std::move(constant));
    return numbers_[tensor.unsafeGetTensorImpl()] = recipe_.constants_.size() - 1;
  }

  bool keep(const at::Tensor& tensor) {
    is_spoilt |= !tensor.is_cpu() || tensor.layout() != c10::kStrided || (kept_ += tensor.nbytes()) > kMostKeptBytes;
    return !is_spoilt;
  }

  int number_of(const at::Tensor& tensor) {
    if (const auto known = numbers_.find(tensor.unsafeGetTensorImpl()); known != numbers_.end()) return known->second;
    if (!keep(tensor)) return add(tensor);
    auto copy = tensor.clone();
    is_spoilt |= !Geometry(tensor).describes(copy);
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    else
      strangers_.emplace_back(tensor.getIntrusivePtr());
    shared_.push_back(tensor.storage());
    return add(tensor, std::move(copy));
  }

  Form form_of(c10::ArrayRef<c10::IValue> values) {
    return Form(values, [&](const at::Tensor& tensor) { return number_of(tensor); });
  }

  bool has_written() const { return recipe_.first_write_ != SIZE_MAX; }

  void note_reading(const at::Tensor& tensor) {
    is_spoilt |= has_written();
    if (!keep(tensor)) return;
    read_.emplace_back(tensor, contents_of(tensor));
    recipe_.steps_.push_back({.arguments = form_of({tensor}), .bytes = read_.back().second});
  }

  // The stand-in may go on to change it, so each call gets a copy.
  void note_literal(const at::Tensor& tensor) {
    static const auto clone = *find_operator("aten::clone");
    if (!keep(tensor)) return;
    const auto literal = tensor.clone();
    is_spoilt |= !Geometry(tensor).describes(literal);
    add(literal, literal);
    Form arguments = form_of({literal, c10::IValue()});
    add(tensor);
    recipe_.steps_.push_back({clone, std::move(arguments), form_of({tensor}), {Geometry(tensor)}});
  }

  void note_writes(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
    for (size_t position = 0; position < arguments.size(); ++position) {
      const auto* alias = schema.arguments()[position].alias_info();
      if (!alias || !alias->isWrite()) continue;
      for_each_tensor(arguments[position], [&](const at::Tensor& tensor, int) {
        const auto is_in = [&](const std::vector<c10::Storage>& storages) {
          return std::any_of(storages.begin(), storages.end(),
                             [&](auto& s) { return s.is_alias_of(tensor.storage()); });
        };
        is_spoilt |= is_in(shared_);
        if (is_in(given_) && !has_written()) recipe_.first_write_ = recipe_.steps_.size();
      });
    }
  }

  void make_call(const c10::OperatorHandle& op, c10::Stack& stack) {
    const auto& schema = op.schema();
    const size_t base = stack.size() - schema.arguments().size();
    Step step{op, form_of(c10::ArrayRef(stack).slice(base))};
    if (is_spoilt) return op.callBoxed(stack);
    note_writes(schema, c10::ArrayRef(stack).slice(base));
    auto if_it_raises = c10::make_scope_exit(spoil_recipe);
    op.callBoxed(stack);
    if_it_raises.release();
    const auto results = c10::ArrayRef(stack).slice(base);
    bool is_idle = !schema.is_mutable();  // such as a cast to the dtype that a tensor has
    step.results = Form(results, [&](const at::Tensor& tensor) {
      const auto known = numbers_.find(tensor.unsafeGetTensorImpl());
      if (known != numbers_.end() && schema.hasAnyAliasInfo()) return known->second;
      return is_idle = false, add(tensor);
    });
    for (const auto& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor, int) {
        if (!is_spoilt) step.geometries.emplace_back(tensor);
      });
      if (result.isTensor() || result.isTensorList()) continue;
      is_spoilt |= has_written() || !is_same_number(result, result);
      is_idle = false;
    }
    is_spoilt |= has_written() && !has_shapes_from_metadata(op);
    if (!is_idle || step.results.holes.empty()) recipe_.steps_.push_back(std::move(step));
  }

  Recipe& recipe_;
  std::unordered_map<const c10::TensorImpl*, int> numbers_;
  std::vector<Weak> pinned_, strangers_;
  std::vector<c10::Storage> given_, shared_;  // of the arguments, and of the constants
  std::vector<std::pair<at::Tensor, std::string>> read_;
  size_t kept_ = 0;
};

std::shared_ptr<const Recipe> Recipe::record(const Plan& plan, c10::Stack& stack) {
  const size_t base = stack.size() - plan.argument_count;
  auto recipe = std::make_shared<Recipe>();
  Recorder recorder(*recipe, c10::ArrayRef(stack).slice(base));
  is_spoilt = false;
  {
    set_listener(&recorder);
    const auto stop = c10::make_scope_exit([] { set_listener(nullptr); });
    plan.stand_in->redispatchBoxed(kEngineKeys, &stack);
  }
  if (!is_spoilt) recorder.finish(c10::ArrayRef(stack).slice(base));
  return is_spoilt ? nullptr : recipe;
}

void spoil_recipe() { is_spoilt = true; }

bool Recipe::take(const Step& step, std::vector<at::Tensor>& tensors, c10::Stack& stack) const {
  const auto tensor_of = [&](int number) { return tensors[number].defined() ? tensors[number] : constants_[number]; };
  if (!step.op) return contents_of(tensor_of(step.arguments.holes[0].number)) == step.bytes;
  step.arguments.push(stack, tensor_of);
  step.op->callBoxed(stack);
  size_t next = 0;
  bool is_alike = true;
  for (size_t position = 0; position < stack.size(); ++position) {
    const auto& expected = step.results.values[position];
    is_alike &= !expected.isScalar() || is_same_number(expected, stack[position]);
    for_each_tensor(stack[position], [&](const at::Tensor& tensor, int) {
      is_alike = is_alike && next < step.geometries.size() && step.geometries[next].describes(tensor);
      if (is_alike) tensors[step.results.holes[next++].number] = tensor;
    });
  }
  stack.clear();
  return is_alike && next == step.geometries.size();
}

bool Recipe::follow(const Plan& plan, c10::Stack& stack) const {
  const size_t base = stack.size() - plan.argument_count;
  std::vector<at::Tensor> tensors(constants_.size());
  size_t next = 0;
  for (const auto& argument : plan.arguments) {
    for_each_tensor(stack[base + argument.position], [&](const at::Tensor& tensor, int) { tensors[next++] = tensor; });
  }
  c10::Stack scratch;
  scratch.reserve(12);
  for (size_t index = 0; index < steps_.size(); ++index) {
    try {
      if (!take(steps_[index], tensors, scratch)) {
        TORCH_INTERNAL_ASSERT(index < first_write_, plan.name, " gave another shape than it did for the same call");
        return false;
      }
    } catch (const std::exception&) {
      if (index < first_write_) return false;  // the stand-in meets the error too, and may explain it
      throw;
    }
    for (const int number : steps_[index].last_used) tensors[number].reset();
  }
  stack.resize(base);
  results_.push(stack, [&](int number) { return tensors[number]; });
  return true;
}

}  // namespace npusim
