#include "binding.h"

#include <structmember.h>

namespace braidflow {

PyTypeObject* handle_type;

namespace {

constexpr PyObject* Handle::*kReferences[] = {&Handle::storage, &Handle::layout,  &Handle::base, &Handle::derivation,
                                              &Handle::node,    &Handle::counter, &Handle::grad};

PyObject* create(PyTypeObject* type, PyObject*, PyObject*) {
  auto* self = reinterpret_cast<Handle*>(type->tp_alloc(type, 0));
  if (self)
    for (auto field : kReferences) self->*field = Py_NewRef(Py_None);
  return reinterpret_cast<PyObject*>(self);
}

int traverse(Handle* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  for (auto field : kReferences) Py_VISIT(self->*field);
  return 0;
}

int clear(Handle* self) {
  for (auto field : kReferences) Py_CLEAR(self->*field);
  return 0;
}

void destroy(Handle* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  clear(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyMemberDef members[] = {{"_storage", T_OBJECT_EX, offsetof(Handle, storage)},
                         {"_layout", T_OBJECT_EX, offsetof(Handle, layout)},
                         {"_base", T_OBJECT_EX, offsetof(Handle, base)},
                         {"_derivation", T_OBJECT_EX, offsetof(Handle, derivation)},
                         {"_node", T_OBJECT_EX, offsetof(Handle, node)},
                         {"_counter", T_OBJECT_EX, offsetof(Handle, counter)},
                         {"_grad", T_OBJECT_EX, offsetof(Handle, grad)},
                         {"_offset", T_LONGLONG, offsetof(Handle, offset)},
                         {"_logical_offset", T_LONGLONG, offsetof(Handle, logical_offset)},
                         {"_output_index", T_LONGLONG, offsetof(Handle, output_index)},
                         {"_requires_grad", T_BOOL, offsetof(Handle, requires_grad)},
                         {}};

// Each tensor's layout, each other input's type, then the attributes.
nb::object launch_key(nb::tuple inputs, nb::tuple attributes) {
  nb::object key = nb::steal(PyTuple_New(inputs.size() + attributes.size()));
  size_t position = 0;
  for (nb::handle input : inputs) {
    Handle* tensor = as_handle(input.ptr());
    PyTuple_SET_ITEM(key.ptr(), position++, Py_NewRef(tensor && tensor->layout ? tensor->layout : input.type().ptr()));
  }
  for (nb::handle attribute : attributes) PyTuple_SET_ITEM(key.ptr(), position++, attribute.inc_ref().ptr());
  return key;
}

// A view counts through its base, which an in-place op may have given a history since.
bool may_require_grad(nb::tuple inputs) {
  for (nb::handle input : inputs) {
    Handle* tensor = as_handle(input.ptr());
    if (!tensor) continue;
    Handle* base = tensor->base ? as_handle(tensor->base) : nullptr;
    if (tensor->requires_grad || (base && base->requires_grad)) return true;
  }
  return false;
}

// No other tensor or library can reach this tensor's memory.
bool owns_storage(nb::handle object) {
  Handle* tensor = as_handle(object.ptr());
  if (!tensor || !tensor->storage || !nb::isinstance<Storage>(tensor->storage)) return false;
  Storage* storage = nb::inst_ptr<Storage>(tensor->storage);
  return Py_REFCNT(tensor->storage) == 1 && !storage->shared() && !storage->pinned;
}

}  // namespace

nb::object new_tensor(nb::handle storage, nb::handle layout, int64_t offset, int64_t logical_offset) {
  nb::object object = nb::steal(create(reinterpret_cast<PyTypeObject*>(hooks.tensor_type), nullptr, nullptr));
  if (!object.is_valid()) throw nb::python_error();
  auto* self = reinterpret_cast<Handle*>(object.ptr());
  Py_SETREF(self->storage, storage.inc_ref().ptr());
  Py_SETREF(self->layout, layout.inc_ref().ptr());
  self->offset = offset;
  self->logical_offset = logical_offset;
  return object;
}

void bind_handle(nb::module_& module) {
  PyType_Slot slots[] = {{Py_tp_new, (void*)create},   {Py_tp_dealloc, (void*)destroy}, {Py_tp_traverse, (void*)traverse},
                         {Py_tp_clear, (void*)clear}, {Py_tp_members, members},        {}};
  PyType_Spec spec = {"braidflow._native.Handle", sizeof(Handle), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
  handle_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  module.attr("Handle") = nb::handle(reinterpret_cast<PyObject*>(handle_type));
  module.def("new_tensor", new_tensor, nb::arg("storage").none(), nb::arg("layout"), nb::arg("offset") = 0,
             nb::arg("logical_offset") = 0);
  module.def("launch_key", launch_key);
  module.def("may_require_grad", may_require_grad);
  module.def("owns_storage", owns_storage);
  // The list holds the only reference to this tensor, and the tensor the only one to its memory.
  module.def("is_disposable", [](nb::list tensors, size_t index) {
    PyObject* tensor = PyList_GetItem(tensors.ptr(), index);
    if (!tensor) throw nb::python_error();
    return Py_REFCNT(tensor) == 1 && owns_storage(tensor);
  });
}

}  // namespace braidflow
