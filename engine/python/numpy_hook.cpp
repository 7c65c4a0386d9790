// NumPy's allocator hook: handlers that lend from a heap, and NumpyHeap, the loop's side of it.
#include "python/binding.h"
// Python.h comes first.
#include <fcntl.h>
#include <pthread.h>

#include <algorithm>

#include "python/numpy_heap.h"

namespace asyncuda {
namespace {

using namespace numpy_hook;

// NumPy's PyDataMem_Handler, version 1, and the places of its functions in NumPy's C API.
struct NumpyHandler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*malloc)(void* context, Size size);
  void* (*calloc)(void* context, Size count, Size item_size);
  void* (*realloc)(void* context, void* memory, Size size);
  void (*free)(void* context, void* memory, Size size);
};
constexpr int kSetHandler = 304, kGetHandler = 305;
constexpr char kCapsuleName[] = "mem_handler";

// One for each block. Every array that is made under it keeps its capsule alive.
struct Handler {
  NumpyHandler numpy;
  std::shared_ptr<Heap> heap;
  Owned fallback_capsule;
  const NumpyHandler& fallback;  // Makes the ordinary arrays.
  std::atomic<bool> has_ended{false};

  void* lend(Size size, bool zeroed) { return has_ended ? nullptr : heap->lend(size, zeroed); }
};

void* handler_malloc(void* context, Size size) {
  auto& self = *static_cast<Handler*>(context);
  void* lent = self.lend(size, false);
  return lent ? lent : self.fallback.malloc(self.fallback.context, size);
}

void* handler_calloc(void* context, Size count, Size item_size) {
  auto& self = *static_cast<Handler*>(context);
  Size size;
  void* lent = __builtin_mul_overflow(count, item_size, &size) ? nullptr : self.lend(size, true);
  return lent ? lent : self.fallback.calloc(self.fallback.context, count, item_size);
}

void* handler_realloc(void* context, void* memory, Size size) {
  auto& self = *static_cast<Handler*>(context);
  Size held = self.heap->size_of(memory);
  if (!held) return self.fallback.realloc(self.fallback.context, memory, size);
  if (size <= held && buffer_size(size) == held) return memory;
  // NumPy takes tiny blocks from a cache that needs the GIL, which this call may not have.
  void* moved = handler_malloc(context, std::max(size, kSmallestPage));
  if (!moved) return nullptr;
  std::memcpy(moved, memory, std::min(size, held));
  self.heap->take_back(memory);
  return moved;
}

void handler_free(void* context, void* memory, Size size) {
  auto& self = *static_cast<Handler*>(context);
  if (self.heap->size_of(memory)) return self.heap->take_back(memory);
  self.fallback.free(self.fallback.context, memory, size);
}

NumpyHandler& handler_in(PyObject* capsule) {
  void* handler = PyCapsule_GetPointer(capsule, kCapsuleName);
  if (!handler) throw PythonError{};
  return *static_cast<NumpyHandler*>(handler);
}

// Returns null for another library's handler.
Handler* ours_in(PyObject* capsule) {
  NumpyHandler& handler = handler_in(capsule);
  return handler.malloc == handler_malloc ? static_cast<Handler*>(handler.context) : nullptr;
}

template <class Function>
Function* numpy_function(int place) {
  Owned module = own(PyImport_ImportModule("numpy._core._multiarray_umath"));
  Owned capsule = own(PyObject_GetAttrString(module.get(), "_ARRAY_API"));
  auto table = static_cast<void**>(PyCapsule_GetPointer(capsule.get(), nullptr));
  if (!table) throw PythonError{};
  return reinterpret_cast<Function*>(table[place]);
}

Owned current_handler() { return own(numpy_function<PyObject*()>(kGetHandler)()); }

struct HeapObject {
  PyObject ob_base;
  std::shared_ptr<Heap> heap;
};

PyObject* heap_new(PyTypeObject* type, PyObject* args, PyObject*) {
  int wakeup_fd;
  unsigned long long most_kept;
  if (!PyArg_ParseTuple(args, "iK", &wakeup_fd, &most_kept)) return nullptr;
  wakeup_fd = fcntl(wakeup_fd, F_DUPFD_CLOEXEC, 0);
  if (wakeup_fd < 0) return PyErr_SetFromErrno(PyExc_OSError);
  return guarded([&]() -> PyObject* {
    auto heap = std::make_shared<Heap>(wakeup_fd, most_kept);
    HeapObject* self = PyObject_New(HeapObject, type);
    if (!self) return nullptr;
    new (&self->heap) std::shared_ptr<Heap>(std::move(heap));
    return &self->ob_base;
  });
}

void heap_dealloc(HeapObject* self) {
  self->heap.~shared_ptr();
  free_instance(&self->ob_base);
}

