// Bell, the eventfd that wakes the loop, and Lease, a finalizer that only enqueues.
//
// Both are native because a finalizer can run on any thread and under any lock, and one written
// in Python swallows Ctrl-C. The GIL guards their state.
#include "python/binding.h"
// Python.h comes first.
#include <structmember.h>
#include <sys/eventfd.h>
#include <unistd.h>

namespace asyncuda {
namespace {

struct Bell {
  PyObject ob_base;
  int fd;  // Negative once closed.
  char listening;
};

struct Lease {
  PyObject ob_base;
  Bell* bell;
  PyObject *returns, *item;  // Null once given back.
  bool loud;
};

PyTypeObject* lease_type;

PyObject* bell_new(PyTypeObject* type, PyObject*, PyObject*) {
  Bell* bell = PyObject_New(Bell, type);
  if (!bell) return nullptr;
  bell->listening = false;
  bell->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (bell->fd >= 0) return &bell->ob_base;
  PyErr_SetFromErrno(PyExc_OSError);
  Py_DECREF(bell);
  return nullptr;
}

void shut(Bell* bell) {
  if (bell->fd >= 0) close(bell->fd);
  bell->fd = -1;
}

void bell_dealloc(Bell* bell) {
  shut(bell);
  free_instance(&bell->ob_base);
}

PyObject* bell_close(Bell* bell, PyObject*) {
  shut(bell);
  Py_RETURN_NONE;
}

PyObject* bell_ring(Bell* bell, PyObject*) {
  if (bell->fd >= 0) eventfd_write(bell->fd, 1);
  Py_RETURN_NONE;
}

PyObject* bell_silence(Bell* bell, PyObject*) {
  eventfd_t count;
  if (bell->fd >= 0) eventfd_read(bell->fd, &count);
  Py_RETURN_NONE;
}

PyObject* bell_lease(Bell* bell, PyObject* const* args, Py_ssize_t count) {
  return guarded([&]() -> PyObject* {
    require(count == 3 && PyList_CheckExact(args[1]), "lease takes item, returns and loud");
    Lease* lease = PyObject_New(Lease, lease_type);
    if (!lease) return nullptr;
    Py_INCREF(&bell->ob_base);
    lease->bell = bell;
    lease->item = Py_NewRef(args[0]);
    lease->returns = Py_NewRef(args[1]);
    lease->loud = args[2] == Py_True;
    return &lease->ob_base;
  });
}

void give_back(Lease* lease) {
  if (!lease->item) return;
  Bell* bell = lease->bell;
  if (bell->fd >= 0) {
    if (PyList_Append(lease->returns, lease->item) < 0) PyErr_WriteUnraisable(nullptr);
    if (lease->loud || bell->listening) eventfd_write(bell->fd, 1);
  }
  Py_CLEAR(lease->item);
  Py_CLEAR(lease->returns);
}

PyObject* lease_end(Lease* lease, PyObject*) {
  give_back(lease);
  Py_RETURN_NONE;
}

void lease_dealloc(Lease* lease) {
  give_back(lease);
  Py_DECREF(lease->bell);
  free_instance(&lease->ob_base);
}

PyMethodDef bell_methods[] = {{"close", method(bell_close), METH_NOARGS, nullptr},
                              {"ring", method(bell_ring), METH_NOARGS, nullptr},
                              {"silence", method(bell_silence), METH_NOARGS, nullptr},
                              {"lease", method(bell_lease), METH_FASTCALL, nullptr},
                              {}};
PyMemberDef bell_members[] = {{"fd", T_INT, offsetof(Bell, fd), READONLY, nullptr},
                              {"listening", T_BOOL, offsetof(Bell, listening), 0, nullptr},
                              {}};
PyType_Slot bell_slots[] = {{Py_tp_new, slot(bell_new)},
                            {Py_tp_dealloc, slot(bell_dealloc)},
                            {Py_tp_methods, bell_methods},
                            {Py_tp_members, bell_members},
                            {}};
PyType_Spec bell_spec = {"asyncuda._engine.Bell", sizeof(Bell), 0, Py_TPFLAGS_DEFAULT, bell_slots};

PyMethodDef lease_methods[] = {{"end", method(lease_end), METH_NOARGS, nullptr}, {}};
PyMemberDef lease_members[] = {{"item", T_OBJECT, offsetof(Lease, item), READONLY, nullptr}, {}};
PyType_Slot lease_slots[] = {{Py_tp_dealloc, slot(lease_dealloc)},
                             {Py_tp_methods, lease_methods},
                             {Py_tp_members, lease_members},
                             {}};
PyType_Spec lease_spec = {"asyncuda._engine.Lease", sizeof(Lease), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, lease_slots};

}  // namespace

bool add_bell_types(PyObject* module) {
  lease_type = add_type(module, lease_spec);
  return lease_type && add_type(module, bell_spec);
}

}  // namespace asyncuda
