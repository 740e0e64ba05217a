#include "absence.h"

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <unistd.h>

#include "twins.h"

namespace npusim {

std::atomic<int64_t> kept_elements{0};

namespace {

enum Absence : int8_t { kPresent, kGuessed, kAbsent, kLarge };

constexpr int64_t kComputedBytes = 128 << 20;  // for one result or temporary, unless kept tensors are larger

// Token ids, masks and pickled objects steer a program.
int64_t kept_integers() { return std::max<int64_t>(16 * kept_elements, 1 << 20); }

// A device tensor shares its mark with its CPU twins. The weak reference keeps the key from being used again.
struct Mark {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Absence absence;
};
auto& marks = *new std::unordered_map<const c10::StorageImpl*, Mark>;
std::mutex& marks_mutex = fork_safe_mutex<Mark>();

const c10::Storage& bytes_of(const at::Tensor& tensor) {
  const Memory* memory = memory_of(tensor.storage());
  return memory ? memory->host : tensor.storage();
}

Absence mark_of(const c10::Storage& storage) {
  std::lock_guard lock(marks_mutex);
  const auto found = marks.find(storage.unsafeGetStorageImpl());
  return found == marks.end() ? kPresent : found->second.absence;
}

void set_mark(const c10::Storage& storage, Absence absence) {
  static size_t purge_at = 0;
  std::lock_guard lock(marks_mutex);
  if (absence == kPresent) return void(marks.erase(storage.unsafeGetStorageImpl()));
  marks.insert_or_assign(storage.unsafeGetStorageImpl(), Mark{storage.getWeakStorageImpl(), absence});
  if (marks.size() < purge_at) return;
  std::erase_if(marks, [](const auto& entry) { return entry.second.storage.expired(); });
  purge_at = 2 * marks.size() + 1024;
}

bool has_bytes(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor.key_set().has(c10::DispatchKey::Python) &&
         !tensor.is_meta() && tensor.numel();
}

// Memory that torch does not own, such as a mapped file, keeps its values for whoever takes a small part of it.
// Its narrower integers are likely to be quantised weights.
bool is_large(const at::Tensor& tensor, Absence mark) {
  const auto& storage = tensor.storage();
  const auto dtype = tensor.scalar_type();
  const bool steers = storage.resizable() ? at::isIntegralType(dtype, true) && dtype != at::kChar : dtype == at::kLong;
  if (steers && mark != kAbsent) return tensor.numel() >= kept_integers();
  const int64_t held = storage.resizable() ? storage.nbytes() / tensor.itemsize() : 0;
  return std::max(tensor.numel(), held) >= kept_elements;
}

Absence absence_of(const c10::IValue& value) {
  Absence most = kPresent;
  if (value.isList()) {
    for (const auto& item : value.toListRef()) most = std::max(most, absence_of(item));
  } else if (value.isTensor() && has_bytes(value.toTensor())) {
    const Absence mark = mark_of(bytes_of(value.toTensor()));
    most = is_large(value.toTensor(), mark) ? kLarge : mark;
  }
  return most;
}

void give_back_pages(const c10::Storage& storage) {
  const uintptr_t page = getpagesize(), start = reinterpret_cast<uintptr_t>(storage.data());
  const uintptr_t first = (start + page - 1) / page * page, last = (start + storage.nbytes()) / page * page;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
}

// Notes what a call has left in the tensors that it wrote. Those that hold nothing cost the host nothing.
void settle(const c10::IValue& value, Absence absence) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) settle(item, absence);
  }
  if (!value.isTensor() || !has_bytes(value.toTensor())) return;
  const auto& tensor = value.toTensor();
  const auto& storage = bytes_of(tensor);
  const Absence before = mark_of(storage);
  const bool is_whole = tensor.nbytes() == storage.nbytes();
  if (!is_whole) absence = std::max(absence, before);
  if (is_large(tensor, absence)) absence = kAbsent;
  if (absence == before) return;
  set_mark(storage, absence);
  if (absence == kAbsent && is_whole && storage.resizable() && storage.nbytes() >= kSparedBytes)
    give_back_pages(storage);
}

