// Turns Python's tuples into the engine's records. _engine/steps.py builds them.
#include <cstring>
#include <string_view>

#include "python/binding.h"

namespace asyncuda {
namespace {

// A row of the table in a packed segment.
struct PackedArray {
  Address host;
  std::int64_t bytes, block_bytes;
};

template <class Read>
auto read_each(PyObject* sequence, Read read) {
  Items items(sequence);
  std::vector<decltype(read(sequence))> values;
  values.reserve(items.size());
  for (Py_ssize_t i = 0; i < items.size(); ++i) values.push_back(read(items[i]));
  return values;
}

Handle read_handle(PyObject* object) { return reinterpret_cast<Handle>(integer(object)); }
Id read_id(PyObject* object) { return integer(object); }

std::string_view read_bytes(PyObject* object) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(object, &data, &size) < 0) throw PythonError{};
  return {data, static_cast<std::size_t>(size)};
}

Axis read_axis(PyObject* object) {
  Items items(object);
  return {integer(items[0]), integer(items[1])};
}

ByteSwap::Field read_swap_field(PyObject* object) {
  Items items(object);
  return {integer(items[0]), integer(items[1]), integer(items[2]), integer(items[3])};
}

Strided read_strided(PyObject* object, std::int64_t bytes) {
  if (PyLong_CheckExact(object)) return Strided::flat(integer(object), bytes);
  Items items(object);
  Strided memory{static_cast<Address>(integer(items[0])), integer(items[1]),
                 read_each(items[2], read_axis),
                 reinterpret_cast<const std::int64_t*>(integer(items[3]))};
  std::int64_t total = memory.run;
  for (const Axis& axis : memory.axes) {
    require(axis.count > 0 && !__builtin_mul_overflow(total, axis.count, &total), "axis");
  }
  require(total == bytes, "the axes do not add up to the size");
  return memory;
}

Segment read_segment(const Items& items) {
  Segment segment;
  segment.bytes = integer(items[2]);
  segment.slack = integer(items[3]);
  if (items[4] != Py_None) {
    Items staging(items[4]);
    segment.direct = staging[0] == Py_True;
    segment.swap = {integer(staging[1]), read_each(staging[2], read_swap_field)};
    segment.row = integer(staging[3]);
    segment.pitch = integer(staging[4]);
  }
  require(segment.bytes > 0 && segment.grain() > 0 && segment.bytes % segment.grain() == 0 &&
              segment.row <= segment.pitch,
          "segment");
  std::int64_t host_bytes =
      segment.pitch ? segment.bytes / segment.pitch * segment.row : segment.bytes;
  segment.device = read_strided(items[0], segment.bytes);
  segment.other = read_strided(items[1], host_bytes);
  if (items[5] != Py_None) segment.behind_scratch = read_strided(items[5], segment.bytes);
  if (items[6] != Py_None) {
    Items order(items[6]);
    segment.by_kernel = std::make_shared<KernelOrder>(
        KernelOrder{read_strided(order[0], host_bytes), read_strided(order[1], host_bytes),
                    reinterpret_cast<const std::int64_t*>(integer(order[2]))});
    require(!segment.pitch, "padding cannot go by kernel");
  }
  return segment;
}

void read_pack(const Items& items, std::vector<Segment>& segments) {
  Address device = integer(items[0]);
  std::string_view table = read_bytes(items[1]);
  std::size_t count = table.size() / sizeof(PackedArray);
  segments.reserve(segments.size() + count);
  for (std::size_t i = 0; i < count; ++i) {
    PackedArray array;
    std::memcpy(&array, table.data() + i * sizeof array, sizeof array);
    require(array.bytes > 0 && array.bytes <= array.block_bytes, "packed array");
    Segment& segment = segments.emplace_back();
    segment.device = Strided::flat(device, array.bytes);
    segment.other = Strided::flat(array.host, array.bytes);
    segment.bytes = array.bytes;
    segment.slack = array.block_bytes - array.bytes;
    // In another library's memory, the ends may touch other allocations.
    if ((i == 0 || i + 1 == count) && integer(items[3]) < 0) segment.slack = -1;
    device += array.block_bytes;
  }
}

std::vector<Segment> read_segments(const Items& all) {
  std::vector<Segment> segments;
  segments.reserve(all.size());
  for (Py_ssize_t i = 0; i < all.size(); ++i) {
    Items items(all[i]);
    PyBytes_Check(items[1]) ? read_pack(items, segments) : segments.push_back(read_segment(items));
  }
  return segments;
}

void read_launch(const Items& items, Step& step) {
  Items shape(items[2]);
  for (int i = 0; i < 3; ++i) {
    step.grid[i] = integer(shape[i]);
    step.block[i] = integer(shape[3 + i]);
  }
  step.shared = integer(shape[6]);
  step.cooperative = items[4] == Py_True;
  step.arguments = read_bytes(items[3]);
}

