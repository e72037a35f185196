// Drives the VM, pool, allocator and profiler from many threads, and checks every value against a plain model.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "allocator.h"
#include "chain.h"
#include "profiler.h"
#include "vm.h"

using namespace braidflow;

#define REQUIRE(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)

namespace {

// Stands in for the GIL: it is held for every call but the waits.
std::mutex interpreter;
using Lock = std::unique_lock<std::mutex>;
std::deque<std::pair<int64_t*, int64_t>> host_work;
std::atomic<bool> finished{false};
constexpr int64_t kTaskElements = 512;

// destination = source + amount, through scratch memory. A negative amount fails.
int32_t add(const int64_t* arguments, int64_t task, char* scratch, int64_t* report) {
  auto *destination = reinterpret_cast<int64_t*>(arguments[0]), *source = reinterpret_cast<int64_t*>(arguments[1]);
  if (arguments[2] < 0) return report[0] = task, 1;
  auto* staged = reinterpret_cast<int64_t*>(scratch);
  int64_t first = task * kTaskElements, count = std::min(kTaskElements, arguments[3] - first);
  for (int64_t index = 0; index < count; ++index) staged[index] = (source ? source[first + index] : 0) + arguments[2];
  std::copy_n(staged, count, destination + first);
  return 0;
}

// The same without scratch memory or failures. Its tasks take as many elements as the last argument says.
int32_t sweep(const int64_t* arguments, int64_t task, char*, int64_t*) {
  auto *destination = reinterpret_cast<int64_t*>(arguments[0]), *source = reinterpret_cast<int64_t*>(arguments[1]);
  for (int64_t index = task * arguments[4]; index < std::min((task + 1) * arguments[4], arguments[3]); ++index)
    destination[index] = source[index] + arguments[2];
  return 0;
}

Step sweep_step(int64_t count, int64_t amount, int64_t run) {
  Sweep described{count, run, 4, -1, {{0, 0, count * 8, true, true}, {1, 0, count * 8, true, false}}};
  return {sweep, (count + run - 1) / run, 0, {0, 0, amount, count, run}, {{0, 0}, {1, 1}}, {}, described};
}

void check_chains() {
  std::vector<int64_t> memory(400);
  auto on = [&](int64_t destination, int64_t source, int64_t count = 100, int64_t run = 30) {
    Instruction instruction;
    instruction.program = std::make_shared<Program>(Program{"add", {sweep_step(count, 1, run)}});
    instruction.operands = {int64_t(&memory[destination]), int64_t(&memory[source])};
    return instruction;
  };
  Instruction first = on(100, 0);
  Chain chain(first);
  REQUIRE(!chain.join(on(300, 200)));
  REQUIRE(!chain.join(on(300, 101)));
  REQUIRE(!chain.join(on(1, 100)));
  REQUIRE(!chain.join(on(200, 100, 90)));
  REQUIRE(!chain.join(on(300, 100, 5)));
  REQUIRE(chain.join(on(300, 0, 5)));
  REQUIRE(chain.join(on(200, 100, 100, 7)));
  REQUIRE(chain.join(on(0, 200)));
  chain.run();
  REQUIRE(std::count(&memory[0], &memory[100], 3) == 100 && memory[199] == 1 && memory[304] == 1);
}

template <typename Wait>
void wait(Lock& lock, Wait briefly) {
  lock.unlock();
  while (!briefly()) continue;
  lock.lock();
}

struct Array {
  int64_t count, expected = 0;
  Block block;
  std::shared_ptr<Usage> usage = std::make_shared<Usage>();

  explicit Array(int64_t count) : count(count), block(allocator().allocate(count * 8)) { REQUIRE(block.data); }
  ~Array() { allocator().release({block.data, block.size, usage->used[kCompute]}); }
  int64_t* data() const { return reinterpret_cast<int64_t*>(block.data); }

