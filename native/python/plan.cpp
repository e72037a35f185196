// A plan is an op compiled for one set of layouts. Calling it allocates the outputs and submits one instruction.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "binding.h"

namespace braidflow {
namespace {

enum class Kind { kAbsent, kInteger, kFloat, kBool, kRead, kUpdate, kOverwrite };

// Kind; for a tensor also its layout, item size, and the bytes that it spans.
using Input = std::tuple<Kind, nb::object, int64_t, int64_t>;
using Shapes = std::vector<std::vector<int64_t>>;
using Output = std::pair<nb::object, size_t>;
using StepFields = std::tuple<uintptr_t, int64_t, size_t, std::vector<int64_t>, std::vector<std::pair<int, int>>,
                              std::vector<Failure>>;
using TouchFields = std::tuple<int, int64_t, int64_t, bool, bool>;
// Name, site, count of steps, input and output shapes, operations, bytes.
using PartFields = std::tuple<std::string, Site, size_t, Shapes, Shapes, double, double>;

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
    for (Block block : *this)
      allocator().release({block.data, block.size, own_threads ? block.last_use : vm().submitted()[kCompute]});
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
    for (auto& [kernel, tasks, scratch, arguments, patches, failures] : steps) {
      program->steps.push_back({reinterpret_cast<Kernel>(kernel), tasks, scratch, arguments, patches, failures});
      may_fail |= !failures.empty();
    }
  }

  void divide(std::vector<PartFields> parts) {
    auto step = program->steps.begin();
    for (auto& [name, site, count, input_shapes, output_shapes, operations, bytes] : parts) {
      Program part{name, {step, step + count}, false, input_shapes, output_shapes, operations, bytes};
      program->parts.emplace_back(std::make_shared<Program>(std::move(part)), site);
      step += count;
    }
  }

  void end_in_sweep(int64_t count, int64_t run, int run_word, int streams_word, std::vector<TouchFields> touches) {
    Sweep& sweep = program->steps.back().sweep.emplace(Sweep{count, run, run_word, streams_word, {}});
    for (auto [operand, start, bytes, in_step, writes] : touches)
      sweep.touches.push_back({operand, start, bytes, in_step, writes});
  }

  // A graph is compiled on the assumption that what it writes is no other input's memory.
  bool writes_overlap(const Instruction& instruction) const {
    std::vector<std::tuple<int64_t, int64_t, bool>> extents;
    extents.reserve(inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index)
      if (auto& [kind, layout, itemsize, span] = inputs[index]; kind >= Kind::kRead && span)
        extents.emplace_back(instruction.operands[index], instruction.operands[index] + span, kind != Kind::kRead);
    std::sort(extents.begin(), extents.end());
    int64_t used_end = 0, written_end = 0;
    for (auto [start, end, writes] : extents) {
      if (start < (writes ? used_end : written_end)) return true;
      used_end = std::max(used_end, end);
      if (writes) written_end = std::max(written_end, end);
    }
    return false;
  }

  void submit(Instruction&& instruction) const {
    if (program->parts.empty() || !vm().observed()) return void(vm().submit(std::move(instruction)));
    for (auto& [part, site] : program->parts) {
      Instruction piece = instruction;
      piece.program = part;
      piece.site = site;
      instruction.bytes = 0;
      vm().submit(std::move(piece));
    }
  }

  // It waits only for the queued work that touches its own memory. Other threads may do the same at once.
  void run_here(const Instruction& instruction, const Temporaries& blocks) const {
    for (auto& [usage, mode] : instruction.accesses) {
      wait_until(mode == Mode::kRead ? Clock(usage->written) : Clock(usage->used));
      raise_if(vm().claim_fault(*usage));
    }
    for (Block block : blocks) wait_until({std::min(block.last_use, vm().submitted()[kCompute]), 0});
    std::shared_ptr<Fault> fault;
    size_t step = 0;
    auto run_briefly = [&] {
      auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
      for (; step < program->steps.size(); ++step) {
        if (std::chrono::steady_clock::now() > deadline) return false;
        if ((fault = run_step(instruction, step, own_threads)) && fault->kind != kWatchKind) return true;
      }
      return !(fault = nullptr);
    };
    while (!without_gil(run_briefly))
      if (PyErr_CheckSignals()) throw nb::python_error();
    raise_if(fault);
  }

  // Returns one tensor or a tuple of them; or None if an input has another layout, or a graph's inputs overlap.
  nb::object run(nb::tuple arguments) {
    if (arguments.size() != inputs.size()) throw nb::type_error("a plan was given the wrong number of inputs");
    if (!own_threads && vm().full()) wait_for_room();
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
        nb::handle memory(tensor->storage ? tensor->storage : Py_None);
        // A tensor left over from a trace has no storage, and says so when asked.
        if (static PyObject* type = nb::type<Storage>().ptr(); memory.type().ptr() != type) memory.attr("wait")(false);
        Storage& storage = nb::cast<Storage&>(memory);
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
      if (!program->parts.empty() && writes_overlap(instruction)) return nb::none();
      if (own_threads) {
        run_here(instruction, blocks);
        shared = false;
      } else {
        if (shared) refuse_if_stuck(UINT64_MAX, "an op on memory shared with NumPy must finish before it returns");
        submit(std::move(instruction));
      }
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
  module.def("swap_own_threads", [](int count) { return std::exchange(own_threads, count); });
  nb::class_<Plan>(module, "Plan")
      .def(nb::init<std::string, std::vector<Input>, std::vector<Output>, std::vector<size_t>, std::vector<StepFields>,
                    bool, Shapes, Shapes, double, double>())
      .def("divide", &Plan::divide)
      .def("end_in_sweep", &Plan::end_in_sweep)
      .def("run", &Plan::run);
}

}  // namespace braidflow
