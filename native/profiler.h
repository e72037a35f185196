// Named ranges of time on each thread, recorded only while the profiler is on.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace braidflow::profiler {

// Name, thread name, start and end in nanoseconds of the monotonic clock.
using Range = std::tuple<std::string, std::string, int64_t, int64_t>;

inline std::atomic<bool> enabled{false};

void push(const std::string& name);
// False when this thread has no open range.
bool pop();
std::vector<Range> take_ranges();

class Scope {
 public:
  explicit Scope(const std::string& name) : open_(enabled.load(std::memory_order_relaxed)) {
    if (open_) push(name);
  }
  ~Scope() {
    if (open_) pop();
  }

 private:
  bool open_;
};

}  // namespace braidflow::profiler
