#include "profiler.h"

#include <pthread.h>

#include <chrono>
#include <mutex>
#include <utility>

namespace braidflow::profiler {
namespace {

std::mutex mutex;
auto& ranges = *new std::vector<Range>;
thread_local std::vector<std::pair<std::string, int64_t>> open_ranges;

int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace

void push(const std::string& name) { open_ranges.emplace_back(name, now()); }

bool pop() {
  if (open_ranges.empty()) return false;
  auto [name, start] = std::move(open_ranges.back());
  open_ranges.pop_back();
  if (enabled) {
    int64_t end = now();
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    std::lock_guard lock(mutex);
    ranges.emplace_back(std::move(name), thread, start, end);
  }
  return true;
}

std::vector<Range> take_ranges() {
  std::lock_guard lock(mutex);
  return std::exchange(ranges, {});
}

}  // namespace braidflow::profiler
