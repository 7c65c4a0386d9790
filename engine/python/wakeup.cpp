// WakeupFd, the eventfd that wakes the loop, and Lease, a finalizer that only enqueues.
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

struct WakeupFd {
  PyObject ob_base;
  int fd;  // Negative once closed.
  char listening;
};

struct Lease {
  PyObject ob_base;
  WakeupFd* wakeup_fd;
  PyObject *returns, *item;  // Null once given back.
  bool wakes_loop;
};

PyTypeObject* lease_type;

PyObject* wakeup_new(PyTypeObject* type, PyObject*, PyObject*) {
  WakeupFd* wakeup_fd = PyObject_New(WakeupFd, type);
  if (!wakeup_fd) return nullptr;
  wakeup_fd->listening = false;
  wakeup_fd->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wakeup_fd->fd >= 0) return &wakeup_fd->ob_base;
  PyErr_SetFromErrno(PyExc_OSError);
  Py_DECREF(wakeup_fd);
  return nullptr;
}

void shut(WakeupFd* wakeup_fd) {
  if (wakeup_fd->fd >= 0) close(wakeup_fd->fd);
  wakeup_fd->fd = -1;
}

void wakeup_dealloc(WakeupFd* wakeup_fd) {
  shut(wakeup_fd);
  free_instance(&wakeup_fd->ob_base);
}

PyObject* wakeup_close(WakeupFd* wakeup_fd, PyObject*) {
  shut(wakeup_fd);
  Py_RETURN_NONE;
}

PyObject* wakeup_signal(WakeupFd* wakeup_fd, PyObject*) {
  if (wakeup_fd->fd >= 0) eventfd_write(wakeup_fd->fd, 1);
  Py_RETURN_NONE;
}

PyObject* wakeup_clear(WakeupFd* wakeup_fd, PyObject*) {
  eventfd_t count;
  if (wakeup_fd->fd >= 0) eventfd_read(wakeup_fd->fd, &count);
  Py_RETURN_NONE;
}

PyObject* wakeup_lease(WakeupFd* wakeup_fd, PyObject* const* args, Py_ssize_t count) {
  return guarded([&]() -> PyObject* {
    require(count == 3 && PyList_CheckExact(args[1]), "lease takes item, returns and wakes_loop");
    Lease* lease = PyObject_New(Lease, lease_type);
    if (!lease) return nullptr;
    Py_INCREF(&wakeup_fd->ob_base);
    lease->wakeup_fd = wakeup_fd;
    lease->item = Py_NewRef(args[0]);
    lease->returns = Py_NewRef(args[1]);
    lease->wakes_loop = args[2] == Py_True;
    return &lease->ob_base;
  });
}

void give_back(Lease* lease) {
  if (!lease->item) return;
  WakeupFd* wakeup_fd = lease->wakeup_fd;
  if (wakeup_fd->fd >= 0) {
    if (PyList_Append(lease->returns, lease->item) < 0) PyErr_WriteUnraisable(nullptr);
    if (lease->wakes_loop || wakeup_fd->listening) eventfd_write(wakeup_fd->fd, 1);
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
  Py_DECREF(lease->wakeup_fd);
  free_instance(&lease->ob_base);
}

PyMethodDef wakeup_methods[] = {{"close", method(wakeup_close), METH_NOARGS, nullptr},
                                {"signal", method(wakeup_signal), METH_NOARGS, nullptr},
                                {"clear", method(wakeup_clear), METH_NOARGS, nullptr},
                                {"lease", method(wakeup_lease), METH_FASTCALL, nullptr},
                                {}};
PyMemberDef wakeup_members[] = {{"fd", T_INT, offsetof(WakeupFd, fd), READONLY, nullptr},
                                {"listening", T_BOOL, offsetof(WakeupFd, listening), 0, nullptr},
                                {}};
PyType_Slot wakeup_slots[] = {{Py_tp_new, slot(wakeup_new)},
                              {Py_tp_dealloc, slot(wakeup_dealloc)},
                              {Py_tp_methods, wakeup_methods},
                              {Py_tp_members, wakeup_members},
                              {}};
PyType_Spec wakeup_spec = {"asyncuda._engine.WakeupFd", sizeof(WakeupFd), 0, Py_TPFLAGS_DEFAULT,
                           wakeup_slots};

PyMethodDef lease_methods[] = {{"end", method(lease_end), METH_NOARGS, nullptr}, {}};
PyMemberDef lease_members[] = {{"item", T_OBJECT, offsetof(Lease, item), READONLY, nullptr}, {}};
PyType_Slot lease_slots[] = {{Py_tp_dealloc, slot(lease_dealloc)},
                             {Py_tp_methods, lease_methods},
                             {Py_tp_members, lease_members},
                             {}};
PyType_Spec lease_spec = {"asyncuda._engine.Lease", sizeof(Lease), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, lease_slots};

}  // namespace

bool add_wakeup_types(PyObject* module) {
  lease_type = add_type(module, lease_spec);
  return lease_type && add_type(module, wakeup_spec);
}

}  // namespace asyncuda
