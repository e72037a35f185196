#include "vm.h"

#include <algorithm>
#include <utility>

#include "chain.h"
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

// The op that a step belongs to, and the user's line.
std::pair<std::string, Site> origin(const Instruction& instruction, size_t step) {
  for (auto& [part, site] : instruction.program->parts) {
    if (step < part->steps.size()) return {part->name, site};
    step -= part->steps.size();
  }
  return {instruction.program->name, instruction.site};
}

}  // namespace

std::shared_ptr<Fault> run_step(const Instruction& instruction, size_t index, int own_threads) {
  const Step& step = instruction.program->steps[index];
  thread_local std::vector<int64_t> arguments;
  step.bind(instruction.operands, arguments);
  Outcome outcome = pool().run(step.kernel, arguments.data(), step.tasks, step.scratch, own_threads);
  if (outcome.status == Outcome::kDone) return nullptr;
  auto [kind, message] = outcome.check ? step.failures[outcome.check - 1] : Failure{"scratch", ""};
  auto [op, site] = origin(instruction, index);
  return std::shared_ptr<Fault>(new Fault{op, kind, message, site, outcome.report[0], outcome.report[1]});
}

bool Vm::may_run_inline(const Program& program) const {
  return program.tiny && done_[kCompute] == submitted_[kCompute] && !debugged() && !braidflow_odb_armed;
}

bool Vm::observed() const { return debugged() || braidflow_odb_armed || profiler::enabled; }

bool Vm::runs_unobserved(const Program& program) const {
  return may_run_inline(program) && reached(submitted_) && !profiler::enabled;
}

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
  bool at_once = may_run_inline(*instruction.program) && reached(instruction.needs);
  submitted_[stream] = sequence;
  if (at_once) {
    execute(instruction);
    done_[stream].store(sequence, std::memory_order_release);
    return sequence;
  }
  start_threads();
  ++queued_;
  queued_bytes_ += instruction.bytes;
  bool hungry;
  {
    profiler::Scope range(profiler::kSubmit, instruction);
    std::lock_guard lock(mutex_);
    pending_[stream].push_back(std::move(instruction));
    hungry = ready_[stream].size() < kLowWater;
  }
  if (hungry) advance();
  return sequence;
}

void Vm::start_threads() {
  if (started_ || executor == Executor::kCaller) return;
  started_ = true;
  start_thread("flow-scheduler", [this] { schedule(); });
  if (executor != Executor::kWorker) return;
  start_thread("flow-worker", [this] {
    profiler::role = profiler::kWorker;
    for (;;) {
      take(kCompute);
      pool().take_seat(0);
      execute(*running_[kCompute]);
      std::lock_guard lock(mutex_);
      retire(kCompute);
    }
  });
}

// Sets moving whatever can move.
void Vm::advance() {
  if (executor != Executor::kCaller) return scheduler_wakeup_.notify_one();
  std::unique_lock lock(mutex_);
  do release();
  while (run_one(lock));
}

void Vm::schedule() {
  profiler::role = profiler::kScheduler;
  bool computes = executor == Executor::kScheduler;
  auto has_work = [&] { return releasable(kCompute) || releasable(kHost) || (computes && startable(kCompute)); };
  std::unique_lock lock(mutex_);
  for (;;) {
    if (computes && !has_work()) {
      lock.unlock();
      spin_until([&] { return queued_ > 0; });
      lock.lock();
    }
    scheduler_wakeup_.wait(lock, has_work);
    release();
    if (computes) run_one(lock);
  }
}

bool Vm::releasable(Stream stream) const {
  auto& queue = pending_[stream];
  return !queue.empty() && queue.front().sequence <= limits_[kSchedulerGate] && reached(queue.front().needs);
}

void Vm::release() {
  for (Stream stream : {kCompute, kHost}) {
    if (!releasable(stream)) continue;
    for (; releasable(stream); pending_[stream].pop_front()) {
      profiler::Scope range(profiler::kSchedule, pending_[stream].front());
      ready_[stream].push_back(std::move(pending_[stream].front()));
    }
    ready_count_[stream] = ready_[stream].size();
    stream_wakeup_[stream].notify_one();
    if (rest_awaited_) progress_.notify_all();
  }
}

bool Vm::startable(Stream stream) {
  auto& queue = ready_[stream];
  return !queue.empty() && queue.front().sequence <= limits_[kWorkerGate] && !stops_before(queue.front());
}

void Vm::begin(Stream stream) {
  running_[stream] = std::move(ready_[stream].front());
  ready_[stream].pop_front();
  if (--ready_count_[stream] < kLowWater && releasable(stream)) scheduler_wakeup_.notify_one();
}

void Vm::take(Stream stream) {
  std::unique_lock lock(mutex_);
  // With instructions pending, spinning would only keep a core from the scheduler.
  if (ready_[stream].empty() && pending_[stream].empty()) {
    lock.unlock();
    spin_until([&] { return ready_count_[stream] > 0; });
    lock.lock();
  }
  stream_wakeup_[stream].wait(lock, [&] { return startable(stream); });
  begin(stream);
}

