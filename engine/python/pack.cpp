// Lays small host arrays side by side. In Python, this loop costs more than the copy does.
#include "python/binding.h"
// Python.h comes first.
#include <algorithm>
#include <vector>

namespace asyncuda {
namespace {

// The last answer of `layout_of`, which holds for as long as the shape and dtype repeat.
struct Kind {
  Owned dtype{nullptr, Py_DecRef}, layout{nullptr, Py_DecRef};
  std::vector<Py_ssize_t> shape;
  std::int64_t block_bytes = 0;  // Zero if such arrays are not packed.

  void become(PyObject* array, const Buffer& view, Owned its_dtype, PyObject* layout_of) {
    const Py_ssize_t *first = view.shape, *last = first + view.ndim;
    if (its_dtype == dtype && std::equal(first, last, shape.begin(), shape.end())) return;
    dtype = std::move(its_dtype);
    shape.assign(first, last);
    layout = own(PyObject_CallFunctionObjArgs(layout_of, array, nullptr));
    block_bytes = layout.get() == Py_None
                      ? 0
                      : integer(own(PyObject_GetAttrString(layout.get(), "block_bytes")).get());
  }
};

}  // namespace

PyObject* pack(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 2 && PyList_Check(args[0]), "pack takes a list and a function");
    Owned positions = own(PyList_New(0)), layouts = own(PyList_New(0));
    Owned dtype_name = own(PyUnicode_InternFromString("dtype"));
    std::vector<PackedArray> table;
    long long payload = 0, span = 0;
    Kind kind;
    for (Py_ssize_t position = 0; position < PyList_Size(args[0]); ++position) {
      PyObject* array = PyList_GetItem(args[0], position);
      if (array == Py_None) continue;
      Buffer view(array);
      if (!view.is_flat()) continue;
      kind.become(array, view, own(PyObject_GetAttr(array, dtype_name.get())), args[1]);
      if (!kind.block_bytes) continue;
      table.push_back({reinterpret_cast<Address>(view.buf), view.len, kind.block_bytes});
      payload += view.len, span += kind.block_bytes;
      append(positions.get(), PyLong_FromSsize_t(position));
      append(layouts.get(), Py_NewRef(kind.layout.get()));
    }
    Owned bytes = own(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(table.data()),
                                                table.size() * sizeof(PackedArray)));
    return Py_BuildValue("(OOOLL)", positions.get(), layouts.get(), bytes.get(), payload, span);
  });
}

}  // namespace asyncuda
