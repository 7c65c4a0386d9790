// Drives the engine against a tiny driver of its own, so that sanitizers can watch it with no
// Python in the way. .ci/sanitize builds and runs it.
#include <poll.h>
#include <sys/eventfd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>

#include "engine.h"

using namespace asyncuda;

namespace {

void check(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::abort();
}

char* at(Address address) { return reinterpret_cast<char*>(address); }
Address address_of(const std::vector<char>& bytes) {
  return reinterpret_cast<Address>(bytes.data());
}

struct FakeStream {
  Mailbox<std::function<void()>> queue;
  std::thread thread{[this] {
    for (std::vector<std::function<void()>> taken;;) {
      queue.sleep();
      queue.take(taken);
      for (auto& work : taken) {
        if (!work) return;
        work();
      }
    }
  }};
  ~FakeStream() {
    queue.post(nullptr);
    thread.join();
  }
};

// Its last record, which outlives it. CUDA lets an event be destroyed before it is reached, and a
// probe's may be, since nothing waits for one that has run out of patience.
using FakeEvent = std::shared_ptr<std::atomic<bool>>;
std::vector<char> pinned(1 << 20);

int enqueue(Handle stream, std::function<void()> work) {
  static_cast<FakeStream*>(stream)->queue.post(std::move(work));
  return 0;
}

int copy(Address dst, Address src, std::size_t size, Handle stream) {
  return enqueue(stream, [=] { std::memcpy(at(dst), at(src), size); });
}

// The arguments are two sides of equal size, and five fields. The first of those holds the number
// of words and their size.
void arrange_on_cpu(const std::vector<std::int64_t>& fields) {
  auto locate = [](const std::int64_t* side, std::int64_t word) {
    std::int64_t address = side[0], rest = side[1] + word;
    for (const std::int64_t* axis = side + 4; axis < side + 4 + 3 * side[3]; axis += 3) {
      address += rest % axis[0] * axis[1];
      rest /= axis[0];
    }
    return at(address);
  };
  std::int64_t words = fields.end()[-5] & UINT32_MAX, word_bytes = fields.end()[-5] >> 32;
  const std::int64_t *dst = &fields[0], *src = &fields[(fields.size() - 5) / 2];
  for (std::int64_t word = 0; word < words; ++word)
    std::memcpy(locate(dst, word), locate(src, word), word_bytes);
}

EntryPoints fake_driver() {
  EntryPoints api{};
  api.cuCtxSetCurrent = [](Handle) { return 0; };
  api.cuThreadExchangeStreamCaptureMode = [](int*) { return 0; };
  api.cuMemcpyHtoDAsync = api.cuMemcpyDtoHAsync = api.cuMemcpyDtoDAsync = copy;
  api.cuMemcpyBatchAsync = [](auto...) { return kNotSupported; };
  api.cuMemcpy2DAsync = [](const Memcpy2D* piece, Handle stream) {
    for (std::size_t row = 0; row < piece->rows; ++row) {
      copy(piece->dst.host + piece->dst.device + row * piece->dst.pitch,
           piece->src.host + piece->src.device + row * piece->src.pitch, piece->width, stream);
    }
    return 0;
  };
  api.cuLaunchKernel = [](Handle kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned, Handle stream, void**, void** extra) {
    if (!kernel) return enqueue(stream, [] {});
    auto first = static_cast<std::int64_t*>(extra[1]);
    std::vector<std::int64_t> fields(first, first + *static_cast<std::size_t*>(extra[3]) / 8);
    return enqueue(stream, [fields] { arrange_on_cpu(fields); });
  };
  api.cuEventCreate = [](Handle* event, unsigned) { return *event = new FakeEvent, 0; };
  api.cuStreamIsCapturing = [](Handle, int* status) { return *status = 0; };
  api.cuEventDestroy = [](Handle event) { return delete static_cast<FakeEvent*>(event), 0; };
  api.cuEventRecord = [](Handle event, Handle stream) {
    auto is_reached = *static_cast<FakeEvent*>(event) = std::make_shared<std::atomic<bool>>(false);
    return enqueue(stream, [is_reached] { *is_reached = true; });
  };
  api.cuEventQuery = [](Handle event) { return **static_cast<FakeEvent*>(event) ? 0 : kNotReady; };
  api.cuPointerGetAttributes = [](unsigned, int*, void** values, Address) {
    *static_cast<unsigned*>(values[0]) = kHostMemory;
    *static_cast<Address*>(values[1]) = address_of(pinned);
    *static_cast<std::size_t*>(values[2]) = pinned.size();
    return 0;
  };
  return api;
}

// An upload, two kernels, two runs, a graph and a download, across two lanes, with any of them
// cancelled.
struct Trip {
  std::vector<char> source, device, scratch, result;
  Id download;
};

class Client {
 public:
  Client(Engine& engine, Handle callers_stream)
      : engine_(engine), callers_stream_(callers_stream) {}

