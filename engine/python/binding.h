// What the files that speak to Python share.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <memory>
#include <new>

#include "base/operation.h"
#include "base/settings.h"

namespace asyncuda {

// Thrown with a Python exception already set.
struct PythonError {};

template <class Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

inline void require(bool condition, const char* what) {
  if (condition) return;
  PyErr_Format(PyExc_ValueError, "the engine was given a bad record: %s", what);
  throw PythonError{};
}

inline std::int64_t integer(PyObject* object) {
  long long value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;

inline Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return {object, Py_DecRef};
}

inline void append(PyObject* list, PyObject* new_item) {
  bool added = new_item && PyList_Append(list, new_item) == 0;
  Py_XDECREF(new_item);
  if (!added) throw PythonError{};
}

// A tuple or a list.
class Items {
 public:
  explicit Items(PyObject* object) : object_(object), is_tuple_(PyTuple_Check(object)) {
    size_ = is_tuple_ ? PyTuple_Size(object) : PyList_Size(object);
    if (size_ < 0) throw PythonError{};
  }
  Py_ssize_t size() const { return size_; }
  PyObject* operator[](Py_ssize_t i) const {
    require(i < size_, "too few items");
    return is_tuple_ ? PyTuple_GetItem(object_, i) : PyList_GetItem(object_, i);
  }

 private:
  PyObject* object_;
  bool is_tuple_;
  Py_ssize_t size_;
};

// A buffer view that asks for no format, so that it works for datetimes and bfloat16 too.
struct Buffer : Py_buffer {
  explicit Buffer(PyObject* object) {
    if (PyObject_GetBuffer(object, this, PyBUF_STRIDES) < 0) throw PythonError{};
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }
  bool is_flat() const { return PyBuffer_IsContiguous(this, 'C'); }
};

template <class Function>
PyCFunction method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

template <class Function>
void* slot(Function* function) {
  return reinterpret_cast<void*>(function);
}

// The end of every tp_dealloc of a heap type.
inline void free_instance(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

// Returns a reference that is kept for the life of the process, or null.
inline PyTypeObject* add_type(PyObject* module, PyType_Spec& spec) {
  auto type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, type) == 0 ? type : nullptr;
}

// records.cpp
std::unique_ptr<Operation> read_operation(PyObject* const* args, Py_ssize_t count,
                                          std::int64_t slot_bytes);
Settings read_settings(PyObject* keywords);

// constants.cpp
bool add_constants(PyObject* module);

// flatten.cpp
PyObject* flatten(PyObject* module, PyObject* const* args, Py_ssize_t count);
PyObject* fill(PyObject* module, PyObject* const* args, Py_ssize_t count);

// queue.cpp
PyObject* queue_copies(const Settings& settings, PyObject* const* args, Py_ssize_t count);

// dlpack.cpp
PyObject* read_capsule(PyObject* module, PyObject* capsule);
bool add_exporter_type(PyObject* module);

// numpy_hook.cpp
bool add_numpy_hook(PyObject* module);

// watch.cpp
PyObject* first_changed(PyObject* module, PyObject* const* args, Py_ssize_t count);

// wakeup.cpp
bool add_wakeup_types(PyObject* module);

}  // namespace asyncuda
