#include "allocator.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace braidflow {
namespace {

constexpr size_t kAlignment = 64, kLargestSmall = 16 << 10, kHugePage = 2 << 20, kSegment = 64 << 20;
constexpr size_t kIdleSearchDepth = 16;

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// Small sizes fall into eight classes a doubling, so that few lists serve many shapes.
size_t block_size(size_t bytes) {
  if (bytes > kLargestSmall) return round_up(bytes, 512);
  size_t unit = kAlignment;
  while (unit * 16 < bytes) unit *= 2;
  return round_up(std::max<size_t>(bytes, 1), unit);
}

}  // namespace

char* map_pages(size_t size) {
  void* mapping = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* start = static_cast<char*>(mapping);
  char* data = reinterpret_cast<char*>(round_up(reinterpret_cast<size_t>(start), kHugePage));
  if (data != start) munmap(start, data - start);
  munmap(data + size, start + kHugePage - data);
  madvise(data, size, MADV_HUGEPAGE);
  return data;
}

Block Allocator::allocate(size_t bytes, uint64_t finished, bool insist) {
  if (bytes > limit || bytes > SIZE_MAX / 2) return {};
  size_t size = block_size(bytes);
  if (allocated + size > limit) return {};
  Block block = size <= kLargestSmall ? allocate_small(size, finished, insist) : allocate_large(size, finished, insist);
  if (block.data) peak = std::max(peak, allocated += size);
  return block;
}

Block Allocator::allocate_small(size_t size, uint64_t finished, bool insist) {
  auto& blocks = small_blocks_[size];
  for (size_t depth = 1; depth <= std::min(blocks.size(), kIdleSearchDepth); ++depth) {
    auto candidate = blocks.end() - depth;
    if (candidate->last_use > finished && (insist || depth < kIdleSearchDepth)) continue;
    Block block = *candidate;
    blocks.erase(candidate);
    return block;
  }
  char* data = static_cast<char*>(std::aligned_alloc(kAlignment, size));
  if (data) reserved += size;
  return {data, size, 0};
}

Block Allocator::allocate_large(size_t size, uint64_t finished, bool insist) {
  auto fit = ranges_by_size_.lower_bound({size, nullptr});
  auto idle = std::find_if(fit, ranges_by_size_.end(),
                           [&](auto& entry) { return ranges_[entry.second].last_use <= finished; });
  if (insist || idle != ranges_by_size_.end()) fit = idle;
  char* data;
  Range range;
  if (fit != ranges_by_size_.end()) {
    data = fit->second;
    range = take_range(data);
  } else {
    range = {round_up(std::max(size, std::min(kSegment, limit / 8)), kHugePage), 0};
    // Before growing past the budget, the caller must drain and trim: that leaves no cached page resident.
    if (reserved + range.size > limit && std::any_of(ranges_.begin(), ranges_.end(), [](auto& entry) {
          return entry.second.last_use != 0;
        }))
      return {};
    if (!(data = map_pages(range.size))) return {};
    segments_[data] = range.size;
    reserved += range.size;
  }
  if (range.size > size) add_range(data + size, {range.size - size, range.last_use});
  return {data, size, range.last_use};
}

void Allocator::release(Block block) {
  allocated -= block.size;
  if (block.size <= kLargestSmall) return small_blocks_[block.size].push_back(block);
  // A last use of zero marks a range whose pages are not resident.
  Range range{block.size, std::max<uint64_t>(block.last_use, 1)};
  auto absorb = [&](char* neighbour) {
    Range other = take_range(neighbour);
    range = {range.size + other.size, std::max(range.last_use, other.last_use)};
  };
  char* end = block.data + block.size;
  if (ranges_.count(end) && !segments_.count(end)) absorb(end);
  auto before = ranges_.lower_bound(block.data);
  if (before != ranges_.begin() && !segments_.count(block.data)) {
    --before;
    if (before->first + before->second.size == block.data) absorb(block.data = before->first);
  }
  add_range(block.data, range);
}

void Allocator::trim() {
  for (auto& [size, blocks] : small_blocks_) {
    for (Block& block : blocks) std::free(block.data);
    reserved -= size * blocks.size();
  }
  small_blocks_.clear();
  size_t page = sysconf(_SC_PAGESIZE);
  for (auto [data, range] : std::map(ranges_)) {
    auto segment = segments_.find(data);
    if (segment != segments_.end() && segment->second == range.size) {
      munmap(data, take_range(data).size);
      reserved -= range.size;
      segments_.erase(segment);
      continue;
    }
    size_t address = reinterpret_cast<size_t>(data);
    size_t first = round_up(address, page), last = (address + range.size) / page * page;
    if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
    ranges_[data].last_use = 0;
  }
}

void Allocator::add_range(char* data, Range range) {
  ranges_[data] = range;
  ranges_by_size_.insert({range.size, data});
}

Allocator::Range Allocator::take_range(char* data) {
  Range range = ranges_.extract(data).mapped();
  ranges_by_size_.erase({range.size, data});
  return range;
}

Allocator& allocator() {
  // Never destroyed: tensors may outlive static destructors.
  static Allocator* instance = new Allocator;
  return *instance;
}

}  // namespace braidflow
