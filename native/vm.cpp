#include "vm.h"

#include <algorithm>

#include "profiler.h"
#include "threads.h"

namespace braidflow {
namespace {

constexpr size_t kMostQueued = 2048, kMostQueuedBytes = size_t(8) << 30, kMostUnseenFaults = 64;
// While a stream has this many instructions ready the scheduler sleeps, and later releases a whole batch.
constexpr size_t kLowWater = 2;
constexpr auto kMoment = std::chrono::milliseconds(50);

Vm* instance = new Vm;

// An in-place destination is readable again once the user has seen the error.
bool spoils(const Usage& usage, uint64_t sequence) {
  if (!usage.fault) return false;
  uint64_t raised_after = usage.fault->raised_after;
  return !usage.intact || raised_after == 0 || sequence <= raised_after;
}

}  // namespace

uint64_t Vm::submit(Instruction&& instruction) {
  Stream stream = instruction.stream;
  uint64_t sequence = instruction.sequence = ++sequence_;
  Stream other = stream == kCompute ? kHost : kCompute;
  for (auto& [usage, mode] : instruction.accesses) {
    const Clock& hazard = mode == Mode::kRead ? usage->written : usage->used;
    instruction.needs[other] = std::max(instruction.needs[other], hazard[other]);
    usage->used[stream] = sequence;
    if (mode != Mode::kRead) usage->written[stream] = sequence;
  }
  bool idle = done_[stream] == submitted_[stream] && reached(instruction.needs);
  submitted_[stream] = sequence;
  if (idle && instruction.program->tiny) {
    execute(instruction);
    done_[stream].store(sequence, std::memory_order_release);
    return sequence;
  }
  if (!started_) {
    start_thread("flow-scheduler", [this] { schedule(); });
    start_thread("flow-worker", [this] { work(); });
    started_ = true;
  }
  ++queued_;
  queued_bytes_ += instruction.bytes;
  std::unique_lock lock(mutex_);
  pending_[stream].push_back(std::move(instruction));
  bool hungry = ready_[stream].size() < kLowWater;
  lock.unlock();
  if (hungry) scheduler_wakeup_.notify_one();
  return sequence;
}

bool Vm::releasable(Stream stream) const { return !pending_[stream].empty() && reached(pending_[stream].front().needs); }

void Vm::schedule() {
  std::unique_lock lock(mutex_);
  for (;;) {
    scheduler_wakeup_.wait(lock, [&] { return releasable(kCompute) || releasable(kHost); });
    for (Stream stream : {kCompute, kHost}) {
      if (!releasable(stream)) continue;
      for (; releasable(stream); pending_[stream].pop_front())
        ready_[stream].push_back(std::move(pending_[stream].front()));
      ready_count_[stream] = ready_[stream].size();
      stream_wakeup_[stream].notify_one();
    }
  }
}

Instruction Vm::take(Stream stream) {
  auto available = [&] { return ready_count_[stream] > 0; };
  std::unique_lock lock(mutex_);
  // With instructions pending, spinning would only keep a core from the scheduler.
  if (!available() && pending_[stream].empty()) {
    lock.unlock();
    spin_until(available);
    lock.lock();
  }
  stream_wakeup_[stream].wait(lock, available);
  Instruction instruction = std::move(ready_[stream].front());
  ready_[stream].pop_front();
  if (--ready_count_[stream] < kLowWater && releasable(stream)) scheduler_wakeup_.notify_one();
  return instruction;
}

void Vm::work() {
  for (;;) {
    Instruction instruction = take(kCompute);
    execute(instruction);
    retire(instruction);
  }
}

void Vm::execute(Instruction& instruction) {
  const Program& program = *instruction.program;
  profiler::Scope range(program.name);
  std::shared_ptr<Fault> fault = inherited_fault(instruction);
  thread_local std::vector<int64_t> arguments;
  for (auto step = program.steps.begin(); !fault && step != program.steps.end(); ++step) {
    arguments = step->arguments;
    for (auto [argument, operand] : step->patches) arguments[argument] += instruction.operands[operand];
    Outcome outcome = pool().run(step->kernel, arguments.data(), step->tasks, step->scratch);
    if (outcome.status == Outcome::kDone) continue;
    bool check = outcome.status == Outcome::kCheckFailed;
    fault.reset(new Fault{program.name, check ? step->fault_kind : "scratch", step->fault_message, instruction.site,
                          outcome.report[0], outcome.report[1]});
    remember(fault);
  }
  settle(instruction, fault);
}

std::shared_ptr<Fault> Vm::inherited_fault(const Instruction& instruction) {
  for (auto& [usage, mode] : instruction.accesses) {
    if (!usage->faulted || mode == Mode::kReplace) continue;
    std::lock_guard lock(mutex_);
    if (spoils(*usage, instruction.sequence)) return usage->fault;
  }
  return nullptr;
}

void Vm::settle(const Instruction& instruction, const std::shared_ptr<Fault>& fault) {
  for (auto& [usage, mode] : instruction.accesses) {
    if (mode == Mode::kRead || !(fault || usage->faulted)) continue;
    std::lock_guard lock(mutex_);
    usage->intact = mode != Mode::kCreate && (!usage->fault || usage->intact);
    usage->fault = fault;
    usage->faulted = fault != nullptr;
  }
}

void Vm::remember(const std::shared_ptr<Fault>& fault) {
  std::lock_guard lock(mutex_);
  while (!unseen_faults_.empty() && unseen_faults_.front()->raised_after) unseen_faults_.pop_front();
  if (unseen_faults_.size() < kMostUnseenFaults) unseen_faults_.push_back(fault);
}

void Vm::retire(const Instruction& instruction) {
  Stream stream = instruction.stream;
  std::lock_guard lock(mutex_);
  --queued_;
  queued_bytes_ -= instruction.bytes;
  done_[stream] = instruction.sequence;
  bool room = room_awaited_ && queued_ <= kMostQueued / 2 && queued_bytes_ <= kMostQueuedBytes / 2;
  if (room || instruction.sequence >= awaited_[stream]) {
    awaited_[stream] = UINT64_MAX;
    room_awaited_ = false;
    progress_.notify_all();
  }
  if (releasable(stream == kCompute ? kHost : kCompute)) scheduler_wakeup_.notify_one();
}

bool Vm::wait_briefly(const Clock& clock) {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, kMoment, [&] {
    for (Stream stream : {kCompute, kHost})
      if (done_[stream] < clock[stream]) awaited_[stream] = std::min(awaited_[stream], clock[stream]);
    return reached(clock);
  });
}

