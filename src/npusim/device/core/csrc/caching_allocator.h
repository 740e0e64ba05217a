// The chip's caching allocator. Addresses are simulated; the bytes themselves are in storage.h.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "runtime.h"

namespace npusim {

struct Block;

// Reserves `bytes` on the device's current stream, or raises OutOfMemoryError. Zero bytes give nullptr.
Block* reserve_block(c10::DeviceIndex device, size_t bytes);
void release_block(Block* block);

// The stream whose pool holds a charged block, its address and its size. Call it when a kernel first uses the block:
// from then on it costs the host memory, and one that is beyond the card's capacity may raise OutOfMemoryError.
std::tuple<c10::StreamId, size_t, size_t> describe_block(Block* block);

// Raises OutOfMemoryError if `bytes` could not fit even with an empty cache.
void ensure_room(c10::DeviceIndex device, size_t bytes);

void empty_cache();
c10::CachingDeviceAllocator::DeviceStats memory_stats(c10::DeviceIndex device);
void reset_memory_stats(c10::DeviceIndex device, bool peaks);
std::pair<size_t, size_t> free_and_total_memory(c10::DeviceIndex device);

}  // namespace npusim
