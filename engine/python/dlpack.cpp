// DLPack capsules. Our deleters only enqueue: one may run on any thread, without the GIL, or after
// the interpreter is gone.
#include "python/binding.h"
// Python.h comes first.
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/mailbox.h"

namespace asyncuda {
namespace {

struct Tensor {
  Address data;
  std::int32_t device_type, device_id, dimensions;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  Tensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr std::uint64_t kReadOnly = 1, kIsCopied = 2;
  std::uint32_t major = 1, minor = 0;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

struct Returns {
  Mailbox<Id> tokens;
  std::mutex wakeup_mutex;
  int wakeup_fd = -1;
  pid_t owner = getpid();

  void give_back(Id token) {
    if (getpid() != owner) return;  // In a forked child, these locks may be held for ever.
    tokens.post(token);
    std::lock_guard lock(wakeup_mutex);
    if (wakeup_fd >= 0) eventfd_write(wakeup_fd, 1);
  }
};

struct Exporter {
  PyObject ob_base;
  std::shared_ptr<Returns> returns;
};

template <class Managed>
struct Export {
  Managed managed;
  std::vector<std::int64_t> shape, strides;
  std::shared_ptr<Returns> returns;
  Id token;
};

template <class Managed>
PyObject* make_capsule(Exporter* self, Id token, Tensor tensor, PyObject* shape,
                       PyObject* strides) {
  auto made = std::make_unique<Export<Managed>>(Export<Managed>{{}, {}, {}, self->returns, token});
  for (Py_ssize_t i = 0; i < PyTuple_Size(shape); ++i) {
    require(i < PyTuple_Size(strides), "strides");
    made->shape.push_back(integer(PyTuple_GetItem(shape, i)));
    made->strides.push_back(integer(PyTuple_GetItem(strides, i)));
  }
  tensor.dimensions = made->shape.size();
  tensor.shape = made->shape.data();
  tensor.strides = made->strides.data();
  made->managed.tensor = tensor;
  made->managed.context = made.get();
  made->managed.deleter = [](Managed* managed) {
    std::unique_ptr<Export<Managed>> ended(static_cast<Export<Managed>*>(managed->context));
    ended->returns->give_back(ended->token);
  };
  // A consumer renames the capsule, and then calls the deleter itself.
  PyObject* capsule = PyCapsule_New(&made->managed, Managed::kName, [](PyObject* dying) {
    if (!PyCapsule_IsValid(dying, Managed::kName)) return;
    auto managed = static_cast<Managed*>(PyCapsule_GetPointer(dying, Managed::kName));
    managed->deleter(managed);
  });
  if (capsule) made.release();
  return capsule;
}

PyObject* exporter_new(PyTypeObject* type, PyObject* args, PyObject*) {
  int wakeup_fd;
  if (!PyArg_ParseTuple(args, "i", &wakeup_fd)) return nullptr;
  return guarded([&]() -> PyObject* {
    auto returns = std::make_shared<Returns>();
    returns->wakeup_fd = wakeup_fd;
    Exporter* self = PyObject_New(Exporter, type);
    if (!self) return nullptr;
    new (&self->returns) std::shared_ptr<Returns>(std::move(returns));
    return &self->ob_base;
  });
}

PyObject* exporter_detach(Exporter* self, PyObject*) {
  std::lock_guard lock(self->returns->wakeup_mutex);
  self->returns->wakeup_fd = -1;
  Py_RETURN_NONE;
}

void exporter_dealloc(Exporter* self) {
  if (self->returns->owner == getpid()) Py_DECREF(exporter_detach(self, nullptr));
  self->returns.~shared_ptr();
  free_instance(&self->ob_base);
}

PyObject* exporter_capsule(Exporter* self, PyObject* args) {
  unsigned long long token, data;
  int versioned;
  Tensor tensor{};
  PyObject *shape, *strides;
  if (!PyArg_ParseTuple(args, "KpK(ii)(bbH)O!O!", &token, &versioned, &data, &tensor.device_type,
                        &tensor.device_id, &tensor.code, &tensor.bits, &tensor.lanes, &PyTuple_Type,
                        &shape, &PyTuple_Type, &strides)) {
    return nullptr;
  }
  tensor.data = data;
  auto make = versioned ? make_capsule<Versioned> : make_capsule<Unversioned>;
  return guarded([&] { return make(self, token, tensor, shape, strides); });
}

PyObject* exporter_take(Exporter* self, PyObject* list) {
  return guarded([&] {
    std::vector<Id> tokens;
    self->returns->tokens.take(tokens);
    for (Id token : tokens) append(list, PyLong_FromUnsignedLongLong(token));
    Py_RETURN_NONE;
  });
}

PyObject* exporter_wait(Exporter* self, PyObject*) {
  PyThreadState* state = PyEval_SaveThread();
  self->returns->tokens.sleep();
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyObject* tuple_of(const std::int64_t* values, int count) {
  if (!values && count) Py_RETURN_NONE;
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i)
    PyTuple_SetItem(tuple, i, PyLong_FromLongLong(values[i]));
  return tuple;
}

PyMethodDef exporter_methods[] = {{"capsule", method(exporter_capsule), METH_VARARGS, nullptr},
                                  {"take", method(exporter_take), METH_O, nullptr},
                                  {"wait", method(exporter_wait), METH_NOARGS, nullptr},
                                  {"detach", method(exporter_detach), METH_NOARGS, nullptr},
                                  {}};
PyType_Slot exporter_slots[] = {{Py_tp_new, slot(exporter_new)},
                                {Py_tp_dealloc, slot(exporter_dealloc)},
                                {Py_tp_methods, exporter_methods},
                                {}};
PyType_Spec exporter_spec = {"asyncuda._engine.Exporter", sizeof(Exporter), 0, Py_TPFLAGS_DEFAULT,
                             exporter_slots};

}  // namespace

// The capsule is left unconsumed, so its own destructor ends the loan.
PyObject* read_capsule(PyObject*, PyObject* capsule) {
  const Tensor* tensor = nullptr;
  bool read_only = false;
  if (PyCapsule_IsValid(capsule, Versioned::kName)) {
    auto managed = static_cast<Versioned*>(PyCapsule_GetPointer(capsule, Versioned::kName));
    if (managed->major == 1) tensor = &managed->tensor;
    read_only = tensor && (managed->flags & (Versioned::kReadOnly | Versioned::kIsCopied));
  } else if (PyCapsule_IsValid(capsule, Unversioned::kName)) {
    tensor = &static_cast<Unversioned*>(PyCapsule_GetPointer(capsule, Unversioned::kName))->tensor;
  }
  if (!tensor) return PyErr_Format(PyExc_TypeError, "%R is not a fresh DLPack 1 capsule", capsule);
  unsigned long long data = tensor->data + tensor->byte_offset;
  return Py_BuildValue("(K(iii)NNO)", data, tensor->code, tensor->bits, tensor->lanes,
                       tuple_of(tensor->shape, tensor->dimensions),
                       tuple_of(tensor->strides, tensor->dimensions),
                       read_only ? Py_True : Py_False);
}

bool add_exporter_type(PyObject* module) { return add_type(module, exporter_spec); }

}  // namespace asyncuda
