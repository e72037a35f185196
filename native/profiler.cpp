#include "profiler.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <utility>

// Where gdb stops, with the range's name as the first argument. They are exported, so stripping keeps them; their
// bodies differ, so the linker cannot merge them.
#define STOPPING_POINT(role, number)                                                                        \
  __attribute__((noinline, used, visibility("default"))) void braidflow_odb_##role(const char* name) { \
    asm volatile("" : : "r"(name), "r"(number) : "memory");                                                 \
  }

extern "C" {
__attribute__((visibility("default"))) volatile int braidflow_odb_armed = 0;
STOPPING_POINT(normal, 1)
STOPPING_POINT(scheduler, 2)
STOPPING_POINT(worker, 3)
}

namespace braidflow::profiler {
namespace {

std::mutex mutex;
auto& ranges = *new std::vector<Range>;
thread_local std::vector<Range> open_ranges;

int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void begin(Range range) {
  static constexpr void (*kStoppingPoints[])(const char*) = {braidflow_odb_normal, braidflow_odb_scheduler,
                                                             braidflow_odb_worker};
  if (braidflow_odb_armed) kStoppingPoints[role](range.name.c_str());
  range.start = now();
  open_ranges.push_back(std::move(range));
}

}  // namespace

void push(const std::string& name) { begin({name, kUser, nullptr, 0, kNoSite}); }

void push(Kind kind, const Instruction& instruction) {
  begin({instruction.program->name, kind, instruction.program, instruction.sequence, instruction.site});
}

bool pop() {
  if (open_ranges.empty()) return false;
  Range range = std::move(open_ranges.back());
  open_ranges.pop_back();
  if (enabled) {
    range.end = now();
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    range.thread = thread;
    range.thread_id = syscall(SYS_gettid);
    std::lock_guard lock(mutex);
    ranges.push_back(std::move(range));
  }
  return true;
}

std::vector<Range> take_ranges() {
  std::lock_guard lock(mutex);
  return std::exchange(ranges, {});
}

}  // namespace braidflow::profiler
