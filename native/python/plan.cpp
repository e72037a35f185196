// A plan is an op compiled for one set of layouts. Calling it allocates the outputs and submits one instruction.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "binding.h"

namespace braidflow {
namespace {

enum class Kind { kAbsent, kInteger, kFloat, kBool, kRead, kUpdate, kOverwrite };

// Kind; for a tensor also its layout, item size, and the bytes that it spans.
using Input = std::tuple<Kind, nb::object, int64_t, int64_t>;
using Shapes = std::vector<std::vector<int64_t>>;
using Output = std::pair<nb::object, size_t>;
using StepFields = std::tuple<uintptr_t, int64_t, size_t, std::vector<int64_t>, std::vector<std::pair<int, int>>,
                              std::string, std::string>;

int64_t scalar_bits(Kind kind, PyObject* number) {
  int64_t bits = 0;
  if (kind == Kind::kInteger) bits = PyLong_AsLongLong(number);
  if (kind == Kind::kBool) bits = PyObject_IsTrue(number);
  if (kind == Kind::kFloat) {
    double value = PyFloat_AsDouble(number);
    std::memcpy(&bits, &value, sizeof bits);
  }
  if (PyErr_Occurred()) throw nb::python_error();
  return bits;
}

struct Temporaries : std::vector<Block> {
  ~Temporaries() {
    for (Block block : *this) allocator().release({block.data, block.size, vm().submitted()[kCompute]});
  }
};

// Operands are numbered inputs first, then outputs, then temporaries.
struct Plan {
  std::shared_ptr<Program> program = std::make_shared<Program>();
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<size_t> temporaries;
  bool may_fail = false;

  Plan(std::string name, std::vector<Input> inputs, std::vector<Output> outputs, std::vector<size_t> temporaries,
       std::vector<StepFields> steps, bool tiny, Shapes input_shapes, Shapes output_shapes, double operations,
       double bytes)
      : inputs(std::move(inputs)), outputs(std::move(outputs)), temporaries(std::move(temporaries)) {
    *program = {std::move(name), {}, tiny, std::move(input_shapes), std::move(output_shapes), operations, bytes};
    for (auto& [kernel, tasks, scratch, arguments, patches, kind, message] : steps) {
      program->steps.push_back({reinterpret_cast<Kernel>(kernel), tasks, scratch, arguments, patches, kind, message});
      may_fail |= !kind.empty();
    }
  }

  // Returns one tensor or a tuple of them; or None if another thread changed an input's layout meanwhile.
  nb::object run(nb::tuple arguments) {
    if (arguments.size() != inputs.size()) throw nb::type_error("a plan was given the wrong number of inputs");
    if (vm().full()) wait_for_room();
    Instruction instruction;
    instruction.program = program;
    instruction.operands.resize(inputs.size() + outputs.size() + temporaries.size());
    instruction.accesses.reserve(inputs.size() + outputs.size());
    int64_t* operand = instruction.operands.data();
    for (size_t index = 0; index < inputs.size(); ++index)
      if (Kind kind = std::get<Kind>(inputs[index]); kind < Kind::kRead)
        operand[index] = scalar_bits(kind, PyTuple_GET_ITEM(arguments.ptr(), index));

    // Finding the user's line would be a good part of a tiny op's time.
    if (may_fail || !vm().runs_unobserved(*program)) instruction.site = call_site();
    operand += inputs.size();
    nb::object results = nb::steal(PyTuple_New(outputs.size()));
    for (size_t index = 0; index < outputs.size(); ++index) {
      auto& [layout, bytes] = outputs[index];
      nb::object object = new_storage(allocate(bytes, program->name, layout), bytes);
      Storage* storage = nb::inst_ptr<Storage>(object);
      storage->site = instruction.site;
      *operand++ = reinterpret_cast<int64_t>(storage->block.data);
      instruction.accesses.emplace_back(storage->usage, Mode::kCreate);
      instruction.bytes += bytes;
      PyTuple_SET_ITEM(results.ptr(), index, new_tensor(object, layout).release().ptr());
    }
    bool shared = false;
    std::vector<std::shared_ptr<Usage>> shared_destinations;
    {
      Temporaries blocks;
      for (size_t bytes : temporaries) {
        blocks.push_back(allocate(bytes, program->name, nb::none()));
        *operand++ = reinterpret_cast<int64_t>(blocks.back().data);
      }
      // Allocation can release the GIL; from here to the submission nothing does.
      for (size_t index = 0; index < inputs.size(); ++index) {
        auto& [kind, layout, itemsize, span] = inputs[index];
        if (kind < Kind::kRead) continue;
        Handle* tensor = as_handle(PyTuple_GET_ITEM(arguments.ptr(), index));
        if (!tensor || tensor->layout != layout.ptr()) return nb::none();
        Storage& storage = nb::cast<Storage&>(nb::handle(tensor->storage ? tensor->storage : Py_None));
        int64_t start = tensor->offset * itemsize;
        if (span && (start < 0 || size_t(start + span) > storage.bytes))
          throw std::runtime_error(program->name + ": a tensor reaches outside its storage");
        instruction.operands[index] = reinterpret_cast<int64_t>(storage.block.data) + start;
        bool whole = kind == Kind::kOverwrite && size_t(span) == storage.bytes;
        instruction.accesses.emplace_back(storage.usage,
                                          kind == Kind::kRead ? Mode::kRead : whole ? Mode::kReplace : Mode::kUpdate);
        shared |= storage.shared();
        if (storage.shared() && kind != Kind::kRead) shared_destinations.push_back(storage.usage);
      }
      if (shared) refuse_if_stuck(UINT64_MAX, "an op on memory shared with NumPy must finish before it returns");
      vm().submit(std::move(instruction));
    }
    // Another library may touch shared memory as soon as this call returns.
    if (shared) wait_until({vm().submitted()[kCompute], 0});
    for (auto& usage : shared_destinations) raise_if(vm().claim_fault(*usage));
    return outputs.size() == 1 ? nb::borrow(PyTuple_GET_ITEM(results.ptr(), 0)) : results;
  }
};

}  // namespace

void bind_plan(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("ABSENT", Kind::kAbsent)
      .value("INTEGER", Kind::kInteger)
      .value("FLOAT", Kind::kFloat)
      .value("BOOL", Kind::kBool)
      .value("READ", Kind::kRead)
      .value("UPDATE", Kind::kUpdate)
      .value("OVERWRITE", Kind::kOverwrite);
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<std::string, std::vector<Input>, std::vector<Output>, std::vector<size_t>, std::vector<StepFields>,
                    bool, Shapes, Shapes, double, double>())
      .def("run", &Plan::run);
}

}  // namespace braidflow
