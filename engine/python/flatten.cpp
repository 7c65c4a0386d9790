// Takes plain dicts, lists and tuples apart, and puts them together again. In Python, that costs
// more than a small copy does.
#include "python/binding.h"
// Python.h comes first.
#include <vector>

namespace asyncuda {
namespace {

constexpr int kMostDepth = 16;

bool is_scalar(PyObject* value) {
  return PyUnicode_CheckExact(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
         PyBool_Check(value) || value == Py_None || PyBytes_CheckExact(value);
}

// A container like `value`, with what `change` makes of each item. Null if that is null for any.
template <class Change>
Owned mapped(PyObject* value, Change change) {
  Owned none{nullptr, Py_DecRef};
  if (PyDict_CheckExact(value)) {
    Owned copy = own(PyDict_Copy(value));  // Python code may run meanwhile, and change `value`.
    PyObject *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(copy.get(), &at, &key, &item);) {
      Owned changed = change(key, item);
      if (!changed) return none;
      if (changed.get() != item && PyDict_SetItem(copy.get(), key, changed.get()) < 0)
        throw PythonError{};
    }
    return copy;
  }
  Owned copy = own(PySequence_List(value));
  for (Py_ssize_t at = 0; at < PyList_Size(copy.get()); ++at) {
    Owned changed = change(nullptr, PyList_GetItem(copy.get(), at));
    if (!changed) return none;
    PyList_SetItem(copy.get(), at, changed.release());
  }
  return PyTuple_CheckExact(value) ? own(PyList_AsTuple(copy.get())) : std::move(copy);
}

bool is_container(PyObject* value) {
  return PyDict_CheckExact(value) || PyList_CheckExact(value) || PyTuple_CheckExact(value);
}

class Words {
 public:
  void add(const void* object) { add(reinterpret_cast<Py_ssize_t>(object)); }
  void add(Py_ssize_t word) { words_.push_back(word); }
  Owned bytes() const {
    auto data = reinterpret_cast<const char*>(words_.data());
    return own(PyBytes_FromStringAndSize(data, words_.size() * sizeof(Py_ssize_t)));
  }

 private:
  std::vector<Py_ssize_t> words_;
};

struct Flattener {
  PyObject *numpy_type, *describe;
  bool is_written;
  Words signature = {}, form = {};
  Owned kinds = own(PyList_New(0)), addresses = own(PyList_New(0)), owners = own(PyList_New(0));

  Owned outline(PyObject* value, int depth) {
    if (is_scalar(value)) return form.add(value), own(Py_NewRef(value));
    if (!is_container(value)) {
      form.add(Py_Ellipsis);
      bool is_numpy = reinterpret_cast<PyObject*>(Py_TYPE(value)) == numpy_type;
      return {(is_numpy ? add_numpy(value) : add(value)) ? Py_NewRef(Py_Ellipsis) : nullptr,
              Py_DecRef};
    }
    if (depth == kMostDepth) return {nullptr, Py_DecRef};
    form.add(Py_TYPE(value));
    form.add(PyObject_Size(value));
    return mapped(value, [&](PyObject* key, PyObject* item) {
      if (key) form.add(key);
      return outline(item, depth + 1);
    });
  }

  bool add_numpy(PyObject* array) {
    static PyObject* const name = PyUnicode_InternFromString("dtype");
    Buffer view(array);
    if (!view.is_flat() || (is_written && view.readonly)) return false;
    signature.add(own(PyObject_GetAttr(array, name)).get());
    signature.add(Py_ssize_t{view.ndim});
    for (int axis = 0; axis < view.ndim; ++axis) signature.add(view.shape[axis]);
    append(kinds.get(), Py_NewRef(array));
    append(addresses.get(), PyLong_FromVoidPtr(view.buf));
    append(owners.get(), Py_NewRef(array));
    return true;
  }

  bool add(PyObject* leaf) {
    Owned described = own(PyObject_CallFunctionObjArgs(describe, leaf, nullptr));
    if (described.get() == Py_None) return false;
    Items items(described.get());
    signature.add(items[0]);
    append(kinds.get(), Py_NewRef(items[0]));
    append(addresses.get(), Py_NewRef(items[1]));
    append(owners.get(), Py_NewRef(items[2]));
    return true;
  }
};

Owned filled(PyObject* outline, const Items& arrays, Py_ssize_t& next) {
  if (outline == Py_Ellipsis) return own(Py_NewRef(arrays[next++]));
  if (!is_container(outline)) return own(Py_NewRef(outline));
  return mapped(outline, [&](PyObject*, PyObject* item) { return filled(item, arrays, next); });
}

}  // namespace

PyObject* flatten(PyObject*, PyObject* const* args, Py_ssize_t count) {
  PyObject* result = guarded([&] {
    require(count == 4, "flatten takes a value, NumPy's type, describe and is_written");
    Flattener flat{args[1], args[2], args[3] == Py_True};
    Owned outline = flat.outline(args[0], 0);
    if (!outline || !PyList_Size(flat.kinds.get())) Py_RETURN_NONE;
    return PyTuple_Pack(6, flat.signature.bytes().get(), flat.addresses.get(), flat.owners.get(),
                        outline.get(), flat.form.bytes().get(), flat.kinds.get());
  });
  if (result ||
      !(PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_ValueError)))
    return result;
  PyErr_Clear();
  Py_RETURN_NONE;
}

PyObject* fill(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 2, "fill takes an outline and arrays");
    Py_ssize_t next = 0;
    return filled(args[0], Items(args[1]), next).release();
  });
}

}  // namespace asyncuda
