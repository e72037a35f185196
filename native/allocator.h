// The stream-ordered caching allocator. It has no lock: its callers hold the GIL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

namespace braidflow {

// A block may be handed out again while queued instructions still use it, because the compute stream runs in
// order. Any access from elsewhere must first wait for `last_use`.
struct Block {
  char* data = nullptr;
  size_t size = 0;
  uint64_t last_use = 0;
};

// Maps memory aligned for huge pages; null when the system refuses.
char* map_pages(size_t size);

class Allocator {
 public:
  size_t limit = SIZE_MAX, allocated = 0, reserved = 0, peak = 0;
  // For tests of recovery: the request that counts this down to zero is refused.
  int64_t failure_countdown = 0;

  // Prefers a block last used no later than `finished`, or with `insist` takes no other. The data is null when the
  // budget or the system refuses.
  Block allocate(size_t bytes, uint64_t finished = UINT64_MAX, bool insist = false);
  void release(Block block);
  // Returns cached memory to the system. No instruction may be in flight.
  void trim();

 private:
  struct Range {
    size_t size;
    uint64_t last_use;
  };
  Block allocate_small(size_t size, uint64_t finished, bool insist);
  Block allocate_large(size_t size, uint64_t finished, bool insist);
  void add_range(char* data, Range range);
  Range take_range(char* data);

  std::unordered_map<size_t, std::vector<Block>> small_blocks_;
  std::map<char*, size_t> segments_;
  std::map<char*, Range> ranges_;
  std::set<std::pair<size_t, char*>> ranges_by_size_;
};

Allocator& allocator();

}  // namespace braidflow
