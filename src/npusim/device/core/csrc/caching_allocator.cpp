#include "caching_allocator.h"

#include <c10/util/llvmMathExtras.h>
#include <pthread.h>

#include <chrono>
#include <deque>
#include <map>
#include <set>

#include "storage.h"

namespace npusim {

struct Pool;

struct BestFit {
  bool operator()(const Block* a, const Block* b) const;
};
using FreeBlocks = std::set<Block*, BestFit>;

// A segment is a chain of adjacent blocks.
struct Block {
  Pool* pool = nullptr;
  size_t address = 0;
  size_t size = 0;
  size_t requested = 0;    // 0 while free
  int64_t stack = -1;      // Python's number for the call stack that allocated it
  int64_t label = -1;      // Python's number for what it holds, while peaks are itemised
  uint64_t birth = 0;      // how many allocations the device had seen, with this one
  bool overdrawn = false;  // the card had no room for it
  bool used = false;       // by a kernel, while memory is watched
  Block* previous = nullptr;
  Block* next = nullptr;
  FreeBlocks::iterator position;
  FreeBlocks::node_type node;  // kept while out of the set, so that going back in allocates nothing

  bool is_split() const { return previous || next; }
};

bool BestFit::operator()(const Block* a, const Block* b) const {
  return std::tie(a->size, a->address) < std::tie(b->size, b->address);
}

// Blocks are reused only within one private pool, stream and size class.
struct Pool {
  c10::DeviceIndex device;
  int64_t owner;
  c10::StreamId stream;
  bool small;
  bool expandable;
  FreeBlocks free;
  std::map<size_t, Block*> segments;  // the first block of each, by address
  size_t end = 0;                     // where an expandable pool grows
};

namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kMiB = 1 << 20;
constexpr size_t kBlockUnit = 512;
constexpr size_t kSmallLimit = kMiB;
constexpr size_t kSmallSegment = 2 * kMiB;
constexpr size_t kOwnSegmentFrom = 10 * kMiB;
constexpr size_t kExpandableRange = size_t{1} << 44;
constexpr size_t kUnusedPerOverdraft = 64;  // finite, because a program may allocate until it is refused

struct Settings {
  size_t capacity = 0;
  size_t max_split = SIZE_MAX;
  size_t large_segment = 20 * kMiB;
  std::vector<int64_t> divisions;  // for each power of two from 1 MiB
  double collect_above = 0;
  bool expandable = false;
  bool caching = true;
  size_t padding = 32;  // added to every request
};

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

class CachingAllocator {
 public:
  struct Device {
    DeviceStats stats;
    double fraction = 1;
    int64_t active_pool = 0;
    size_t used = 0;  // the size of the used blocks
    size_t next_address = 0x120000000000;
    std::map<std::tuple<int64_t, c10::StreamId, bool, bool>, Pool> pools;
    decltype(pools)::value_type* last_pool = nullptr;
    std::set<int64_t> held_pools;  // private pools whose cache must stay
    std::deque<std::tuple<const char*, size_t, size_t, c10::StreamId, int64_t, int64_t>> trace;
    int64_t peak = 0, peak_reserved = 0, recent_peak = 0;  // kept for Python's timeline; a program cannot reset them
    std::chrono::steady_clock::time_point next_sample;

    // What was allocated at the peak is what was born by then and still lives, with what has been freed since.
    uint64_t births = 0, births_at_peak = 0;
    size_t itemised_peak = 0, reserved_at_peak = 0;
    int64_t label_at_peak = -1;
    std::vector<std::pair<int64_t, size_t>> freed_since_peak;  // label and size
  };

  std::mutex mutex;
  Settings settings;
  Device devices[kMaxDevices];
  size_t trace_limit = 0;
  std::atomic<bool> wants_stacks{false};
  std::atomic<bool> watched{false};
  std::atomic<bool> itemises{false};
  size_t overdraft = 0;  // how much of a full device kernels may use while it is watched

