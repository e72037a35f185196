// What the VM runs, and what it records of the storages that instructions touch.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pool.h"

namespace braidflow {

enum Stream { kCompute, kHost, kStreams };
// A sequence number on each stream.
using Clock = std::array<uint64_t, kStreams>;
// The user's line: a number that Python gave to the file, and the line. File -1 means that it was not looked up.
using Site = std::pair<int, int>;
inline constexpr Site kNoSite{-1, 0};

// An error that only the data revealed. It travels with the storages that it spoils.
struct Fault {
  std::string op, kind, message;
  Site site = kNoSite;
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

// A check of this kind is a watchpoint: it stops the VM after the instruction, and spoils nothing.
inline constexpr char kWatchKind[] = "FloatingPointError";

// The kind and the message of one of a kernel's checks.
using Failure = std::pair<std::string, std::string>;

// Memory that a sweep uses, in bytes from an operand's address. A task uses only its own part of what is `in_step`.
struct Touch {
  int operand;
  int64_t start, bytes;
  bool in_step, writes;
};

// Describes a step that cannot fail and has no scratch, each of whose tasks takes the next `run` of `count` elements.
struct Sweep {
  int64_t count, run;
  // The arguments that set another run, and that turn streaming stores off if zero; or -1.
  int run_word, streams_word;
  std::vector<Touch> touches;
};

struct Step {
  Kernel kernel;
  int64_t tasks;
  size_t scratch;
  std::vector<int64_t> arguments;
  // (argument, operand): the operand's address or value is added to the argument.
  std::vector<std::pair<int, int>> patches;
  std::vector<Failure> failures;
  std::optional<Sweep> sweep = {};

  void bind(const std::vector<int64_t>& operands, std::vector<int64_t>& bound) const {
    bound = arguments;
    for (auto [argument, operand] : patches) bound[argument] += operands[operand];
  }
};

struct Program {
  std::string name;
  std::vector<Step> steps;
  // Cheaper than a hand-over between threads.
  bool tiny = false;
  // For odb and the profiler.
  std::vector<std::vector<int64_t>> input_shapes, output_shapes;
  double operations = 0, bytes = 0;
  // A graph's steps again, op by op and with the user's lines, for when odb or the profiler looks on.
  std::vector<std::pair<std::shared_ptr<const Program>, Site>> parts;
};

struct Instruction {
  std::shared_ptr<const Program> program;
  Stream stream = kCompute;
  std::vector<int64_t> operands;
  std::vector<std::pair<std::shared_ptr<Usage>, Mode>> accesses;
  size_t bytes = 0;
  Site site = kNoSite;
  uint64_t sequence = 0;
  Clock needs{};
  // Its one step has been run, or is being run, with an earlier instruction's last.
  bool chained = false;
};

// Runs one step on the pool, and returns its failure, if any.
std::shared_ptr<Fault> run_step(const Instruction& instruction, size_t index, int own_threads = 0);

}  // namespace braidflow