bool Vm::full() const { return queued_ >= kMostQueued || queued_bytes_ >= kMostQueuedBytes; }

bool Vm::wait_briefly_for_room() {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, kMoment, [&] {
    room_awaited_ |= full();
    return !full();
  });
}

std::shared_ptr<Fault> Vm::claim_fault(Usage& usage) {
  if (!usage.faulted) return nullptr;
  std::lock_guard lock(mutex_);
  if (!spoils(usage, sequence_ + 1)) return nullptr;
  if (!usage.fault->raised_after) usage.fault->raised_after = sequence_;
  return usage.fault;
}

std::shared_ptr<Fault> Vm::claim_unseen_fault() {
  std::lock_guard lock(mutex_);
  for (auto& fault : unseen_faults_) {
    if (fault->raised_after) continue;
    fault->raised_after = sequence_;
    return fault;
  }
  return nullptr;
}

bool Vm::begin_host() {
  host_instruction_ = take(kHost);
  host_fault_ = inherited_fault(host_instruction_);
  profiler::push(host_instruction_.program->name);
  return !host_fault_;
}

void Vm::end_host(std::shared_ptr<Fault> fault) {
  profiler::pop();
  if (fault) {
    fault->op = host_instruction_.program->name;
    fault->site = host_instruction_.site;
    remember(fault);
  }
  settle(host_instruction_, fault ? fault : host_fault_);
  retire(host_instruction_);
}

Vm* Vm::successor() const {
  Vm* next = new Vm;
  next->sequence_ = sequence_;
  next->submitted_ = submitted_;
  for (Stream stream : {kCompute, kHost}) next->done_[stream] = submitted_[stream];
  return next;
}

Vm& vm() { return *instance; }

void restart_after_fork() {
  instance = instance->successor();
  replace_pool();
}

}  // namespace braidflow
