// Copies on a stream of the program's, from its own thread.
#include "python/binding.h"
// Python.h comes first.
#include <string>
#include <vector>

namespace asyncuda {
namespace {

struct Copy {
  Address to, from;
  std::int64_t bytes;
};

// The thread gets its own context and mode back. In any mode but relaxed, a query would break a
// graph capture on another thread.
class Visit {
 public:
  explicit Visit(const Settings& settings)
      : status(settings.api.cuCtxPushCurrent(settings.context)), api_(settings.api) {
    api_.cuThreadExchangeStreamCaptureMode(&mode_);
  }
  ~Visit() {
    Handle context;
    api_.cuThreadExchangeStreamCaptureMode(&mode_);
    if (!status) api_.cuCtxPopCurrent(&context);
  }
  const int status;

 private:
  const EntryPoints& api_;
  int mode_ = kCaptureModeRelaxed;
};

int issue(const Settings& settings, StepKind kind, Handle stream, const std::vector<Copy>& copies,
          Microseconds patience) {
  const EntryPoints& api = settings.api;
  Visit visit(settings);
  int status = visit.status, capturing = 0;
  if (!status) status = api.cuStreamIsCapturing(stream, &capturing);
  if (capturing) return kCaptureImplicit;
  auto copy = kind == StepKind::kUpload     ? api.cuMemcpyHtoDAsync
              : kind == StepKind::kDownload ? api.cuMemcpyDtoHAsync
                                            : api.cuMemcpyDtoDAsync;
  for (const Copy& each : copies) {
    if (!status) status = copy(each.to, each.from, each.bytes, stream);
  }
  if (status || patience.count() < 0) return status;
  Clock::time_point give_up = Clock::now() + patience;
  do status = api.cuStreamQuery(stream);
  while (status == kNotReady && Clock::now() < give_up);
  return status;
}

}  // namespace

PyObject* queue_copies(const Settings& settings, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    require(count == 6, "queue takes kind, stream, targets, sources, sizes and patience");
    auto kind = static_cast<StepKind>(integer(args[0]));
    auto stream = reinterpret_cast<Handle>(integer(args[1]));
    Items targets(args[2]), sources(args[3]), sizes(args[4]);
    Microseconds patience(integer(args[5]));
    std::vector<Copy> copies(sizes.size());
    // CUDA reads ordinary memory during the call, but pinned memory only later.
    std::vector<std::string> kept(kind == StepKind::kUpload ? copies.size() : 0);
    for (std::size_t i = 0; i < copies.size(); ++i) {
      Copy& copy = copies[i];
      copy = {Address(integer(targets[i])), Address(integer(sources[i])), integer(sizes[i])};
      if (kept.empty()) continue;
      kept[i].assign(reinterpret_cast<const char*>(copy.from), copy.bytes);
      copy.from = reinterpret_cast<Address>(kept[i].data());
    }
    PyThreadState* state = PyEval_SaveThread();
    int status = issue(settings, kind, stream, copies, patience);
    PyEval_RestoreThread(state);
    return PyLong_FromLong(status);
  });
}

}  // namespace asyncuda
