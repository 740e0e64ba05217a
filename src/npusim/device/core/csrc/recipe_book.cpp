// Finds the recipe for a call by its metadata, and decides when one is worth recording.
#include <ATen/Parallel.h>

#include <bit>

#include "recipe.h"
#include "twins.h"

namespace npusim {
namespace {

constexpr size_t kMostPages = 512;
constexpr size_t kLongestKey = 1 << 14;
constexpr int kLongestWait = 256;

// Everything about a call but its values.
class Key {
 public:
  std::string text;

  void add(int64_t number) { text.append(reinterpret_cast<const char*>(&number), sizeof number); }

  void add(c10::IntArrayRef numbers) {
    add(numbers.size());
    for (const int64_t number : numbers) add(number);
  }

  // False for a kind of value that has no place in a key.
  bool add_value(const c10::IValue& value) {
    text += value.isNone() ? 'n' : value.isInt() ? 'i' : value.isBool() ? 'b' : value.isDouble() ? 'd' : '*';
    if (value.isNone()) return true;
    if (value.isTensor()) return add_tensor(value.toTensor());
    if (value.isInt() || value.isBool()) return add(value.isInt() ? value.toInt() : value.toBool()), true;
    if (value.isDouble()) return add(std::bit_cast<int64_t>(value.toDouble())), true;
    if (value.isString()) return text += 's', add(value.toStringRef().size()), text += value.toStringRef(), true;
    if (!value.isList()) return false;
    const auto items = value.toListRef();
    text += 'l', add(items.size());
    return std::all_of(items.begin(), items.end(), [&](const c10::IValue& item) { return add_value(item); });
  }

 private:
  bool add_tensor(const at::Tensor& tensor) {
    text += tensor.defined() ? 't' : 'u';
    if (!tensor.defined()) return true;
    if (!tensor.is_cpu() || tensor.layout() != c10::kStrided || tensor.key_set().has(c10::DispatchKey::Python))
      return false;
    const auto* impl = tensor.unsafeGetTensorImpl();
    add(std::find(seen_.begin(), seen_.end(), impl) - seen_.begin());  // one tensor may be several arguments
    seen_.push_back(impl);
    add(impl->key_set().raw_repr());
    add(int(tensor.scalar_type()));
    add(impl->sizes()), add(impl->strides()), add(impl->storage_offset());
    const at::Tensor* original = Twins::lender_of(tensor);
    const Memory* memory = original ? memory_of(original->storage()) : nullptr;
    text += memory ? 'm' : original ? 'f' : 'h';
    if (memory) add(memory->tag.format), add(memory->tag.item_size), add(memory->tag.sizes);
    return true;
  }

  c10::SmallVector<const c10::TensorImpl*, 8> seen_;
};

struct Page {
  std::shared_ptr<const Recipe> recipe;
  bool has_served = false;
  int wait = 1, next_wait = 2;  // calls until the next recording. Most calls are never repeated, so the first is not

  void put_off() {
    wait = next_wait;
    next_wait = std::min(2 * next_wait, kLongestWait);
  }
};

// One for each thread, so that none waits for another.
struct Book {
  uint64_t epoch = 0;
  std::unordered_map<std::string, std::shared_ptr<Page>> pages;
};
thread_local Book book;

std::shared_ptr<Page> page_for(const Plan& plan, const c10::Stack& stack) {
  Key key;
  key.text.reserve(512);
  key.add(reinterpret_cast<int64_t>(&plan));
  key.add(int(c10::get_default_dtype_as_scalartype()));
  key.add(at::get_num_threads());
  for (const auto& value : c10::ArrayRef(stack).slice(stack.size() - plan.argument_count)) {
    if (!key.add_value(value) || key.text.size() > kLongestKey) return nullptr;
  }
  if (std::exchange(book.epoch, plan.epoch) != plan.epoch) book.pages.clear();
  if (const auto found = book.pages.find(key.text); found != book.pages.end()) return found->second;
  if (book.pages.size() >= kMostPages) book.pages.clear();
  return book.pages[std::move(key.text)] = std::make_shared<Page>();
}

}  // namespace

void run_repeatable(const Plan& plan, c10::Stack& stack) {
  const auto page = has_listener() ? nullptr : page_for(plan, stack);  // a finaliser may call inside a recording
  if (const auto recipe = page ? page->recipe : nullptr) {
    if (recipe->follow(plan, stack)) {
      page->has_served = true;
      page->next_wait = 2;
      return;
    }
    page->recipe.reset();  // values that steer the stand-in have changed, as lengths do at each step of decoding
    if (!std::exchange(page->has_served, false)) page->put_off();
  }
  if (!page || (page->wait && page->wait--)) return plan.stand_in->redispatchBoxed(kEngineKeys, &stack);
  if (!(page->recipe = Recipe::record(plan, stack))) page->put_off();
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("spoil_recipe", spoil_recipe);
  m.def("forget_recipes", [] { book.pages.clear(); });
}

}  // namespace npusim