  // Returns nullptr if the device is full.
  Block* reserve(c10::DeviceIndex index, size_t bytes, int64_t stack, size_t ceiling) {
    auto& device = devices[index];
    const size_t size = rounded(bytes);
    const std::tuple key{device.active_pool, current_stream(index), size <= kSmallLimit, settings.expandable};
    if (!device.last_pool || device.last_pool->first != key) {
      const auto [owner, stream, small, expandable] = key;
      device.last_pool = &*device.pools.try_emplace(key, Pool{index, owner, stream, small, expandable}).first;
    }
    Pool& pool = device.last_pool->second;
    // The cache of a device that was overdrawn has more room than the card.
    const bool overflows = allocated(device) <= ceiling && allocated(device) + size > ceiling;
    Block* block = watched && overflows ? nullptr : best_fit(pool, size);
    if (!block) {
      if (settings.collect_above > 0 && reserved(device) > settings.collect_above * limit(device)) trim(device);
      block = grow(pool, size, stack, ceiling);
    }
    if (!block) {
      ++device.stats.num_alloc_retries;
      trim(device);
      block = grow(pool, size, stack, ceiling);
    }
    if (!block) return nullptr;
    const size_t spare = block->size - size;
    if (pool.small || pool.expandable ? spare >= kBlockUnit : size < settings.max_split && spare > kSmallLimit) {
      block = cut_front(block, size);
    } else {
      take(block);
    }
    block->requested = bytes;
    block->stack = stack;
    block->birth = ++device.births;
    count_use(*block, +1);
    block->overdrawn = overdraft && allocated(device) > limit(device);
    log(device, "alloc", block->address, bytes, pool.stream, stack);
    return block;
  }

  void release(Block* block) {
    auto& device = devices[block->pool->device];
    count_use(*block, -1);
    if (block->birth <= device.births_at_peak) device.freed_since_peak.emplace_back(block->label, block->size);
    if (std::exchange(block->used, false)) device.used -= block->size;
    log(device, "free_requested", block->address, block->requested, block->pool->stream, block->stack);
    log(device, "free_completed", block->address, block->requested, block->pool->stream, block->stack);
    block->requested = 0;
    const bool joins_next_only = is_free(block->next) && !is_free(block->previous);
    joins_next_only ? add_front(block->next) : put(coalesce(block));
    if (!settings.caching) trim(device);
  }

  // Gives cached memory back to the device.
  void trim(Device& device) {
    for (auto& [key, pool] : device.pools) {
      if (device.held_pools.count(pool.owner)) continue;
      for (Block* block : std::vector<Block*>(pool.free.begin(), pool.free.end())) {
        if (pool.expandable) block = isolate_pages(block);
        if (!block || block->is_split()) continue;
        take(block);
        pool.segments.erase(block->address);
        count_reserved(pool, block->address, block->size, -1, -1);
        recycle(block);
      }
    }
  }

  size_t limit(const Device& device) const { return settings.capacity * device.fraction; }
  static size_t allocated(const Device& device) { return device.stats.allocated_bytes[0].current; }
  static size_t reserved(const Device& device) { return device.stats.reserved_bytes[0].current; }

  size_t rounded(size_t bytes) const {
    const size_t size = bytes + settings.padding;
    if (!settings.divisions.empty()) {
      const int power = c10::llvm::Log2_64(size);
      const size_t divisions = settings.divisions[std::clamp<int>(power - 20, 0, settings.divisions.size() - 1)];
      if (divisions > 1 && size > kBlockUnit * divisions) return round_up(size, (size_t{1} << power) / divisions);
    }
    return round_up(size, kBlockUnit);
  }

  size_t segment_size(size_t size) const {
    if (size <= kSmallLimit) return kSmallSegment;
    return size < kOwnSegmentFrom ? settings.large_segment : round_up(size, kSmallSegment);
  }

  void log(Device& device, const char* action, size_t address, size_t size, c10::StreamId stream, int64_t stack) {
    if (!trace_limit) return;
    const auto now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    device.trace.emplace_back(action, address, size, stream, now, stack);
    while (device.trace.size() > trace_limit) device.trace.pop_front();
  }