PyObject* heap_handler(HeapObject* self, PyObject*) {
  return guarded([&] {
    Owned fallback = current_handler();
    // Tasks inherit handlers that have ended. Skip them, or a chain could grow without bound.
    for (Handler* outer; (outer = ours_in(fallback.get())) && outer->has_ended;) {
      fallback = own(Py_NewRef(outer->fallback_capsule.get()));
    }
    const NumpyHandler& ordinary = handler_in(fallback.get());
    std::unique_ptr<Handler> handler(new Handler{
        {"asyncuda", 1, nullptr, handler_malloc, handler_calloc, handler_realloc, handler_free},
        self->heap,
        std::move(fallback),
        ordinary});
    handler->numpy.context = handler.get();
    PyObject* capsule = PyCapsule_New(&handler->numpy, kCapsuleName,
                                      [](PyObject* dying) { delete ours_in(dying); });
    if (capsule) handler.release();
    return capsule;
  });
}

Heap::Name read_name(PyObject* tuple) {
  unsigned long long start, size, serial;
  if (!PyArg_ParseTuple(tuple, "KKK", &start, &size, &serial)) throw PythonError{};
  return {reinterpret_cast<char*>(start), size, serial};
}

void append_names(PyObject* list, const std::vector<Heap::Name>& names) {
  for (Heap::Name name : names) {
    unsigned long long size = name.size, serial = name.serial;
    append(list, Py_BuildValue("(NKK)", PyLong_FromVoidPtr(name.start), size, serial));
  }
}

PyObject* heap_take_new(HeapObject* self, PyObject* list) {
  return guarded([&] {
    std::vector<Heap::Name> names;
    bool has_news = self->heap->take_new(names);
    append_names(list, names);
    return PyBool_FromLong(has_news);
  });
}

PyObject* heap_idle(HeapObject* self, PyObject*) {
  return guarded([&] {
    Owned list = own(PyList_New(0));
    append_names(list.get(), self->heap->names(true));
    return list.release();
  });
}

PyObject* heap_withdraw(HeapObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 2, "withdraw takes name and even_if_lent");
    return PyBool_FromLong(self->heap->withdraw(read_name(args[0]), args[1] == Py_True));
  });
}

PyObject* disown_all(Heap& heap, const std::vector<Heap::Name>& names) {
  PyThreadState* state = PyEval_SaveThread();
  for (Heap::Name name : names) heap.disown(name);
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyObject* heap_disown(HeapObject* self, PyObject* name) {
  return guarded([&] { return disown_all(*self->heap, {read_name(name)}); });
}

PyObject* heap_close(HeapObject* self, PyObject*) {
  self->heap->stop();
  return guarded([&] { return disown_all(*self->heap, self->heap->names(false)); });
}

PyObject* heap_stop(HeapObject* self, PyObject*) {
  self->heap->stop();
  Py_RETURN_NONE;
}

PyObject* heap_allow(HeapObject* self, PyObject* bytes) {
  return guarded([&] {
    self->heap->allow(std::max<std::int64_t>(integer(bytes), 0));
    Py_RETURN_NONE;
  });
}

PyObject* heap_in_use(HeapObject* self, PyObject*) {
  return PyLong_FromSize_t(self->heap->in_use());
}

PyObject* get_handler(PyObject*, PyObject*) {
  return guarded([] { return current_handler().release(); });
}

PyObject* set_handler(PyObject*, PyObject* capsule) {
  return guarded([&] {
    handler_in(capsule);  // Older NumPy does not check it.
    own(numpy_function<PyObject*(PyObject*)>(kSetHandler)(capsule));
    Py_RETURN_NONE;
  });
}

PyObject* end_handler(PyObject*, PyObject* capsule) {
  return guarded([&] {
    if (Handler* handler = ours_in(capsule)) handler->has_ended = true;
    Py_RETURN_NONE;
  });
}

PyMethodDef heap_methods[] = {{"handler", method(heap_handler), METH_NOARGS, nullptr},
                              {"take_new", method(heap_take_new), METH_O, nullptr},
                              {"idle", method(heap_idle), METH_NOARGS, nullptr},
                              {"in_use", method(heap_in_use), METH_NOARGS, nullptr},
                              {"allow", method(heap_allow), METH_O, nullptr},
                              {"withdraw", method(heap_withdraw), METH_FASTCALL, nullptr},
                              {"disown", method(heap_disown), METH_O, nullptr},
                              {"stop", method(heap_stop), METH_NOARGS, nullptr},
                              {"close", method(heap_close), METH_NOARGS, nullptr},
                              {}};
PyType_Slot heap_slots[] = {{Py_tp_new, slot(heap_new)},
                            {Py_tp_dealloc, slot(heap_dealloc)},
                            {Py_tp_methods, heap_methods},
                            {}};
PyType_Spec heap_spec = {"asyncuda._engine.NumpyHeap", sizeof(HeapObject), 0, Py_TPFLAGS_DEFAULT,
                         heap_slots};

PyMethodDef functions[] = {{"get_numpy_handler", get_handler, METH_NOARGS, nullptr},
                           {"set_numpy_handler", set_handler, METH_O, nullptr},
                           {"end_numpy_handler", end_handler, METH_O, nullptr},
                           {}};

}  // namespace

bool add_numpy_hook(PyObject* module) {
  auto unlock = [] { heaps_mutex.unlock(); };
  static const int error = pthread_atfork([] { heaps_mutex.lock(); }, unlock, unlock);
  if (error) return PyErr_NoMemory();
  return add_type(module, heap_spec) && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace asyncuda
