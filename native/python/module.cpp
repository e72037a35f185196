#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "profiler.h"
#include "threads.h"

namespace braidflow {
namespace {

template <typename Wait>
bool without_gil(Wait wait) {
  PyThreadState* state = PyEval_SaveThread();
  bool result = wait();
  parked_at_exit([&] { PyEval_RestoreThread(state); });
  return result;
}

template <typename Wait>
void wait_interruptibly(Wait wait_briefly) {
  while (!without_gil(wait_briefly))
    if (PyErr_CheckSignals()) throw nb::python_error();
}

void submit_host(std::string name, std::vector<Storage*> read, std::vector<Storage*> updated,
                 std::vector<Storage*> created, std::string site) {
  Instruction instruction;
  instruction.program = std::make_shared<Program>(Program{std::move(name)});
  instruction.stream = kHost;
  instruction.site = std::move(site);
  for (Storage* storage : read) instruction.accesses.emplace_back(storage->usage, Mode::kRead);
  for (Storage* storage : updated) instruction.accesses.emplace_back(storage->usage, Mode::kUpdate);
  for (Storage* storage : created) instruction.accesses.emplace_back(storage->usage, Mode::kCreate);
  vm().submit(std::move(instruction));
}

}  // namespace

void wait_until(const Clock& clock) {
  if (!vm().reached(clock)) wait_interruptibly([&] { return vm().wait_briefly(clock); });
}

void wait_for_room() {
  if (vm().full()) wait_interruptibly([] { return vm().wait_briefly_for_room(); });
}

// Other threads may submit while this one waits, so it returns only on finding the VM idle with the GIL held.
void drain() {
  while (!vm().reached(vm().submitted())) wait_until(vm().submitted());
}

void raise_if(const std::shared_ptr<Fault>& fault) {
  if (fault) nb::handle(hooks.raise_fault)(fault->op, fault->kind, fault->message, fault->value, fault->bound, fault->site);
}

NB_MODULE(_native, module) {
  // Tensors that are alive at exit are not leaks.
  nb::set_leak_warnings(false);
  bind_storage(module);
  bind_handle(module);
  bind_plan(module);

  module.def("set_tensor_type", [](nb::type_object type) { hooks.tensor_type = type.release().ptr(); });
  module.def("set_error_hooks", [](nb::callable raise_fault, nb::callable raise_out_of_memory, nb::callable call_site) {
    hooks.raise_fault = raise_fault.release().ptr();
    hooks.raise_out_of_memory = raise_out_of_memory.release().ptr();
    hooks.call_site = call_site.release().ptr();
  });

  module.def("drain", drain);
  module.def("wait_for_room", wait_for_room);
  module.def("synchronize", [] {
    wait_until(vm().submitted());
    raise_if(vm().claim_unseen_fault());
  });
  module.def("restart_after_fork", restart_after_fork);
  module.def("get_threads", [] { return pool().threads.load(); });
  module.def("set_threads", [](int threads) { pool().threads = threads; });
  module.def("set_spin_microseconds", [](int microseconds) { spin_microseconds = microseconds; });

  module.def("submit_host", submit_host);
  module.def("begin_host", [] { return without_gil([] { return vm().begin_host(); }); });
  module.def("end_host",
             [](std::optional<std::string> kind, std::string message) {
               vm().end_host(std::shared_ptr<Fault>(kind ? new Fault{"", *kind, std::move(message)} : nullptr));
             },
             nb::arg("kind").none(), nb::arg("message"));
  module.def("name_thread", [](const char* name) { pthread_setname_np(pthread_self(), name); });

  module.def("set_memory_limit", [](size_t limit) { allocator().limit = limit; });
  module.def("memory_counters", [] {
    return std::tuple(allocator().allocated, allocator().reserved, allocator().peak, allocator().limit);
  });
  module.def("reset_peak_memory", [] { allocator().peak = allocator().allocated; });
  module.def("empty_cache", [] {
    drain();
    allocator().trim();
  });

  module.def("set_profiling", [](bool enabled) { profiler::enabled = enabled; });
  module.def("range_push", profiler::push);
  module.def("range_pop", profiler::pop);
  module.def("take_ranges", profiler::take_ranges);
}

}  // namespace braidflow