  std::shared_ptr<Fault> read(Lock& lock) {
    wait(lock, [clock = usage->written] { return vm().wait_briefly(clock); });
    return vm().claim_fault(*usage);
  }
};

void submit_add(Lock& lock, Array& destination, Array* source, int64_t amount, Mode mode) {
  if (vm().full()) wait(lock, [] { return vm().wait_briefly_for_room(); });
  int64_t tasks = (destination.count + kTaskElements - 1) / kTaskElements;
  Step step{add, tasks, kTaskElements * 8, {0, 0, amount, destination.count}, {{0, 0}, {1, 1}}, {Failure{"IndexError", ""}}};
  if (source && amount > 10) step = sweep_step(destination.count, amount, kTaskElements - amount % 2);
  Instruction instruction;
  instruction.program = std::make_shared<Program>(Program{amount == 7 ? "rare" : "add", {step}, tasks == 1});
  instruction.operands = {int64_t(destination.data()), source ? int64_t(source->data()) : 0};
  instruction.accesses = {{destination.usage, mode}};
  if (source) instruction.accesses.emplace_back(source->usage, Mode::kRead);
  vm().submit(std::move(instruction));
  destination.expected = (source ? source->expected : 0) + amount;
}

void run_program(unsigned seed, int64_t count) {
  std::mt19937 random(seed);
  Lock lock(interpreter);
  std::unique_ptr<Array> arrays[4];
  for (auto& array : arrays) submit_add(lock, *(array = std::make_unique<Array>(count)), nullptr, 1, Mode::kCreate);
  for (int round = 0; round < 1500; ++round) {
    auto &first = arrays[random() % 4], &second = arrays[random() % 4];
    int64_t amount = random() % 50;
    switch (random() % 12) {
      case 0: {
        REQUIRE(!first->read(lock));
        REQUIRE(std::count(first->data(), first->data() + count, first->expected) == count);
        break;
      }
      case 1: {
        Array failed(count), derived(count);
        submit_add(lock, failed, first.get(), -1, Mode::kCreate);
        submit_add(lock, derived, &failed, 1, Mode::kCreate);
        auto fault = derived.read(lock);
        REQUIRE(fault && fault->value == 0);
        break;
      }
      case 2: {
        Instruction instruction;
        instruction.program = std::make_shared<Program>(Program{"host"});
        instruction.stream = kHost;
        instruction.accesses = {{first->usage, Mode::kUpdate}};
        host_work.emplace_back(first->data(), count);
        vm().submit(std::move(instruction));
        first->expected *= -1;
        break;
      }
      case 3:
      case 4: {
        auto fresh = std::make_unique<Array>(count);
        submit_add(lock, *fresh, second.get(), amount, Mode::kCreate);
        // Python keeps a storage alive until the host stream is done with it.
        wait(lock, [clock = Clock{0, first->usage->used[kHost]}] { return vm().wait_briefly(clock); });
        first = std::move(fresh);
        break;
      }
      default:
        submit_add(lock, *first, second.get(), amount, Mode::kUpdate);
    }
    lock.unlock();
    lock.lock();
  }
  for (auto& array : arrays) {
    wait(lock, [clock = array->usage->used] { return vm().wait_briefly(clock); });
    REQUIRE(array->data()[count - 1] == array->expected);
  }
}

void serve_host() {
  for (;;) {
    REQUIRE(vm().begin_host());
    Lock lock(interpreter);
    auto [data, count] = host_work.front();
    host_work.pop_front();
    for (int64_t index = 0; index < count; ++index) data[index] *= -1;
    vm().end_host(nullptr);
  }
}

// Pauses, steps, breaks, profiles, trims and resizes the pool, while the programs run.
void meddle() {
  std::mt19937 random(0);
  for (bool last = false; !last; std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000))) {
    last = finished;
    Lock lock(interpreter);
    profiler::enabled = random() % 2;
    profiler::take_ranges();
    pool().threads = 1 + random() % 4;
    vm().set_breakpoints(random() % 3 ? std::set<std::string>{} : std::set<std::string>{"rare"});
    vm().close(Gate(random() % kGates));
    while (!vm().comes_to_rest()) wait(lock, [] { return vm().wait_briefly_for_rest(), true; });
    vm().admit(random() % 4);
    vm().stop(true);
    vm().open(kSchedulerGate);
    vm().open(kWorkerGate);
    if (vm().reached(vm().submitted())) allocator().trim();
  }
}

// Several callers share the pool with the worker.
void use_pool() {
  std::vector<int64_t> values(20 * kTaskElements);
  for (int64_t round = 1; round <= 300; ++round) {
    int64_t arguments[] = {int64_t(values.data()), int64_t(values.data()), 1, int64_t(values.size())};
    REQUIRE(pool().run(add, arguments, 20, kTaskElements * 8).status == Outcome::kDone);
    REQUIRE(values.front() == round && values.back() == round);
  }
}

}  // namespace

int main(int, char** arguments) {
  executor = Executor(std::atoi(arguments[1]));
  pool().threads = 3;
  check_chains();
  std::thread(serve_host).detach();
  std::thread meddler(meddle);
  std::thread programs[] = {std::thread(run_program, 1, 5), std::thread(run_program, 2, 1500),
                            std::thread(run_program, 3, 6000), std::thread(use_pool), std::thread(use_pool)};
  for (auto& program : programs) program.join();
  finished = true;
  meddler.join();
  Lock lock(interpreter);
  REQUIRE(allocator().allocated == 0);
  std::puts("passed");
}
