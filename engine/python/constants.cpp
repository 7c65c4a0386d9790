// The numbers and names that Python and the engine must agree on.
#include "python/binding.h"
// Python.h comes first.
#include "base/advise.h"

namespace asyncuda {
namespace {

struct Constant {
  template <class Number>
  Constant(const char* name, Number value) : name(name), value(static_cast<long>(value)) {}
  const char* name;
  long value;
};

const Constant kConstants[] = {
    {"UPLOAD", StepKind::kUpload},
    {"DOWNLOAD", StepKind::kDownload},
    {"COPY", StepKind::kCopy},
    {"ZERO", StepKind::kZero},
    {"LAUNCH", StepKind::kLaunch},
    {"TURN", StepKind::kTurn},
    {"BY_RUN", Taker::kRun},
    {"BY_RUN_ALONE", Taker::kRunAlone},
    {"BY_LOOP", Taker::kLoop},
    {"STREAM_FENCE", StepKind::kStreamFence},
    {"EVENT_FENCE", StepKind::kEventFence},
    {"MAP", StepKind::kMap},
    {"RELEASE", StepKind::kRelease},
    {"PIN", StepKind::kPin},
    {"UNPIN", StepKind::kUnpin},
    {"FAILED", Outcome::kFailed},
    {"WITHDRAWN", Outcome::kWithdrawn},
    {"ABORTED", Outcome::kAborted},
    {"LOST", Outcome::kLost},
    {"HIGH", kHigh},
    {"NORMAL", kHigh + 1},
    {"LOW", kPriorities - 1},
    {"MADV_POPULATE_WRITE", kPopulateWrite},
};

#define X(name) #name,
const char* const kEntryPoints[] = {ASYNCUDA_ENTRY_POINTS(X)};
#undef X
static_assert(sizeof kEntryPoints == sizeof(EntryPoints), "an entry point is not in the list");

template <class Item, std::size_t kCount, class Convert>
bool add_tuple(PyObject* module, const char* name, const Item (&items)[kCount], Convert convert) {
  PyObject* tuple = PyTuple_New(kCount);
  for (std::size_t i = 0; tuple && i < kCount; ++i) PyTuple_SetItem(tuple, i, convert(items[i]));
  bool added = !PyErr_Occurred() && PyModule_AddObjectRef(module, name, tuple) == 0;
  Py_XDECREF(tuple);
  return added;
}

}  // namespace

bool add_constants(PyObject* module) {
  for (auto [name, value] : kConstants) {
    if (PyModule_AddIntConstant(module, name, value) < 0) return false;
  }
  return add_tuple(module, "ENTRY_POINTS", kEntryPoints, PyUnicode_FromString) &&
         add_tuple(module, "FATAL_CODES", kFatalCodes, PyLong_FromLong);
}

}  // namespace asyncuda
