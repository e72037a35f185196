// The asynchronous VM: callers submit, the scheduler releases instructions whose storages are ready, and each stream
// runs its own in program order. Nothing here touches Python.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pool.h"

namespace braidflow {

enum Stream { kCompute, kHost, kStreams };
// A sequence number on each stream.
using Clock = std::array<uint64_t, kStreams>;

// An error that only the data revealed. It travels with the storages that it spoils.
struct Fault {
  std::string op, kind, message, site;
  int64_t value = 0, bound = 0;
  // The last sequence number issued before the user saw it; zero until then.
  std::atomic<uint64_t> raised_after{0};
};

// The VM's record of one storage.
struct Usage {
  Clock written{}, used{};
  std::atomic<bool> faulted{false};
  // Under the VM's lock. `intact` says that a skipped write left the earlier bytes whole.
  std::shared_ptr<Fault> fault;
  bool intact = false;
};

// kUpdate keeps some old bytes, kReplace overwrites them all, kCreate fills a new storage.
enum class Mode { kRead, kUpdate, kReplace, kCreate };

struct Step {
  Kernel kernel;
  int64_t tasks;
  size_t scratch;
  std::vector<int64_t> arguments;
  // (argument, operand): the operand's address or value is added to the argument.
  std::vector<std::pair<int, int>> patches;
  std::string fault_kind, fault_message;
};

struct Program {
  std::string name;
  std::vector<Step> steps;
  // Cheaper than a hand-over between threads.
  bool tiny = false;
};

struct Instruction {
  std::shared_ptr<const Program> program;
  Stream stream = kCompute;
  std::vector<int64_t> operands;
  std::vector<std::pair<std::shared_ptr<Usage>, Mode>> accesses;
  size_t bytes = 0;
  std::string site;
  uint64_t sequence = 0;
  Clock needs{};
};

class Vm {
 public:
  // Calls must not overlap: Python's GIL gives them their program order. Returns the sequence number.
  uint64_t submit(Instruction&& instruction);
  bool reached(const Clock& clock) const { return done_[kCompute] >= clock[kCompute] && done_[kHost] >= clock[kHost]; }
  // These waits give up after a moment, so that the caller can answer signals.
  bool wait_briefly(const Clock& clock);
  bool wait_briefly_for_room();
  bool full() const;
  Clock submitted() const { return submitted_; }
  uint64_t finished(Stream stream) const { return done_[stream]; }

  // The fault that a reader of this storage must raise, now marked as raised; or null.
  std::shared_ptr<Fault> claim_fault(Usage& usage);
  std::shared_ptr<Fault> claim_unseen_fault();

  // The host stream's Python thread takes its next instruction: false means skip it, because an input failed.
  bool begin_host();
  void end_host(std::shared_ptr<Fault> fault);

  // For a forked child: a VM with this drained one's clocks, and no threads.
  Vm* successor() const;

 private:
  void schedule();
  void work();
  bool releasable(Stream stream) const;
  Instruction take(Stream stream);
  void execute(Instruction& instruction);
  std::shared_ptr<Fault> inherited_fault(const Instruction& instruction);
  void settle(const Instruction& instruction, const std::shared_ptr<Fault>& fault);
  void remember(const std::shared_ptr<Fault>& fault);
  void retire(const Instruction& instruction);

  std::mutex mutex_;
  std::condition_variable scheduler_wakeup_, stream_wakeup_[kStreams], progress_;
  std::deque<Instruction> pending_[kStreams], ready_[kStreams];
  std::atomic<size_t> ready_count_[kStreams]{}, queued_{0}, queued_bytes_{0};
  std::atomic<uint64_t> done_[kStreams]{};
  // The earliest point that a sleeping caller waits for, so that it is not woken after every instruction.
  Clock awaited_{UINT64_MAX, UINT64_MAX};
  bool room_awaited_ = false, started_ = false;
  Clock submitted_{};
  uint64_t sequence_ = 0;
  std::deque<std::shared_ptr<Fault>> unseen_faults_;
  Instruction host_instruction_;
  std::shared_ptr<Fault> host_fault_;
};

Vm& vm();
void restart_after_fork();

}  // namespace braidflow
