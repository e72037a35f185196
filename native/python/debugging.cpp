// What odb and the profiler see of the runtime, and where in the user's program an op came from.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <frameobject.h>

#include "binding.h"
#include "profiler.h"

namespace braidflow {
namespace {

// Files are numbered in the order met. The package's own map to None.
PyObject *file_numbers, *file_names, *own_prefixes;

int number_file(PyObject* name) {
  PyObject* number = PyDict_GetItem(file_numbers, name);
  if (number) return number == Py_None ? -1 : PyLong_AsLong(number);
  bool own = false;
  for (nb::handle prefix : nb::borrow<nb::tuple>(own_prefixes))
    own |= PyUnicode_Tailmatch(name, prefix.ptr(), 0, PY_SSIZE_T_MAX, -1) == 1;
  nb::borrow<nb::dict>(file_numbers)[name] = own ? nb::none() : nb::cast(PyList_GET_SIZE(file_names));
  if (!own) nb::borrow<nb::list>(file_names).append(nb::handle(name));
  return number_file(name);
}

nb::tuple describe(const Program* program) {
  if (!program) return nb::make_tuple(nb::tuple(), nb::tuple(), 0, 0);
  return nb::make_tuple(program->input_shapes, program->output_shapes, program->operations, program->bytes);
}

nb::list unfinished() {
  nb::list found;
  for (auto& [instruction, running] : vm().unfinished()) {
    std::vector<std::pair<uintptr_t, bool>> accesses;
    for (auto& [usage, mode] : instruction.accesses)
      accesses.emplace_back(reinterpret_cast<uintptr_t>(usage.get()), mode != Mode::kRead);
    const Program& program = *instruction.program;
    found.append(nb::make_tuple(instruction.sequence, program.name, program.input_shapes, program.output_shapes,
                                instruction.site, running, accesses));
  }
  return found;
}

}  // namespace

Site call_site() {
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame.is_valid()) {
    auto* current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(current)));
    int file = number_file(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    if (file >= 0) return {file, PyFrame_GetLineNumber(current)};
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(current)));
  }
  return kNoSite;
}

void bind_debugging(nb::module_& module) {
  file_numbers = PyDict_New();
  module.attr("file_names") = nb::handle(file_names = PyList_New(0));
  own_prefixes = PyTuple_New(0);
  module.def("set_own_files", [](nb::tuple prefixes) { own_prefixes = prefixes.release().ptr(); });
  module.def("call_site", call_site);

  nb::enum_<Gate>(module, "Gate").value("SCHEDULER", kSchedulerGate).value("WORKER", kWorkerGate);
  module.def("close_gate", [](Gate gate) { vm().close(gate); });
  module.def("open_gate", [](Gate gate) { vm().open(gate); });
  module.def("is_closed", [](Gate gate) { return vm().is_closed(gate); });
  module.def("gate_limit", [](Gate gate) { return vm().limit(gate); });
  module.def("is_watching", [] { return vm().watching(); });
  module.def("admit", [](size_t count) { return vm().admit(count); });
  module.def("unfinished", unfinished);
  module.def("set_breakpoints", [](std::set<std::string> ops) { vm().set_breakpoints(std::move(ops)); });
  module.def("set_watching", [](bool watching) { vm().set_watching(watching); });
  module.def("stop_here", [](std::string cause, std::string op) { vm().stop_here(cause, op, call_site()); });
  module.def("has_news", [] { return vm().has_news(); });
  module.def("last_stop", []() -> nb::object {
    std::optional<Stop> stop = vm().stop(false);
    return stop ? nb::object(nb::make_tuple(stop->cause, stop->op, stop->site, stop->sequence)) : nb::none();
  });

  module.def("set_profiling", [](bool enabled) { return profiler::enabled.exchange(enabled); });
  module.def("range_push", [](const std::string& name) { profiler::push(name); });
  module.def("range_pop", profiler::pop);
  module.def("take_ranges", [] {
    nb::list found;
    for (auto& range : profiler::take_ranges())
      found.append(nb::make_tuple(range.name, nb::bytes(range.thread.c_str()), range.thread_id, range.start, range.end,
                                  int(range.kind), range.sequence, range.site, describe(range.program.get())));
    return found;
  });
}

}  // namespace braidflow
