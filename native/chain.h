// Runs consecutive elementwise steps as one launch. Each task passes through all of them while its data is in the cache.
#pragma once

#include "instruction.h"

namespace braidflow {

class Chain {
 public:
  // Starts with the instruction's last step, which has a sweep.
  explicit Chain(const Instruction& first) : lead_(first.program->steps.back()) { append(first); }

  // Takes an instruction of one step, if it reads what the chain writes and no task of it would depend on another task.
  // It also takes one of a single task that is independent of the chain so far, such as a running average, to run first.
  bool join(const Instruction& next);
  void run();

 private:
  struct Link {
    Kernel kernel;
    std::vector<int64_t> arguments;
    int streams_word;
  };
  void append(const Instruction& instruction);

  const Step& lead_;
  std::vector<Link> links_, small_;
  // With their addresses in place of offsets.
  std::vector<Touch> touches_;
};

}  // namespace braidflow