Step read_step(PyObject* object) {
  Items items(object);
  std::int64_t kind = integer(items[0]);
  require(kind >= 0 && kind <= static_cast<int>(StepKind::kUnpin), "kind of step");
  Step step{};
  step.kind = static_cast<StepKind>(kind);
  if (step.kind <= StepKind::kZero) {
    step.segments = read_segments(Items(items[1]));
    require(!step.segments.empty(), "no segments");
  } else if (step.kind < StepKind::kMap) {
    step.handle = read_handle(items[1]);
  } else {
    step.start = integer(items[1]);
    step.bytes = integer(items[2]);
    step.addresses = read_each(items[3], read_id);
  }
  if (step.kind == StepKind::kLaunch) read_launch(items, step);
  if (step.kind == StepKind::kTurn) {
    step.taker = static_cast<Taker>(integer(items[2]));
    step.is_in_line = items[3] == Py_True;
    step.likeness = integer(items[4]);
  }
  return step;
}

}  // namespace

std::unique_ptr<Operation> read_operation(PyObject* const* args, Py_ssize_t count,
                                          std::int64_t slot_bytes) {
  require(count == 9, "submit takes id, lane, priority, after, needs, steps, ops, op and filler");
  auto op = std::make_unique<Operation>();
  op->id = read_id(args[0]);
  op->lane_id = read_id(args[1]);
  op->priority = integer(args[2]);
  require(op->id > 0 && op->priority >= 0 && op->priority < kPriorities, "id or priority");
  op->after = read_each(args[3], read_id);
  op->needs = read_each(args[4], read_id);
  op->steps = read_each(args[5], read_step);
  for (const Step& step : op->steps) {
    for (const Segment& segment : step.segments) {
      require(segment.grain() <= slot_bytes, "an item or a row is larger than a staging slot");
    }
  }
  return op;
}

Settings read_settings(PyObject* keywords) {
  auto value = [keywords](const char* name) {
    PyObject* found = keywords ? PyDict_GetItemString(keywords, name) : nullptr;
    require(found != nullptr, name);
    return found;
  };
  auto positive = [&](const char* name) {
    std::int64_t number = integer(value(name));
    require(number > 0, name);
    return number;
  };
  auto handles = [&](const char* name) {
    std::vector<Handle> found = read_each(value(name), read_handle);
    require(!found.empty(), name);
    return found;
  };
  Settings settings{};
  auto entry_point = [all = value("entry_points")](const char* name) {
    PyObject* address = PyDict_GetItemString(all, name);
    require(address != nullptr, name);
    return read_handle(address);
  };
#define X(name) \
  settings.api.name = reinterpret_cast<decltype(settings.api.name)>(entry_point(#name));
  ASYNCUDA_ENTRY_POINTS(X)
#undef X
  settings.context = read_handle(value("context"));
  settings.ordinal = integer(value("ordinal"));
  settings.page_bytes = positive("page_bytes");
  settings.wakeup_fd = integer(value("wakeup_fd"));
  settings.link_streams = handles("link_streams");
  require(settings.link_streams.size() == 4, "link_streams");
  settings.kernel_streams[0] = handles("high_streams");
  settings.kernel_streams[1] = handles("normal_streams");
  settings.kernel_streams[2] = handles("low_streams");
  settings.rdma = value("rdma") == Py_True;
  settings.utility_streams = handles("utility_streams");
  settings.ring = positive("ring");
  settings.device_ring = integer(value("device_ring"));
  settings.pool_start = integer(value("pool_start"));
  settings.pool_bytes = integer(value("pool_bytes"));
  Items kernels(value("copy_kernels"));
  settings.kernels = {read_handle(kernels[0]), read_handle(kernels[1]), read_handle(kernels[2])};
  settings.sm_patience = Microseconds(integer(value("sm_patience_us")));
  settings.slots = positive("slots");
  settings.slot_bytes = positive("slot_bytes");
  settings.part_bytes = positive("part_bytes");
  settings.inline_bytes = positive("inline_bytes");
  require(settings.inline_bytes <= settings.part_bytes, "inline_bytes");
  settings.tail_bytes = integer(value("tail_bytes"));
  settings.caches_slots = value("caches_slots") == Py_True;
  settings.lone_chunk_bytes = positive("lone_chunk_bytes");
  settings.shared_chunk_bytes = positive("shared_chunk_bytes");
  settings.copy_threads = positive("copy_threads");
  settings.download_threads = positive("download_threads");
  settings.thread_bytes = positive("thread_bytes");
  settings.bulk_bytes = positive("bulk_bytes");
  settings.idle_spin = Microseconds(integer(value("idle_spin_us")));
  settings.spin = Microseconds(integer(value("spin_us")));
  settings.worker_spin = Microseconds(integer(value("worker_spin_us")));
  settings.stays_awake = value("stays_awake") == Py_True;
  settings.crowded = value("crowded") == Py_True;
  return settings;
}

}  // namespace asyncuda