 private:
  std::vector<Block*> spare_blocks_;

  static void count(StatArray& stat, const Pool& pool, int sign, size_t amount) {
    for (auto* entry : {&stat[0], &stat[pool.small ? 1 : 2]}) {
      sign > 0 ? entry->increase(amount) : entry->decrease(amount);
    }
  }

  void count_use(const Block& block, int sign) {
    auto& stats = devices[block.pool->device].stats;
    count(stats.allocation, *block.pool, sign, 1);
    count(stats.allocated_bytes, *block.pool, sign, block.size);
    count(stats.requested_bytes, *block.pool, sign, block.requested);
    if (block.size >= settings.max_split) {
      sign > 0 ? stats.oversize_allocations.increase(1) : stats.oversize_allocations.decrease(1);
    }
  }

  void count_reserved(const Pool& pool, size_t address, size_t size, int sign, int64_t stack) {
    auto& device = devices[pool.device];
    count(device.stats.reserved_bytes, pool, sign, size);
    ++(sign > 0 ? device.stats.num_device_alloc : device.stats.num_device_free);
    if (pool.expandable)
      return log(device, sign > 0 ? "segment_map" : "segment_unmap", address, size, pool.stream, stack);
    count(device.stats.segment, pool, sign, 1);
    if (size >= settings.max_split) {
      sign > 0 ? device.stats.oversize_segments.increase(1) : device.stats.oversize_segments.decrease(1);
    }
    log(device, sign > 0 ? "segment_alloc" : "segment_free", address, size, pool.stream, stack);
  }

  void count_inactive(const Block& block, int sign) {
    if (!block.is_split() || block.pool->expandable) return;
    auto& stats = devices[block.pool->device].stats;
    count(stats.inactive_split, *block.pool, sign, 1);
    count(stats.inactive_split_bytes, *block.pool, sign, block.size);
  }

  Block* make_block(Pool& pool, size_t address, size_t size) {
    if (spare_blocks_.empty()) spare_blocks_.push_back(new Block);
    Block* block = spare_blocks_.back();
    spare_blocks_.pop_back();
    block->pool = &pool, block->address = address, block->size = size;
    block->previous = block->next = nullptr;
    return block;
  }

  void recycle(Block* block) { spare_blocks_.push_back(block); }

  void put(Block* block) {
    auto& free = block->pool->free;
    block->position = block->node ? free.insert(std::move(block->node)).position : free.insert(block).first;
    count_inactive(*block, +1);
  }

  void take(Block* block) {
    block->node = block->pool->free.extract(block->position);
    count_inactive(*block, -1);
  }

  static bool is_free(const Block* block) { return block && !block->requested; }

  // Moves where a free block begins. It seldom changes its place among the free blocks, and leaving it there is quick.
  void move_start(Block* block, size_t address, Block* previous) {
    count_inactive(*block, -1);
    block->size += block->address - address;
    block->address = address;
    (previous ? previous->next : block->pool->segments[address]) = block;
    block->previous = previous;
    count_inactive(*block, +1);
    auto& free = block->pool->free;
    const auto place = block->position, after = std::next(place);
    if ((place != free.begin() && BestFit()(block, *std::prev(place))) ||
        (after != free.end() && BestFit()(*after, block))) {
      block->position = free.insert(free.extract(place)).position;
    }
  }

  Block* cut_front(Block* free, size_t size) {
    Block* front = make_block(*free->pool, free->address, size);
    front->previous = free->previous;
    (front->previous ? front->previous->next : free->pool->segments[front->address]) = front;
    move_start(free, free->address + size, front);
    return front;
  }

  void add_front(Block* free) {
    Block* front = free->previous;
    move_start(free, front->address, front->previous);
    recycle(front);
  }