bool Vm::run_one(std::unique_lock<std::mutex>& lock) {
  if (!startable(kCompute)) return false;
  begin(kCompute);
  lock.unlock();
  execute(*running_[kCompute]);
  lock.lock();
  retire(kCompute);
  return true;
}

// The chained instructions stay in the queue, and retire in their turn. To odb they have begun.
bool Vm::run_chain(const Instruction& first) {
  std::unique_lock lock(mutex_);
  if (observed()) return false;
  // The scheduler waits until the stream runs low, which would cut chains short.
  release();
  Chain chain(first);
  for (Instruction& next : ready_[kCompute]) {
    if (!(next.chained = chain.join(next))) break;
    last_chained_ = next.sequence;
  }
  lock.unlock();
  chain.run();
  return true;
}

void Vm::execute(Instruction& instruction) {
  if (instruction.chained) return;
  const Program& program = *instruction.program;
  profiler::Scope range(profiler::kRun, instruction);
  std::shared_ptr<Fault> fault = inherited_fault(instruction);
  for (size_t step = 0; !fault && step < program.steps.size(); ++step) {
    bool leads = program.steps[step].sweep && program.steps[step].tasks > 1 && !program.tiny;
    if (leads && run_chain(instruction)) break;
    if (!(fault = run_step(instruction, step))) continue;
    if (fault->kind == kWatchKind) {
      stop_after(instruction, std::exchange(fault, nullptr)->message);
      continue;
    }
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

void Vm::retire(Stream stream) {
  uint64_t sequence = running_[stream]->sequence;
  --queued_;
  queued_bytes_ -= running_[stream]->bytes;
  running_[stream].reset();
  done_[stream] = sequence;
  bool room = room_awaited_ && queued_ <= kMostQueued / 2 && queued_bytes_ <= kMostQueuedBytes / 2;
  if (room || rest_awaited_ || sequence >= awaited_[stream]) {
    awaited_[stream] = UINT64_MAX;
    room_awaited_ = rest_awaited_ = false;
    progress_.notify_all();
  }
  if (releasable(stream == kCompute ? kHost : kCompute)) scheduler_wakeup_.notify_one();
}

bool Vm::wait_briefly(const Clock& clock) {
  std::unique_lock lock(mutex_);
  progress_.wait_for(lock, kMoment, [&] {
    for (Stream stream : {kCompute, kHost})
      if (done_[stream] < clock[stream]) awaited_[stream] = std::min(awaited_[stream], clock[stream]);
    return reached(clock) || is_stuck(std::max(clock[kCompute], clock[kHost]));
  });
  return reached(clock);
}

bool Vm::full() const { return queued_ >= kMostQueued || queued_bytes_ >= kMostQueuedBytes; }

bool Vm::wait_briefly_for_room() {
  std::unique_lock lock(mutex_);
  progress_.wait_for(lock, kMoment, [&] {
    room_awaited_ |= full();
    return !full() || is_stuck(kOpen);
  });
  return !full();
}

bool Vm::at_rest() {
  for (Stream stream : {kCompute, kHost})
    if (running_[stream] || releasable(stream) || startable(stream)) return false;
  return true;
}

bool Vm::comes_to_rest() {
  std::unique_lock lock(mutex_);
  if (at_rest()) return true;
  lock.unlock();
  // A stream that is held with instructions ready would never ask the scheduler for the rest.
  advance();
  return false;
}

bool Vm::wait_briefly_for_rest() {
  std::unique_lock lock(mutex_);
  return progress_.wait_for(lock, kMoment, [&] {
    rest_awaited_ = true;
    return at_rest();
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
  profiler::role = profiler::kWorker;
  take(kHost);
  host_fault_ = inherited_fault(*running_[kHost]);
  profiler::push(profiler::kRun, *running_[kHost]);
  return !host_fault_;
}

void Vm::end_host(std::shared_ptr<Fault> fault) {
  profiler::pop();
  const Instruction& instruction = *running_[kHost];
  if (fault) {
    fault->op = instruction.program->name;
    fault->site = instruction.site;
    remember(fault);
  }
  settle(instruction, fault ? fault : host_fault_);
  {
    std::lock_guard lock(mutex_);
    retire(kHost);
  }
  advance();
}

void Vm::resume_in(Vm& next) {
  next.sequence_ = sequence_;
  next.submitted_ = submitted_;
  next.queued_ = queued_.load();
  next.queued_bytes_ = queued_bytes_.load();
  for (Stream stream : {kCompute, kHost}) {
    next.done_[stream] = done_[stream].load();
    next.pending_[stream] = ready_[stream];
    next.pending_[stream].insert(next.pending_[stream].end(), pending_[stream].begin(), pending_[stream].end());
  }
  if (!next.queued_) return;
  next.start_threads();
  next.advance();
}

Vm& vm() { return *instance; }

void restart_after_fork() {
  replace_pool();
  Vm* parent = std::exchange(instance, new Vm);
  parent->resume_in(*instance);
}

}  // namespace braidflow
