// Wraps a public function, so that an error which leaves it can have its traceback shortened. A wrapper written in
// Python would add a frame of its own, and a tenth to the time of a tiny op.
#include "binding.h"

#include <structmember.h>

namespace braidflow {
namespace {

struct EntryPoint {
  PyObject_HEAD
  PyObject *function, *on_error, *attributes, *weak_references;
  vectorcallfunc call;
};

PyObject* call(PyObject* object, PyObject* const* arguments, size_t count, PyObject* names) {
  auto* self = reinterpret_cast<EntryPoint*>(object);
  PyObject* result = parked_at_exit([&] { return PyObject_Vectorcall(self->function, arguments, count, names); });
  if (result || PyErr_ExceptionMatches(PyExc_StopIteration)) return result;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyException_SetTraceback(error, traceback ? traceback : Py_None);
  // If shortening fails, as it does at the recursion limit, the error goes on as it is.
  Py_XDECREF(PyObject_CallOneArg(self->on_error, error));
  PyErr_Clear();
  Py_XDECREF(traceback);
  PyErr_Restore(type, error, PyException_GetTraceback(error));
  return nullptr;
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject *function, *on_error;
  if (!PyArg_ParseTuple(arguments, "OO", &function, &on_error)) return nullptr;
  auto* self = reinterpret_cast<EntryPoint*>(type->tp_alloc(type, 0));
  if (self) self->function = Py_NewRef(function), self->on_error = Py_NewRef(on_error), self->call = call;
  return reinterpret_cast<PyObject*>(self);
}

int traverse(EntryPoint* self, visitproc visit, void* arg) {
  for (PyObject* held : {reinterpret_cast<PyObject*>(Py_TYPE(self)), self->function, self->on_error, self->attributes})
    Py_VISIT(held);
  return 0;
}

void destroy(EntryPoint* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  if (self->weak_references) PyObject_ClearWeakRefs(reinterpret_cast<PyObject*>(self));
  for (PyObject* held : {self->function, self->on_error, self->attributes}) Py_XDECREF(held);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// What the wrapper lacks is the function's, so that `inspect` and `help` see a function.
PyObject* attribute(PyObject* self, PyObject* name) {
  PyObject* function = reinterpret_cast<EntryPoint*>(self)->function;
  if (PyUnicode_CompareWithASCIIString(name, "__class__") == 0) return Py_NewRef(Py_TYPE(function));
  PyObject* found = PyObject_GenericGetAttr(self, name);
  if (found || !PyErr_ExceptionMatches(PyExc_AttributeError)) return found;
  PyErr_Clear();
  return PyObject_GetAttr(function, name);
}

PyObject* represent(EntryPoint* self) { return PyObject_Repr(self->function); }

// Pickled and copied by name, as functions are.
PyObject* reduce(PyObject* self, PyObject*) { return PyObject_GetAttrString(self, "__qualname__"); }

PyMethodDef methods[] = {{"__reduce_ex__", reduce, METH_O}, {}};
PyMemberDef members[] = {{"__wrapped__", T_OBJECT, offsetof(EntryPoint, function), READONLY},
                         {"__dictoffset__", T_PYSSIZET, offsetof(EntryPoint, attributes), READONLY},
                         {"__weaklistoffset__", T_PYSSIZET, offsetof(EntryPoint, weak_references), READONLY},
                         {"__vectorcalloffset__", T_PYSSIZET, offsetof(EntryPoint, call), READONLY},
                         {}};

}  // namespace

void bind_entry_point(nb::module_& module) {
  PyType_Slot slots[] = {{Py_tp_new, (void*)create},         {Py_tp_dealloc, (void*)destroy},
                         {Py_tp_traverse, (void*)traverse},  {Py_tp_call, (void*)PyVectorcall_Call},
                         {Py_tp_descr_get, (void*)bind},     {Py_tp_getattro, (void*)attribute},
                         {Py_tp_repr, (void*)represent},     {Py_tp_methods, methods},
                         {Py_tp_members, members},           {}};
  PyType_Spec spec = {"braidflow._native.EntryPoint", sizeof(EntryPoint), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                          Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE,
                      slots};
  module.attr("EntryPoint") = nb::steal(PyType_FromSpec(&spec));
}

}  // namespace braidflow