  // Cuts `block` down to `size` and returns the rest.
  Block* split(Block* block, size_t size) {
    Block* rest = make_block(*block->pool, block->address + size, block->size - size);
    rest->previous = block;
    if ((rest->next = block->next)) rest->next->previous = rest;
    block->next = rest;
    block->size = size;
    return rest;
  }

  void absorb_next(Block* block) {
    Block* next = block->next;
    block->size += next->size;
    if ((block->next = next->next)) block->next->previous = block;
    recycle(next);
  }

  Block* coalesce(Block* block) {
    if (is_free(block->next)) {
      take(block->next);
      absorb_next(block);
    }
    if (is_free(block->previous)) {
      take(block = block->previous);
      absorb_next(block);
    }
    return block;
  }

  Block* best_fit(Pool& pool, size_t size) {
    Block wanted;
    wanted.size = size;
    const auto found = pool.free.lower_bound(&wanted);
    if (found == pool.free.end()) return nullptr;
    // Blocks from max_split up are never split, so they serve only requests of about their size.
    const size_t too_large = size < settings.max_split ? settings.max_split : size + settings.large_segment;
    return (*found)->size < too_large ? *found : nullptr;
  }

  size_t page_size(const Pool& pool) const { return pool.small ? kSmallSegment : settings.large_segment; }

  // Reserves more of the device and returns a free block of at least `size`.
  Block* grow(Pool& pool, size_t size, int64_t stack, size_t ceiling) {
    auto& device = devices[pool.device];
    Block* last = pool.expandable && !pool.segments.empty() ? pool.segments.rbegin()->second : nullptr;
    while (last && last->next) last = last->next;
    if (last && last->address + last->size != pool.end) last = nullptr;
    const size_t at_hand = is_free(last) ? std::min(last->size, size - 1) : 0;
    const size_t extra = pool.expandable ? round_up(size - at_hand, page_size(pool)) : segment_size(size);
    if (reserved(device) + extra > ceiling) return nullptr;
    if (!pool.expandable || !pool.end) {
      pool.end = round_up(device.next_address, page_size(pool));
      device.next_address = pool.end + (pool.expandable ? kExpandableRange : extra);
    }
    Block* block = make_block(pool, pool.end, extra);
    pool.end += extra;
    count_reserved(pool, block->address, extra, +1, stack);
    if ((block->previous = last)) {
      last->next = block;
    } else {
      pool.segments[block->address] = block;
    }
    put(block = coalesce(block));
    return block;
  }

  // Makes the whole pages of a free block a segment of their own, and returns it if there are any.
  Block* isolate_pages(Block* block) {
    Pool& pool = *block->pool;
    const size_t page = page_size(pool);
    const size_t begin = round_up(block->address, page), end = (block->address + block->size) / page * page;
    if (begin >= end) return nullptr;
    take(block);
    if (begin > block->address) put(std::exchange(block, split(block, begin - block->address)));
    if (end < block->address + block->size) put(split(block, end - begin));
    for (Block* first : {block, block->next}) {
      if (!first || !first->previous) continue;
      std::exchange(first->previous, nullptr)->next = nullptr;
      pool.segments[first->address] = first;
    }
    put(block);
    return block;
  }
};

// Never destroyed: tensors outlive static destructors.
CachingAllocator& cache = *new CachingAllocator;

// A child must not inherit the lock from a thread that it lacks.
const int allocator_survives_fork =
    pthread_atfork([] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); }, [] { cache.mutex.unlock(); });

