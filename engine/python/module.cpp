// The extension module. _native.pyi documents it.
#include "python/binding.h"
// Python.h comes first.
#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>

#include "base/advise.h"
#include "engine.h"
#include "transfer/host_sources.h"

namespace asyncuda {
namespace {

constexpr auto kIdleTurn = Microseconds(30), kLongestSpin = Microseconds(100);
constexpr auto kEngineWaking = Microseconds(200), kPrompt = Microseconds(200);
constexpr auto kLongestLinger = Microseconds(60);
// A paced program that is catching up makes a few prompt calls too.
constexpr int kFlatOut = 16;
// A larger copy outlasts a wake-up, and the link wakes the loop in time for its end.
constexpr std::int64_t kQuickCopy = 128 << 10;

struct EngineObject {
  PyObject ob_base;
  Engine* engine;
  HostWrites* host_writes;
  pid_t owner;
  Clock::time_point last_asked, last_submitted, last_reaped;
  bool is_worth_a_spin;  // Of the last operation: whether its waiter should spin from the start.
  int prompt_calls;      // How many in a row, up to `kFlatOut`.
  Id last_lane;
  int calls_in_lane;  // Likewise.
};

PyObject* engine_new(PyTypeObject* type, PyObject*, PyObject* keywords) {
  return guarded([&]() -> PyObject* {
    auto engine = std::make_unique<Engine>(read_settings(keywords));
    EngineObject* self = PyObject_New(EngineObject, type);
    if (!self) return nullptr;
    self->engine = engine.release();
    self->host_writes = new HostWrites;
    self->owner = getpid();
    self->last_asked = self->last_submitted = self->last_reaped = {};
    self->prompt_calls = self->calls_in_lane = 0;
    self->last_lane = 0;
    self->is_worth_a_spin = false;
    return &self->ob_base;
  });
}

void engine_dealloc(EngineObject* self) {
  // In a forked child the engine's locks may be held for ever, and its threads do not exist.
  if (self->owner == getpid()) delete self->engine;
  delete self->host_writes;
  free_instance(&self->ob_base);
}

template <void (Engine::*kServe)()>
PyObject* engine_serve(EngineObject* self, PyObject*) {
  PyThreadState* state = PyEval_SaveThread();
  (self->engine->*kServe)();
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyObject* engine_run_pager(EngineObject* self, PyObject* make_room) {
  PyThreadState* state = PyEval_SaveThread();
  self->engine->run_pager([&] {
    PyEval_RestoreThread(state);
    PyObject* result = PyObject_CallNoArgs(make_room);
    if (!result) PyErr_WriteUnraisable(make_room);
    bool has_tried = result == Py_True;
    Py_XDECREF(result);
    state = PyEval_SaveThread();
    return has_tried;
  });
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyObject* engine_submit(EngineObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    auto op = read_operation(args, count, self->engine->settings().slot_bytes);
    if (PyDict_SetItem(args[6], args[0], args[7]) < 0) throw PythonError{};
    int may_be_filled = PyDict_Contains(args[6], args[8]);
    for (Step& step : op->steps) {
      if (step.kind == StepKind::kUpload && !may_be_filled && !self->host_writes->meets(step))
        read_sources(step);
    }
    self->host_writes->add(*op);
    self->last_submitted = Clock::now();
    op->is_prompt = self->last_submitted - self->last_reaped < kPrompt;
    self->prompt_calls = op->is_prompt ? std::min(self->prompt_calls + 1, kFlatOut) : 0;
    self->calls_in_lane =
        op->lane_id == self->last_lane ? std::min(self->calls_in_lane + 1, kFlatOut) : 0;
    self->last_lane = op->lane_id;
    op->is_flat_out = self->prompt_calls == kFlatOut;
    std::int64_t bytes = 0;
    for (const Step& step : op->steps) bytes += step.link_bytes();
    self->is_worth_a_spin = op->is_prompt || bytes <= kQuickCopy;
    self->engine->submit(std::move(op));
    Py_RETURN_NONE;
  });
}

// The turn ends here and not in Python, where Ctrl-C could keep it from ever ending.
PyObject* engine_take_turn(EngineObject* self, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 2, "take_turn takes a function and which");
    Turns& turns = self->engine->turns();
    Id id = args[1] == Py_None ? 0 : integer(args[1]);
    if (args[1] == Py_None) {
      PyThreadState* state = PyEval_SaveThread();
      id = turns.take_on_thread();
      PyEval_RestoreThread(state);
    } else {
      id = id ? turns.take_early(id) : turns.take_on_loop();
    }
    if (!id) Py_RETURN_FALSE;
    Owned ended{PyObject_CallFunction(args[0], "K", static_cast<unsigned long long>(id)),
                Py_DecRef};
    unsigned long long event = 0;
    int succeeded = 0;
    bool is_read = ended && PyArg_ParseTuple(ended.get(), "Kp", &event, &succeeded);
    self->engine->end_turn(id, reinterpret_cast<Handle>(event), !succeeded);
    if (!is_read) throw PythonError{};
    self->last_submitted = Clock::now();
    Py_RETURN_TRUE;
  });
}

