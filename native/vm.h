// The asynchronous VM: callers submit, the scheduler releases instructions whose storages are ready, and each stream
// runs its own in program order. Nothing here touches Python. Public calls must not overlap, which Python's GIL sees
// to, except for the waits and `begin_host`.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "instruction.h"

namespace braidflow {

// Which thread runs the kernels.
enum class Executor { kWorker, kScheduler, kCaller };
inline Executor executor = Executor::kWorker;

// The two places where odb can hold instructions back.
enum Gate { kSchedulerGate, kWorkerGate, kGates };

// Why the VM stopped itself.
struct Stop {
  std::string cause, op;
  Site site;
  uint64_t sequence;
};

class Vm {
 public:
  // Returns the sequence number.
  uint64_t submit(Instruction&& instruction);
  // Whether an instruction would run at once, on the caller's thread, with nobody watching.
  bool runs_unobserved(const Program& program) const;
  // Whether odb, gdb or the profiler is in use.
  bool observed() const;
  bool reached(const Clock& clock) const { return done_[kCompute] >= clock[kCompute] && done_[kHost] >= clock[kHost]; }
  bool full() const;
  Clock submitted() const { return submitted_; }
  uint64_t finished(Stream stream) const { return done_[stream]; }

  // These waits give up after a moment, so that the caller can answer signals; and at once if it `is_stuck`.
  bool wait_briefly(const Clock& clock);
  bool wait_briefly_for_room();
  // Until nothing runs, because all is done or held.
  bool wait_briefly_for_rest();
  // Whether that is so now; if not, it hurries things along.
  bool comes_to_rest();

  // The fault that a reader of this storage must raise, now marked as raised; or null.
  std::shared_ptr<Fault> claim_fault(Usage& usage);
  std::shared_ptr<Fault> claim_unseen_fault();

  // The host stream's Python thread takes its next instruction: false means skip it, because an input failed.
  bool begin_host();
  void end_host(std::shared_ptr<Fault> fault);

  // For the child of a fork made at rest: a new VM takes over the clocks and the queue, and is not paused.
  void resume_in(Vm& next);

  // odb; see vm_control.cpp. A closed gate lets through only the instructions up to a sequence number, so what has
  // run of a paused program is always a prefix of it.
  void close(Gate gate);
  void open(Gate gate);
  uint64_t limit(Gate gate) const { return limits_[gate]; }
  bool is_closed(Gate gate) const { return limits_[gate] != kOpen; }
  bool paused() const { return is_closed(kSchedulerGate) || is_closed(kWorkerGate); }
  // Lets the next `count` unfinished instructions through, and returns how many there were.
  size_t admit(size_t count);
  // Whether this sequence number is behind a gate that only the calling thread is expected to open.
  bool is_stuck(uint64_t sequence) const;
  void set_breakpoints(std::set<std::string> ops);
  void set_watching(bool watching);
  bool watching() const { return watching_; }
  // For an op that the caller computes itself: holds everything submitted from now on.
  void stop_here(std::string cause, std::string op, Site site);
  // Why the VM stopped itself, if it did. With `news`, only once, and only for the thread that asked for the stop.
  std::optional<Stop> stop(bool news);
  bool has_news() const { return unreported_; }
  // The unfinished instructions in program order, each with whether it is running.
  std::vector<std::pair<Instruction, bool>> unfinished();

 private:
  static constexpr uint64_t kOpen = UINT64_MAX;

  bool may_run_inline(const Program& program) const;
  bool debugged() const { return paused() || !breakpoints_.empty() || watching_; }
  void start_threads();
  void advance();
  void schedule();
  bool releasable(Stream stream) const;
  void release();
  bool startable(Stream stream);
  void begin(Stream stream);
  void take(Stream stream);
  bool run_one(std::unique_lock<std::mutex>& lock);
  bool run_chain(const Instruction& first);
  void execute(Instruction& instruction);
  std::shared_ptr<Fault> inherited_fault(const Instruction& instruction);
  void settle(const Instruction& instruction, const std::shared_ptr<Fault>& fault);
  void remember(const std::shared_ptr<Fault>& fault);
  void retire(Stream stream);
  bool at_rest();
  void halt(uint64_t limit, Stop stop);
  bool stops_before(const Instruction& instruction);
  void stop_after(const Instruction& instruction, const std::string& cause);

  std::mutex mutex_;
  std::condition_variable scheduler_wakeup_, stream_wakeup_[kStreams], progress_;
  std::deque<Instruction> pending_[kStreams], ready_[kStreams];
  std::optional<Instruction> running_[kStreams];
  std::atomic<size_t> ready_count_[kStreams]{}, queued_{0}, queued_bytes_{0};
  std::atomic<uint64_t> done_[kStreams]{};
  // The earliest point that a sleeping caller waits for, so that it is not woken after every instruction.
  Clock awaited_{UINT64_MAX, UINT64_MAX};
  bool room_awaited_ = false, rest_awaited_ = false, started_ = false;
  Clock submitted_{};
  uint64_t sequence_ = 0, last_chained_ = 0;
  std::deque<std::shared_ptr<Fault>> unseen_faults_;
  std::shared_ptr<Fault> host_fault_;

  std::atomic<uint64_t> limits_[kGates]{kOpen, kOpen};
  std::atomic<std::thread::id> keepers_[kGates]{};
  std::set<std::string> breakpoints_;
  // Breakpoints let the instructions up to here pass, so that a restart or a step gets past the one that stopped it.
  uint64_t excused_ = 0;
  std::atomic<bool> watching_{false}, unreported_{false};
  // The thread that set the last breakpoint or watch.
  std::thread::id debugger_;
  std::optional<Stop> stop_;
};

Vm& vm();
void restart_after_fork();

}  // namespace braidflow