[[noreturn]] void raise_out_of_memory(c10::DeviceIndex index, size_t bytes, int64_t stack) {
  using c10::CachingAllocator::format_size;
  if (cache.watched) call_python("memory_refused", {int64_t{index}});
  TORCH_CHECK_WITH(OutOfMemoryError, bytes < size_t{1} << 60,
                   "NPU out of memory. Tried to allocate more than 1EB memory.");
  std::lock_guard lock(cache.mutex);
  auto& device = cache.devices[index];
  const size_t wanted = cache.segment_size(cache.rounded(bytes)), reserved = CachingAllocator::reserved(device);
  const size_t capacity = cache.settings.capacity, free = capacity - std::min(capacity, reserved);
  const auto allocated = format_size(CachingAllocator::allocated(device));
  ++device.stats.num_ooms;
  cache.log(device, "oom", free, wanted, current_stream(index), stack);
  C10_THROW_ERROR(OutOfMemoryError,
                  c10::str("NPU out of memory. Tried to allocate ", format_size(wanted), " (NPU ", int{index}, "; ",
                           format_size(capacity), " total capacity; ", allocated, " already allocated; ", allocated,
                           " current active; ", format_size(free), " free; ",
                           device.fraction < 1 ? format_size(cache.limit(device)) + " allowed; " : "",
                           format_size(reserved), " reserved in total by PyTorch). Free tensors, use a smaller batch, ",
                           "or set NPUSIM_MEMORY to simulate a larger card."));
}

int64_t calling_stack() { return cache.wants_stacks ? call_python("allocation_stack").toInt() : -1; }

// Tells Python of each new peak, and otherwise every few milliseconds of the highest use since it last did.
void sample(c10::DeviceIndex index) {
  const auto now = std::chrono::steady_clock::now();
  std::unique_lock lock(cache.mutex);
  auto& device = cache.devices[index];
  const int64_t allocated = CachingAllocator::allocated(device), reserved = CachingAllocator::reserved(device);
  device.recent_peak = std::max(device.recent_peak, allocated);
  if (allocated <= device.peak && reserved <= device.peak_reserved && now < device.next_sample) return;
  device.peak = std::max(device.peak, allocated);
  device.peak_reserved = std::max(device.peak_reserved, reserved);
  device.next_sample = now + std::chrono::milliseconds(2);
  const int64_t recent_peak = std::exchange(device.recent_peak, 0);
  lock.unlock();
  call_python("memory_sample", {int64_t{index}, recent_peak, allocated, reserved});
}

void itemise(Block* block) {
  const int64_t label = call_python("allocation_label").toInt();
  std::lock_guard lock(cache.mutex);
  auto& device = cache.devices[block->pool->device];
  block->label = label;
  if (CachingAllocator::allocated(device) <= device.itemised_peak) return;
  device.itemised_peak = CachingAllocator::allocated(device);
  device.reserved_at_peak = CachingAllocator::reserved(device);
  device.births_at_peak = device.births;
  device.label_at_peak = label;
  device.freed_since_peak.clear();
}

// What was reserved at the peak, the label of the block that reached it, then each block's label and size.
std::vector<int64_t> flat_peak(int64_t index) {
  std::lock_guard lock(cache.mutex);
  const auto& device = cache.devices[std::clamp<int64_t>(index, 0, kMaxDevices - 1)];
  std::vector<int64_t> flat{int64_t(device.reserved_at_peak), device.label_at_peak};
  for (const auto& [label, size] : device.freed_since_peak) flat.insert(flat.end(), {label, int64_t(size)});
  for (const auto& [key, pool] : device.pools) {
    for (const auto& [address, first] : pool.segments) {
      for (const Block* block = first; block; block = block->next) {
        if (block->requested && block->birth <= device.births_at_peak)
          flat.insert(flat.end(), {block->label, int64_t(block->size)});
      }
    }
  }
  return flat;
}

void report_full(c10::DeviceIndex index, size_t bytes) {
  call_python("memory_full", {int64_t{index}, int64_t(std::min<size_t>(bytes, INT64_MAX))});
}

Block* try_to_book(c10::DeviceIndex index, size_t bytes, int64_t stack, bool overdraw) {
  if (bytes >= size_t{1} << 60) return nullptr;
  std::lock_guard lock(cache.mutex);
  const size_t beyond = overdraw ? cache.overdraft * kUnusedPerOverdraft : 0;
  return cache.reserve(index, bytes, stack, cache.limit(cache.devices[index]) + beyond);
}

