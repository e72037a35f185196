#include "chain.h"

namespace braidflow {
namespace {

// The operands of more steps would not stay in a core's cache.
constexpr size_t kMostLinks = 10;

}  // namespace

bool Chain::join(const Instruction& next) {
  const std::vector<Step>& steps = next.program->steps;
  if (links_.size() + small_.size() == kMostLinks || steps.size() != 1 || !steps[0].sweep) return false;
  const Sweep &own = *steps[0].sweep, &lead = *lead_.sweep;
  bool is_small = steps[0].tasks == 1;
  if (!is_small && (own.count != lead.count || (own.run != lead.run && own.run_word < 0))) return false;
  for (auto& [usage, mode] : next.accesses)
    if (usage->faulted) return false;
  bool follows = false;
  for (const Touch& later : own.touches) {
    int64_t start = next.operands[later.operand] + later.start;
    for (const Touch& earlier : touches_) {
      if (start >= earlier.start + earlier.bytes || earlier.start >= start + later.bytes) continue;
      bool in_step = !is_small && later.in_step && earlier.in_step;
      in_step &= start == earlier.start && later.bytes == earlier.bytes;
      if (!in_step && (later.writes || earlier.writes)) return false;
      follows |= earlier.writes && !later.writes;
    }
  }
  if (is_small) {
    Link& link = small_.emplace_back(Link{steps[0].kernel, {}, -1});
    steps[0].bind(next.operands, link.arguments);
    return true;
  }
  if (!follows) return false;
  if (Link& last = links_.back(); last.streams_word >= 0) last.arguments[last.streams_word] = 0;
  append(next);
  return true;
}

void Chain::append(const Instruction& instruction) {
  const Step& step = instruction.program->steps.back();
  Link& link = links_.emplace_back(Link{step.kernel, {}, step.sweep->streams_word});
  step.bind(instruction.operands, link.arguments);
  if (step.sweep->run_word >= 0) link.arguments[step.sweep->run_word] = lead_.sweep->run;
  for (Touch touch : step.sweep->touches) {
    touch.start += instruction.operands[touch.operand];
    touches_.push_back(touch);
  }
}

void Chain::run() {
  for (const Link& link : small_) pool().run(link.kernel, link.arguments.data(), 1, 0);
  Kernel all = [](const int64_t* chain, int64_t task, char* scratch, int64_t* report) {
    for (const Link& link : reinterpret_cast<const Chain*>(chain)->links_)
      link.kernel(link.arguments.data(), task, scratch, report);
    return 0;
  };
  pool().run(all, reinterpret_cast<const int64_t*>(this), lead_.tasks, 0);
}

}  // namespace braidflow
