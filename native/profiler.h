// Named ranges of time on each thread. The profiler records them, and gdb can stop at their start.
#pragma once

#include "instruction.h"

// gdb sets this while one of its odb breakpoints exists.
extern "C" volatile int braidflow_odb_armed;

namespace braidflow::profiler {

enum Kind { kUser, kSubmit, kSchedule, kRun };
enum Role { kNormal, kScheduler, kWorker };

struct Range {
  std::string name;
  Kind kind;
  // Of the instruction, if the range has one.
  std::shared_ptr<const Program> program;
  uint64_t sequence;
  Site site;
  // Nanoseconds of the monotonic clock.
  int64_t start = 0, end = 0;
  std::string thread;
  int64_t thread_id = 0;
};

inline std::atomic<bool> enabled{false};
inline thread_local Role role = kNormal;

void push(const std::string& name);
void push(Kind kind, const Instruction& instruction);
// False when this thread has no open range.
bool pop();
std::vector<Range> take_ranges();

class Scope {
 public:
  Scope(Kind kind, const Instruction& instruction) : open_(enabled.load(std::memory_order_relaxed) || braidflow_odb_armed) {
    if (open_) push(kind, instruction);
  }
  ~Scope() {
    if (open_) pop();
  }

 private:
  bool open_;
};

}  // namespace braidflow::profiler