// For each segment: device, stream, private pool, small, expandable, block count; then each block's address, size,
// requested size and stack.
std::vector<int64_t> flat_segments() {
  std::lock_guard lock(cache.mutex);
  std::vector<int64_t> flat;
  for (const auto& device : cache.devices) {
    for (const auto& [key, pool] : device.pools) {
      for (const auto& [address, first] : pool.segments) {
        flat.insert(flat.end(), {pool.device, pool.stream, pool.owner, pool.small, pool.expandable, 0});
        const size_t count = flat.size() - 1;
        for (const Block* block = first; block; block = block->next, ++flat[count]) {
          flat.insert(flat.end(),
                      {int64_t(block->address), int64_t(block->size), int64_t(block->requested), block->stack});
        }
      }
    }
  }
  return flat;
}

// The actions, and for each its address, size, stream, time and stack.
std::tuple<std::vector<std::string>, std::vector<int64_t>> flat_trace(int64_t device) {
  const auto index = checked_device(device);
  std::lock_guard lock(cache.mutex);
  std::vector<std::string> actions;
  std::vector<int64_t> numbers;
  for (const auto& [action, address, size, stream, time, stack] : cache.devices[index].trace) {
    actions.emplace_back(action);
    numbers.insert(numbers.end(), {int64_t(address), int64_t(size), stream, time, stack});
  }
  return {actions, numbers};
}

// Current, peak, allocated and freed of each statistic in the order of npusim.memory's tables; then the counters.
std::vector<int64_t> flat_stats(int64_t device) {
  const auto stats = memory_stats(checked_device(device));
  std::vector<int64_t> flat;
  const auto add = [&](const auto& stat) {
    flat.insert(flat.end(), {stat.current, stat.peak, stat.allocated, stat.freed});
  };
  for (const auto* array :
       {&stats.allocation, &stats.segment, &stats.active, &stats.inactive_split, &stats.allocated_bytes,
        &stats.reserved_bytes, &stats.active_bytes, &stats.inactive_split_bytes, &stats.requested_bytes}) {
    for (const auto& stat : *array) add(stat);
  }
  add(stats.oversize_allocations);
  add(stats.oversize_segments);
  flat.insert(flat.end(), {stats.num_alloc_retries, stats.num_ooms, stats.max_split_size});
  return flat;
}

}  // namespace

Block* reserve_block(c10::DeviceIndex device, size_t bytes) {
  if (!bytes) return nullptr;
  const int64_t stack = calling_stack();
  Block* block = try_to_book(device, bytes, stack, false);
  if (C10_UNLIKELY(cache.watched)) {
    if (!block) {
      report_full(device, bytes);
      block = try_to_book(device, bytes, stack, true);
    }
    std::unique_ptr<Block, decltype(&release_block)> held(block, release_block);  // Python may raise
    if (block && cache.itemises) itemise(block);
    sample(device);
    held.release();
  }
  if (!block) raise_out_of_memory(device, bytes, stack);
  return block;
}

std::tuple<c10::StreamId, size_t, size_t> describe_block(Block* block) {
  std::unique_lock lock(cache.mutex);
  auto& device = cache.devices[block->pool->device];
  if (block->overdrawn && device.used + block->size > cache.overdraft) {
    lock.unlock();
    raise_out_of_memory(block->pool->device, block->requested, block->stack);
  }
  if (!std::exchange(block->used, true)) device.used += block->size;
  return {block->pool->stream, block->address, block->size};
}

void release_block(Block* block) {
  if (!block) return;
  std::lock_guard lock(cache.mutex);
  cache.release(block);
}

void ensure_room(c10::DeviceIndex index, size_t bytes) {
  {
    std::lock_guard lock(cache.mutex);
    const auto& device = cache.devices[index];
    if (bytes + CachingAllocator::allocated(device) <= cache.limit(device) || bytes + device.used <= cache.overdraft)
      return;
  }
  if (cache.watched) report_full(index, bytes);
  raise_out_of_memory(index, bytes, calling_stack());
}

void empty_cache() {
  std::lock_guard lock(cache.mutex);
  for (auto& device : cache.devices) cache.trim(device);
}

