// odb's hold on the VM: pausing, stepping, breakpoints and the watch for non-finite values.
#include <algorithm>

#include "vm.h"

namespace braidflow {

// What was submitted before the scheduler stops still runs; a stopped worker only finishes what it has begun.
void Vm::close(Gate gate) {
  std::lock_guard lock(mutex_);
  uint64_t begun = last_chained_;
  for (Stream stream : {kCompute, kHost})
    begun = std::max(begun, running_[stream] ? running_[stream]->sequence : done_[stream].load());
  keepers_[gate] = std::this_thread::get_id();
  if (!is_closed(gate)) limits_[gate] = gate == kSchedulerGate ? sequence_ : begun;
}

void Vm::open(Gate gate) {
  {
    std::lock_guard lock(mutex_);
    limits_[gate] = kOpen;
    if (gate == kWorkerGate) {
      if (stop_) excused_ = std::max(excused_, stop_->sequence);
      stop_.reset();
      unreported_ = false;
    }
  }
  for (auto& wakeup : stream_wakeup_) wakeup.notify_one();
  advance();
}

size_t Vm::admit(size_t count) {
  auto waiting = unfinished();
  count = std::min(count, waiting.size());
  if (!count) return 0;
  {
    std::lock_guard lock(mutex_);
    uint64_t last = waiting[count - 1].first.sequence;
    for (auto& limit : limits_) limit = std::max(limit.load(), last);
    excused_ = std::max(excused_, last);
    stop_.reset();
    unreported_ = false;
  }
  for (auto& wakeup : stream_wakeup_) wakeup.notify_one();
  advance();
  return count;
}

bool Vm::is_stuck(uint64_t sequence) const {
  for (Gate gate : {kSchedulerGate, kWorkerGate})
    if (sequence > limits_[gate] && keepers_[gate] == std::this_thread::get_id()) return true;
  return false;
}

void Vm::set_breakpoints(std::set<std::string> ops) {
  std::lock_guard lock(mutex_);
  breakpoints_ = std::move(ops);
  debugger_ = std::this_thread::get_id();
}

void Vm::set_watching(bool watching) {
  std::lock_guard lock(mutex_);
  watching_ = watching;
  debugger_ = std::this_thread::get_id();
}

void Vm::halt(uint64_t limit, Stop stop) {
  keepers_[kWorkerGate] = debugger_;
  limits_[kWorkerGate] = std::min(limits_[kWorkerGate].load(), limit);
  stop_ = std::move(stop);
  unreported_ = true;
  progress_.notify_all();
}

bool Vm::stops_before(const Instruction& instruction) {
  const std::string& op = instruction.program->name;
  // A fused kernel's name is its ops' names, joined by "+".
  auto names = [&](const std::string& name) { return ("+" + op + "+").find("+" + name + "+") != std::string::npos; };
  if (instruction.sequence <= std::max(excused_, last_chained_)) return false;
  if (std::none_of(breakpoints_.begin(), breakpoints_.end(), names)) return false;
  halt(instruction.sequence - 1, {"breakpoint", op, instruction.site, instruction.sequence});
  return true;
}

// The watch ends with its first find, since every later op would only pass the same values on.
void Vm::stop_after(const Instruction& instruction, const std::string& cause) {
  std::lock_guard lock(mutex_);
  if (watching_.exchange(false))
    halt(instruction.sequence, {cause, instruction.program->name, instruction.site, instruction.sequence});
}

void Vm::stop_here(std::string cause, std::string op, Site site) {
  std::lock_guard lock(mutex_);
  if (!stop_ && (cause == "breakpoint" || watching_.exchange(false)))
    halt(sequence_, {std::move(cause), std::move(op), site, 0});
}

std::optional<Stop> Vm::stop(bool news) {
  std::lock_guard lock(mutex_);
  if (debugger_ != std::this_thread::get_id()) return news ? std::nullopt : stop_;
  return unreported_.exchange(false) || !news ? stop_ : std::nullopt;
}

std::vector<std::pair<Instruction, bool>> Vm::unfinished() {
  std::vector<std::pair<Instruction, bool>> found;
  std::lock_guard lock(mutex_);
  for (Stream stream : {kCompute, kHost}) {
    if (running_[stream]) found.emplace_back(*running_[stream], true);
    for (auto* queue : {&ready_[stream], &pending_[stream]})
      for (auto& instruction : *queue) found.emplace_back(instruction, instruction.chained);
  }
  std::sort(found.begin(), found.end(), [](auto& one, auto& other) { return one.first.sequence < other.first.sequence; });
  return found;
}

}  // namespace braidflow