PyObject* engine_queue(EngineObject* self, PyObject* const* args, Py_ssize_t count) {
  PyObject* status = queue_copies(self->engine->settings(), args, count);
  self->last_reaped = Clock::now();  // A call that follows at once is a prompt one.
  return status;
}

PyObject* engine_wait_until_read(EngineObject* self, PyObject* id) {
  return guarded([&] {
    std::future<void> read = self->engine->watch(integer(id));
    PyThreadState* state = PyEval_SaveThread();
    bool is_read = read.wait_for(std::chrono::milliseconds(100)) == std::future_status::ready;
    PyEval_RestoreThread(state);
    return PyBool_FromLong(is_read);
  });
}

PyObject* engine_cancel(EngineObject* self, PyObject* id) {
  return guarded([&] {
    self->engine->cancel(integer(id));
    Py_RETURN_NONE;
  });
}

PyObject* engine_bytes_moved(EngineObject* self, PyObject* up) {
  return PyLong_FromLongLong(self->engine->bytes_moved(up == Py_True));
}

PyObject* engine_list_pages(EngineObject* self, PyObject* list) {
  return guarded([&] {
    for (std::pair<unsigned long long, unsigned long long> page : self->engine->pager().pages()) {
      append(list, Py_BuildValue("(KK)", page.first, page.second));
    }
    Py_RETURN_NONE;
  });
}

template <void (Engine::*kSwitch)(bool)>
PyObject* engine_switch(EngineObject* self, PyObject* flag) {
  return guarded([&] {
    (self->engine->*kSwitch)(flag == Py_True);
    Py_RETURN_NONE;
  });
}

PyObject* engine_reap(EngineObject* self, PyObject* const* lists, Py_ssize_t count) {
  if (!self->engine->outbox().has_completions()) Py_RETURN_FALSE;
  return guarded([&] {
    require(count == 3, "reap takes gone, stopped and timed");
    std::vector<Completion> completions;
    self->engine->reap(completions);
    self->last_reaped = Clock::now();
    for (const Completion& done : completions) {
      unsigned long long id = done.id, cause = done.cause;
      if (done.outcome != Outcome::kTimed) self->host_writes->remove(id);
      if (done.outcome == Outcome::kDone) {
        append(lists[0], PyLong_FromUnsignedLongLong(id));
      } else if (done.outcome == Outcome::kTimed) {
        long long times[] = {done.times[0], done.times[1], done.times[2], done.times[3]};
        append(lists[2], Py_BuildValue("(KLLLL)", id, times[0], times[1], times[2], times[3]));
      } else {
        append(lists[1],
               Py_BuildValue("(KiisKO)", id, static_cast<int>(done.outcome), done.status.code,
                             done.status.call, cause, done.was_running ? Py_True : Py_False));
      }
    }
    Py_RETURN_TRUE;
  });
}

PyObject* engine_unreaped(EngineObject* self, PyObject*) {
  return PyLong_FromSize_t(self->engine->outbox().count());
}

PyObject* engine_stay_awake(EngineObject* self, PyObject* for_waiter) {
  enum { kFar, kNear, kNearAndIdle };
  Outbox& outbox = self->engine->outbox();
  auto is_near = [&] {
    return outbox.is_expecting() || (for_waiter == Py_True && self->is_worth_a_spin &&
                                     Clock::now() - self->last_submitted < kEngineWaking);
  };
  if (!is_near()) return PyLong_FromLong(kFar);
  // A loop that comes round this soon is idle. Wait without the GIL, or other threads would starve.
  Clock::time_point since = self->last_asked;
  if (for_waiter == Py_True && self->calls_in_lane == kFlatOut)
    since = std::max(since, self->last_submitted);
  bool is_idle = Clock::now() - since < kIdleTurn;
  if (is_idle && !outbox.has_completions()) {
    PyThreadState* state = PyEval_SaveThread();
    outbox.spin_for_next(kLongestSpin);
    PyEval_RestoreThread(state);
  }
  self->last_asked = Clock::now();
  return PyLong_FromLong(!is_near()                            ? kFar
                         : is_idle && outbox.has_completions() ? kNearAndIdle
                                                               : kNear);
}

// Handing the GIL to another thread and getting it back takes longer than a small operation does.
PyObject* engine_linger(EngineObject* self, PyObject*) {
  Outbox& outbox = self->engine->outbox();
  Clock::duration left = self->last_submitted + kLongestLinger - Clock::now();
  if (!self->is_worth_a_spin || left.count() <= 0) Py_RETURN_FALSE;
  outbox.spin_for_next(left);
  Py_RETURN_TRUE;
}

