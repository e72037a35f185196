#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "binding.h"
#include "threads.h"

namespace braidflow {
namespace {

void submit_host(std::string name, std::vector<Storage*> read, std::vector<Storage*> updated,
                 std::vector<Storage*> created) {
  Instruction instruction;
  instruction.program = std::make_shared<Program>(Program{std::move(name)});
  instruction.stream = kHost;
  instruction.site = call_site();
  for (Storage* storage : read) instruction.accesses.emplace_back(storage->usage, Mode::kRead);
  for (Storage* storage : updated) instruction.accesses.emplace_back(storage->usage, Mode::kUpdate);
  for (Storage* storage : created) instruction.accesses.emplace_back(storage->usage, Mode::kCreate);
  vm().submit(std::move(instruction));
}

// A graph's guards. Each is (object, what it held): a dict's keys and values, in which NotImplemented matches any
// value; or a collection's items; or, with a third field, the attributes of those names. All are compared by identity.
bool unchanged(nb::list guards) {
  for (nb::handle guard : guards) {
    PyObject *object = PyTuple_GET_ITEM(guard.ptr(), 0), *record = PyTuple_GET_ITEM(guard.ptr(), 1);
    PyObject** held = PySequence_Fast_ITEMS(record);
    if (PyTuple_GET_SIZE(guard.ptr()) == 3) {
      for (nb::handle name : nb::borrow<nb::tuple>(PyTuple_GET_ITEM(guard.ptr(), 2)))
        if (nb::getattr(object, name, Py_NotImplemented).ptr() != *held++) return false;
    } else if (PyDict_Check(object)) {
      if (2 * PyDict_GET_SIZE(object) != PyTuple_GET_SIZE(record)) return false;
      PyObject *key, *value;
      for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value); held += 2)
        if (key != held[0] || (value != held[1] && held[1] != Py_NotImplemented)) return false;
    } else {
      nb::tuple items(nb::handle{object});
      if (items.size() != size_t(PyTuple_GET_SIZE(record))) return false;
      if (!std::equal(held, held + items.size(), PySequence_Fast_ITEMS(items.ptr()))) return false;
    }
  }
  return true;
}

}  // namespace

NB_MODULE(_native, module) {
  // Tensors that are alive at exit are not leaks.
  nb::set_leak_warnings(false);
  bind_storage(module);
  bind_handle(module);
  bind_plan(module);
  bind_debugging(module);
  bind_entry_point(module);

  module.def("set_tensor_type", [](nb::type_object type) { hooks.tensor_type = type.release().ptr(); });
  module.def("set_error_hooks", [](nb::callable raise_fault, nb::callable raise_out_of_memory, nb::callable raise_paused) {
    hooks.raise_fault = raise_fault.release().ptr();
    hooks.raise_out_of_memory = raise_out_of_memory.release().ptr();
    hooks.raise_paused = raise_paused.release().ptr();
  });

  module.def("unchanged", unchanged);
  module.def("submitted", [] { return vm().submitted()[kCompute]; });
  module.def("wait_until", [](uint64_t sequence) { wait_until({sequence, 0}); });
  module.def("drain", drain);
  module.def("wait_for_rest", wait_for_rest);
  module.def("wait_for_room", wait_for_room);
  module.def("synchronize", [] {
    wait_until(vm().submitted());
    announce_stop();
    raise_if(vm().claim_unseen_fault());
  });
  module.def("restart_after_fork", restart_after_fork);
  module.def("get_threads", [] { return pool().threads.load(); });
  module.def("set_threads", [](int threads) { pool().threads = threads; });
  nb::enum_<Executor>(module, "Executor")
      .value("WORKER", Executor::kWorker)
      .value("SCHEDULER", Executor::kScheduler)
      .value("CALLER", Executor::kCaller);
  module.def("set_executor", [](Executor chosen) { executor = chosen; });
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
  module.def("fail_allocation", [](int64_t countdown) { return std::exchange(allocator().failure_countdown, countdown); });
}

}  // namespace braidflow