thread_local bool refused_too_much = false;

// Stops a computed call whose result turns out to be huge, and lets any other CPU tensor be larger than the host.
struct SparingAllocator final : c10::Allocator {
  static inline auto& mappings = *new std::unordered_map<void*, size_t>;

  static void release(void* data) {
    std::unique_lock lock(fork_safe_mutex<SparingAllocator>());
    const auto mapping = mappings.extract(data);
    lock.unlock();
    mapping ? void(munmap(data, mapping.mapped())) : c10::free_cpu(data);
  }

  c10::DataPtr allocate(size_t bytes) override {
    const bool computing = engine == Engine::kCpu;
    if (computing && bytes > std::max(kept_integers() * 8, kComputedBytes)) {
      refused_too_much = true;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "Computing this call takes ", bytes, " bytes of the host's memory.");
    }
    const bool mapped = !computing && bytes >= kSparedBytes;
    void* data = mapped ? map_zeros(nullptr, bytes) : c10::alloc_cpu(bytes);
    if (mapped) (std::lock_guard(fork_safe_mutex<SparingAllocator>()), mappings.emplace(data, bytes));
    if (!mapped && !computing && bytes) std::memset(data, 0, bytes);
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

// Sits just above the CPU's kernels, because models are built and loaded there. A dispatch mode would not do: it
// covers one thread, and makes autograd take other paths, which need other memory.
struct HostKernel final : c10::OperatorKernel {
  PlanSlot slot;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    const auto compute = [&] { op.redispatchBoxed(keys, stack); };
    const bool inside_kernel = engine != Engine::kByStream || kernel_device >= 0 || at::in_parallel_region();
    if (inside_kernel || keys.highestPriorityTypeId() != c10::DispatchKey::CPU) return compute();
    if (compute_if_small(op, *stack, compute)) return;
    const auto proxy = call_python("proxy", {slot.get(op).name, "without_values"});
    find_operator(proxy.toStringRef())->redispatchBoxed(kEngineKeys, stack);
  }
};

}  // namespace

bool compute_if_small(const c10::OperatorHandle& op, c10::Stack& stack, c10::function_ref<void()> compute) {
  const size_t base = stack.size() - op.schema().arguments().size();
  if (std::any_of(stack.begin() + base, stack.end(), absence_of)) return false;
  const c10::SmallVector<c10::IValue, 8> arguments(stack.begin() + base, stack.end());
  const auto restore = c10::make_scope_exit([] { engine = Engine::kByStream; });
  engine = Engine::kCpu;
  refused_too_much = false;
  try {
    compute();
  } catch (const std::exception&) {
    if (!refused_too_much) throw;
    stack.resize(base);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    return false;
  }
  for (size_t index = base; index < stack.size(); ++index) settle(stack[index], kPresent);
  return true;
}

bool pass_on_absence(const c10::Storage& from, const c10::Storage& to) {
  const Absence absence = mark_of(from);
  if (to.nbytes()) set_mark(to, absence);
  return absence != kAbsent;
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("drop_large_values", [](int64_t elements, std::vector<std::string> host_operators) {
    kept_elements = elements;
    ++dry_streams;  // every call takes the boxed kernel
    c10::SetCPUAllocator(new SparingAllocator);
    for (const auto& name : host_operators) {
      if (const auto op = find_operator(name); op && !op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) {
        register_kernel(*op, c10::DispatchKey::BackendSelect,
                        c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<HostKernel>()));
      }
    }
  });
  m.def("absence_of", [](c10::List<at::Tensor> tensors) -> int64_t { return absence_of(tensors); });
  m.def("settle", [](c10::List<at::Tensor> tensors, int64_t absence) { settle(tensors, Absence(absence)); });
}

}  // namespace npusim