DeviceStats memory_stats(c10::DeviceIndex device) {
  std::lock_guard lock(cache.mutex);
  auto stats = cache.devices[device].stats;
  // No kernel is ever pending, so a block is active exactly while it is allocated.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  stats.max_split_size = cache.settings.max_split;
  return stats;
}

void reset_memory_stats(c10::DeviceIndex device, bool peaks) {
  std::lock_guard lock(cache.mutex);
  auto& stats = cache.devices[device].stats;
  const auto reset = [&](auto& stat) { peaks ? stat.reset_peak() : stat.reset_accumulated(); };
  for (auto* array : {&stats.allocation, &stats.segment, &stats.inactive_split, &stats.allocated_bytes,
                      &stats.reserved_bytes, &stats.inactive_split_bytes, &stats.requested_bytes}) {
    for (auto& stat : *array) reset(stat);
  }
  reset(stats.oversize_allocations);
  reset(stats.oversize_segments);
  if (!peaks) stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
}

std::pair<size_t, size_t> free_and_total_memory(c10::DeviceIndex device) {
  std::lock_guard lock(cache.mutex);
  const size_t capacity = cache.settings.capacity;
  return {capacity - std::min(capacity, CachingAllocator::reserved(cache.devices[device])), capacity};
}

TORCH_LIBRARY_FRAGMENT(npusim, m) {
  m.def("configure_allocator",
        [](int64_t capacity, int64_t max_split, int64_t large_segment, std::vector<int64_t> divisions,
           double collect_above, bool expandable, bool caching, int64_t padding) {
          std::lock_guard lock(cache.mutex);
          cache.settings = {size_t(capacity), size_t(max_split), size_t(large_segment), divisions, collect_above,
                            expandable,       caching,           size_t(padding)};
        });
  m.def("set_memory_fraction", [](int64_t device, double fraction) {
    const auto index = checked_device(device);
    std::lock_guard lock(cache.mutex);
    cache.devices[index].fraction = fraction;
  });
  // Sends the device's allocations to a private pool (0 is the ordinary one) and returns the previous pool.
  m.def("exchange_pool", [](int64_t device, int64_t pool) {
    const auto index = checked_device(device);
    std::lock_guard lock(cache.mutex);
    if (pool) cache.devices[index].held_pools.insert(pool);
    return std::exchange(cache.devices[index].active_pool, pool);
  });
  m.def("release_pool", [](int64_t pool) {
    std::lock_guard lock(cache.mutex);
    for (auto& device : cache.devices) device.held_pools.erase(pool);
  });
  m.def("record_history", [](int64_t entries, bool stacks, bool clear) {
    std::lock_guard lock(cache.mutex);
    cache.trace_limit = entries;
    cache.wants_stacks = stacks;
    for (auto& device : cache.devices) {
      if (clear) device.trace.clear();
    }
  });
  m.def("watch_memory", [](int64_t overdraft) {
    std::lock_guard lock(cache.mutex);
    cache.watched = true;
    cache.overdraft = overdraft;
  });
  m.def("itemise_peaks", [] { cache.itemises = true; });
  m.def("memory_at_peak", flat_peak);
  // Gives the label of a tensor's block, or -1, and replaces it unless the new one is -1.
  m.def("exchange_label", [](const at::Tensor& tensor, int64_t label) -> int64_t {
    const Memory* memory = tensor.has_storage() ? memory_of(tensor.storage()) : nullptr;
    if (!memory || !memory->block) return -1;
    std::lock_guard lock(cache.mutex);
    return label < 0 ? memory->block->label : std::exchange(memory->block->label, label);
  });
  m.def("empty_cache", empty_cache);
  m.def("reset_memory_stats", [](int64_t device, bool peaks) { reset_memory_stats(checked_device(device), peaks); });
  m.def("memory_stats", flat_stats);
  m.def("memory_segments", flat_segments);
  m.def("memory_trace", flat_trace);
}

}  // namespace npusim
