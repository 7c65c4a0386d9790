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
    std::vector<Id> batch{token};
    if (!tokens.post_all(batch)) return;  // The loop has yet to take the earlier ones.
    std::lock_guard lock(wakeup_mutex);
    if (wakeup_fd >= 0) eventfd_write(wakeup_fd, 1);
  }
};

struct Exporter {
  PyObject ob_base;
  std::shared_ptr<Returns> returns;
};

// Ends with the last capsule that shares it.
struct Loan {
  std::shared_ptr<Returns> returns;
  Id token;
  Loan(std::shared_ptr<Returns> returns, Id token) : returns(std::move(returns)), token(token) {}
  ~Loan() { returns->give_back(token); }
};

template <class Managed>
struct Export {
  Managed managed;
  std::vector<std::int64_t> shape_and_strides;
  std::shared_ptr<Loan> loan;
};

std::int64_t integer_at(PyObject* tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple, index);
  if (!item) throw PythonError{};
  return integer(item);
}

// `format` holds the code, bits and lanes, then the shape, then the strides.
template <class Managed>
PyObject* make_capsule(const std::shared_ptr<Loan>& loan, Tensor tensor, PyObject* format) {
  auto made = std::make_unique<Export<Managed>>(Export<Managed>{{}, {}, loan});
  tensor.code = integer_at(format, 0);
  tensor.bits = integer_at(format, 1);
  tensor.lanes = integer_at(format, 2);
  std::vector<std::int64_t>& numbers = made->shape_and_strides;
  numbers.resize(PyTuple_Size(format) - 3);
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = integer_at(format, 3 + i);
  tensor.dimensions = numbers.size() / 2;
  tensor.shape = numbers.data();
  tensor.strides = numbers.data() + tensor.dimensions;
  made->managed.tensor = tensor;
  made->managed.context = made.get();
  made->managed.deleter = [](Managed* managed) {
    delete static_cast<Export<Managed>*>(managed->context);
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

PyObject* exporter_capsules(Exporter* self, PyObject* args) {
  unsigned long long token;
  int versioned;
  Tensor tensor{};
  PyObject *addresses, *formats;
  if (!PyArg_ParseTuple(args, "Kp(ii)O!O!", &token, &versioned, &tensor.device_type,
                        &tensor.device_id, &PyList_Type, &addresses, &PyList_Type, &formats)) {
    return nullptr;
  }
  return guarded([&] {
    require(PyList_Size(addresses) == PyList_Size(formats), "a format for each address");
    auto loan = std::make_shared<Loan>(self->returns, token);
    auto make = versioned ? make_capsule<Versioned> : make_capsule<Unversioned>;
    Owned capsules = own(PyList_New(0));
    for (Py_ssize_t i = 0; i < PyList_Size(addresses); ++i) {
      tensor.data = integer(PyList_GetItem(addresses, i));
      append(capsules.get(), make(loan, tensor, PyList_GetItem(formats, i)));
    }
    return capsules.release();
  });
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

PyMethodDef exporter_methods[] = {{"capsules", method(exporter_capsules), METH_VARARGS, nullptr},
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
