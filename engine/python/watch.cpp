// Checks that a captured model is as it was. In Python, this takes as long as a launch does.
#include "python/binding.h"

namespace asyncuda {
namespace {

bool still_holds(PyObject* holder, PyObject* key, PyObject* value) {
  if (key == Py_Ellipsis) return PyObject_Size(holder) == integer(value);
  // Asking the type for its flags is a call of its own, as is PyDict_GetItem's care for errors.
  if (PyDict_CheckExact(holder) || PyDict_Check(holder)) {
    if (PyDict_GetItemWithError(holder, key) == value) return true;
    PyErr_Clear();
    return false;
  }
  Owned now{PyLong_Check(key) ? PyObject_GetItem(holder, key) : PyObject_GetAttr(holder, key),
            Py_DecRef};
  if (!now) PyErr_Clear();
  return now.get() == value;
}

}  // namespace

PyObject* first_changed(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 2 && PyList_Check(args[0]), "first_changed takes a list and a start");
    for (Py_ssize_t i = integer(args[1]), end = PyList_Size(args[0]) / 3; i < end; ++i) {
      auto item = [&](int field) { return PyList_GetItem(args[0], 3 * i + field); };
      if (!still_holds(item(0), item(1), item(2))) return PyLong_FromSsize_t(i);
    }
    return PyLong_FromLong(-1);
  });
}

}  // namespace asyncuda