  void start(Trip& trip, std::int64_t pinned_offset) {
    std::int64_t row = 1 + random_() % 300, pitch = row + random_() % 3 * 8,
                 rows = 1 + random_() % 400;
    trip.source.resize(row * rows);
    for (char& byte : trip.source) byte = random_();
    trip.device.assign(pitch * rows, 0);
    trip.scratch.assign(row * rows, 0);
    trip.result.assign(row * rows, 0);
    Address source = address_of(trip.source);
    if (random_() % 2) {
      source = address_of(pinned) + pinned_offset;
      std::memcpy(at(source), trip.source.data(), trip.source.size());
    }
    Id lane = 1 + random_() % 5;
    Id upload = submit(lane, 0, transfer(StepKind::kUpload, trip, source, row, pitch));
    Step launch{};
    launch.kind = StepKind::kLaunch;
    submit(lane, upload, launch);
    submit(lane, upload, launch);
    Step run{};
    run.kind = StepKind::kTurn, run.handle = callers_stream_, run.is_in_line = true;
    Id ran = submit(lane, submit(lane, upload, run), run);
    run.taker = Taker::kLoop;
    Id kernel = submit(lane, ran, run);
    Step down = transfer(StepKind::kDownload, trip, address_of(trip.result), row, pitch);
    trip.download = submit(1 + random_() % 5, kernel, down);
    if (random_() % 4 == 0) engine_.cancel(upload + random_() % 7);
  }

  Id last_id = 0;

 private:
  Step transfer(StepKind kind, Trip& trip, Address host, std::int64_t row, std::int64_t pitch) {
    Segment segment;
    segment.bytes = trip.source.size();
    segment.other = Strided::flat(host, segment.bytes);
    segment.device = {address_of(trip.device), row, {{segment.bytes / row, pitch}}, nullptr};
    if (int way = random_() % 4; way == 0) {
      segment.behind_scratch = segment.device;
      segment.device = Strided::flat(address_of(trip.scratch), segment.bytes);
    } else if (way == 1) {
      segment.direct = false, segment.row = row, segment.pitch = pitch;
      segment.bytes = trip.device.size();
      segment.device = Strided::flat(address_of(trip.device), segment.bytes);
    } else if (way == 2) {
      segment.by_kernel = std::make_shared<KernelOrder>(KernelOrder{segment.device, segment.other});
    }
    Step step{};
    step.kind = kind;
    step.segments = {segment};
    return step;
  }

  Id submit(Id lane, Id needs, const Step& step) {
    auto op = std::make_unique<Operation>();
    op->id = ++last_id, op->lane_id = lane, op->priority = random_() % kPriorities;
    op->needs = {needs};
    op->steps = {step};
    engine_.submit(std::move(op));
    return last_id;
  }

  Engine& engine_;
  Handle callers_stream_;
  std::mt19937 random_{1};
};

}  // namespace

int main() {
  std::vector<FakeStream> streams(10);
  std::vector<char> ring(2 * 4 * 16384), device_ring(ring.size());
  Settings settings{};
  settings.api = fake_driver();
  settings.wakeup_fd = eventfd(0, EFD_NONBLOCK);
  settings.link_streams = {&streams[0], &streams[1], &streams[2], &streams[3]};
  for (int i = 0; i < kPriorities; ++i) settings.kernel_streams[i] = {&streams[4 + i]};
  settings.utility_streams = {&streams[7], &streams[8]};
  settings.ring = address_of(ring);
  settings.device_ring = address_of(device_ring);
  settings.kernels.arrange = &device_ring;
  settings.sm_patience = Microseconds(200);
  settings.slots = 4, settings.slot_bytes = 16384,
  settings.part_bytes = settings.inline_bytes = 2048;
  settings.lone_chunk_bytes = settings.shared_chunk_bytes = 8192;
  settings.copy_threads = settings.download_threads = 3;
  settings.thread_bytes = 8192, settings.bulk_bytes = 32768;
  settings.caches_slots = settings.stays_awake = settings.crowded = true;
  settings.spin = settings.worker_spin = Microseconds(20);

  Engine engine(settings);
  std::thread dispatcher([&] { engine.run(); }), pinner([&] { engine.run_pinner(); });
  std::atomic<int> runs{0};
  auto serve_runs = [&] {
    while (Id id = engine.turns().take_on_thread()) {
      ++runs;
      enqueue(&streams[9], [] {});
      --runs;
      engine.end_turn(id, nullptr, id % 50 == 0);
    }
  };
  std::thread runners[] = {std::thread(serve_runs), std::thread(serve_runs)};
  Client client(engine, &streams[9]);
  std::map<Id, Outcome> outcomes;
  int arrived = 0;
  for (int round = 0; round < 200; ++round) {
    std::vector<Trip> trips(round % 2 ? 1 : 8);  // The engine helps to copy a lone task's bytes.
    if (round % 3 == 0) engine.hold(true);
    for (std::size_t i = 0; i < trips.size(); ++i)
      client.start(trips[i], i * pinned.size() / trips.size());
    if (round % 3 == 0) engine.hold(false);
    for (std::vector<Completion> completions; outcomes.size() < client.last_id;) {
      pollfd wakeup_fd{settings.wakeup_fd, POLLIN, 0};
      check(poll(&wakeup_fd, 1, 30'000) == 1, "the engine rings within 30 s");
      eventfd_t count;
      eventfd_read(settings.wakeup_fd, &count);
      while (Id id = engine.turns().take_on_loop()) {
        check(runs == 0, "no run has the turn beside the loop");
        engine.end_turn(id, nullptr, false);
      }
      engine.reap(completions);
      for (const Completion& each : completions) outcomes.emplace(each.id, each.outcome);
    }
    for (const Trip& trip : trips) {
      if (outcomes[trip.download] != Outcome::kDone) continue;
      check(trip.result == trip.source, "the bytes come back");
      ++arrived;
    }
  }
  engine.stop(false);
  dispatcher.join();
  pinner.join();
  for (std::thread& runner : runners) runner.join();
  check(arrived > 500, "most trips arrive");
  std::printf("%d trips arrived intact\n", arrived);
}