PyObject* address_of(PyObject* object, bool only_if_flat) {
  return guarded([&] {
    Buffer view(object);
    return PyLong_FromVoidPtr(!only_if_flat || view.is_flat() ? view.buf : nullptr);
  });
}

PyObject* address(PyObject*, PyObject* object) { return address_of(object, false); }
PyObject* flat_address(PyObject*, PyObject* object) { return address_of(object, true); }

PyObject* advise(PyObject*, PyObject* args) {
  unsigned long long start, size;
  int advice;
  if (!PyArg_ParseTuple(args, "KKi", &start, &size, &advice)) return nullptr;
  PyThreadState* state = PyEval_SaveThread();
  bool is_taken = advise_pages(start, size, advice);
  PyEval_RestoreThread(state);
  return PyBool_FromLong(is_taken);
}

// In Python, Ctrl-C could come between the two calls.
PyObject* is_free(PyObject*, PyObject* lock) {
  return guarded([&] {
    Owned taken = own(PyObject_CallMethod(lock, "acquire", "O", Py_False));
    if (taken.get() == Py_True) own(PyObject_CallMethod(lock, "release", nullptr));
    return taken.release();
  });
}

PyObject* demangle(PyObject*, PyObject* symbol) {
  const char* mangled = PyUnicode_AsUTF8AndSize(symbol, nullptr);
  if (!mangled) return nullptr;
  bool is_cpp = mangled[0] == '_' && mangled[1] == 'Z';
  char* plain = is_cpp ? abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr) : nullptr;
  PyObject* result = PyUnicode_FromString(plain ? plain : mangled);
  free(plain);
  return result;
}

PyMethodDef engine_methods[] = {
    {"run", method(engine_serve<&Engine::run>), METH_NOARGS, nullptr},
    {"run_pager", method(engine_run_pager), METH_O, nullptr},
    {"run_pinner", method(engine_serve<&Engine::run_pinner>), METH_NOARGS, nullptr},
    {"submit", method(engine_submit), METH_FASTCALL, nullptr},
    {"take_turn", method(engine_take_turn), METH_FASTCALL, nullptr},
    {"queue", method(engine_queue), METH_FASTCALL, nullptr},
    {"wait_until_read", method(engine_wait_until_read), METH_O, nullptr},
    {"cancel", method(engine_cancel), METH_O, nullptr},
    {"bytes_moved", method(engine_bytes_moved), METH_O, nullptr},
    {"list_pages", method(engine_list_pages), METH_O, nullptr},
    {"hold", method(engine_switch<&Engine::hold>), METH_O, nullptr},
    {"trace", method(engine_switch<&Engine::trace>), METH_O, nullptr},
    {"stop", method(engine_switch<&Engine::stop>), METH_O, nullptr},
    {"stay_awake", method(engine_stay_awake), METH_O, nullptr},
    {"linger", method(engine_linger), METH_NOARGS, nullptr},
    {"unreaped", method(engine_unreaped), METH_NOARGS, nullptr},
    {"reap", method(engine_reap), METH_FASTCALL, nullptr},
    {}};
PyType_Slot engine_slots[] = {{Py_tp_new, slot(engine_new)},
                              {Py_tp_dealloc, slot(engine_dealloc)},
                              {Py_tp_methods, engine_methods},
                              {}};
PyType_Spec engine_spec = {"asyncuda._engine.Engine", sizeof(EngineObject), 0, Py_TPFLAGS_DEFAULT,
                           engine_slots};

PyMethodDef functions[] = {{"address", address, METH_O, nullptr},
                           {"flat_address", flat_address, METH_O, nullptr},
                           {"is_free", is_free, METH_O, nullptr},
                           {"demangle", demangle, METH_O, nullptr},
                           {"read_capsule", read_capsule, METH_O, nullptr},
                           {"advise", advise, METH_VARARGS, nullptr},
                           {"flatten", method(flatten), METH_FASTCALL, nullptr},
                           {"fill", method(fill), METH_FASTCALL, nullptr},
                           {"first_changed", method(first_changed), METH_FASTCALL, nullptr},
                           {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                          "asyncuda._engine._native",
                          nullptr,
                          -1,
                          functions,
                          nullptr,
                          nullptr,
                          nullptr,
                          nullptr};

}  // namespace
}  // namespace asyncuda

PyMODINIT_FUNC PyInit__native() {
  using namespace asyncuda;
  PyObject* module = PyModule_Create(&definition);
  if (module && !(add_constants(module) && add_type(module, engine_spec) &&
                  add_wakeup_types(module) && add_exporter_type(module) && add_numpy_hook(module)))
    Py_CLEAR(module);
  return module;
}
