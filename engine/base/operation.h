// The records that Python submits, and the state the engine keeps on them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <future>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/cuda_api.h"
#include "base/mailbox.h"
#include "base/strided.h"

namespace asyncuda {

using Id = std::uint64_t;
using Times = std::array<std::int64_t, 4>;  // Nanoseconds of CLOCK_MONOTONIC, or zero.

constexpr int kHigh = 0, kPriorities = 3;  // A smaller number goes first.
constexpr int kMostPassedOver = 16;        // A lower priority gets one turn in this many.

// The bytes to reverse in each item of `period` bytes. With no fields, nothing is swapped.
struct ByteSwap {
  struct Field {
    std::int64_t offset, size, repeats, stride;
  };
  std::int64_t period = 1;
  std::vector<Field> fields;
};

// Both sides of a segment, in the order that suits a copy by kernel. The kernel needs its indices
// in device memory: `device.index` is, and `other_index` is such a copy of `other.index`.
struct KernelOrder {
  Strided device, other;
  const std::int64_t* other_index = nullptr;
};

enum class Way {
  kCopies,    // CUDA's copies do it all.
  kArranged,  // It crosses flat, and a kernel moves it between a device slot and the array.
  kMapped     // A kernel reads or writes pinned host memory itself.
};

// One array's part in a copy.
struct Segment {
  Strided device;
  Strided other;  // The host side. In a copy on the device, the source.
  std::int64_t bytes = 0;
  // Unused device bytes after it, which let neighbours go as one copy. Negative if a neighbour may
  // lie in another allocation, since CUDA refuses a copy that spans two.
  std::int64_t slack = 0;
  bool direct = true;  // Skips staging. The link clears it unless the host side is pinned.
  // If set, padding crosses the link too: each `row` bytes on the host are `pitch` on the device,
  // and `bytes` counts the latter.
  std::int64_t row = 0, pitch = 0;
  ByteSwap swap;
  // If set, `device` is scratch memory and this is the real array. Each chunk is copied between
  // the two on the device, while others cross the link.
  std::optional<Strided> behind_scratch;
  std::shared_ptr<const KernelOrder> by_kernel;  // If set, a kernel would be quicker.
  Way way = Way::kCopies;                        // Chosen by the link, when the copy starts.

  bool is_plain() const {
    return device.axes.empty() && other.axes.empty() && !pitch && swap.fields.empty() &&
           !behind_scratch;
  }
  // Staging may cut the segment only at multiples of this.
  std::int64_t grain() const { return pitch ? pitch : swap.period; }
};

enum class StepKind {
  kUpload,
  kDownload,
  kCopy,
  kZero,
  kLaunch,
  kTurn,
  kStreamFence,
  kEventFence,
  kMap,
  kRelease,
  kPin,
  kUnpin
};

// Who takes a turn: a run thread, beside any others or alone, or else the loop.
enum class Taker { kRun, kRunAlone, kLoop };

struct Step {
  StepKind kind;
  std::vector<Segment> segments;
  // Of an upload: all of its sources' bytes, or those that lay at the `sampled` places.
  std::vector<char> kept;
  std::vector<std::pair<Address, std::int64_t>> sampled;
  Handle handle = nullptr;  // The kernel, or the foreign stream or event.
  unsigned grid[3] = {}, block[3] = {}, shared = 0;
  bool cooperative = false;
  std::string arguments;
  std::uint64_t likeness = 0;  // If set, turns that share it take about equally long.
  Taker taker = Taker::kRun;
  bool is_in_line = false;  // Whether its turn's work follows the last turn's on the device too.
  Address start = 0;  // The memory to map, pin or unpin.
  std::int64_t bytes = 0;
  std::vector<Address> addresses;  // Pages to move there, or to release.

  std::int64_t link_bytes() const {
    std::int64_t total = 0;
    if (kind != StepKind::kUpload && kind != StepKind::kDownload) return total;
    for (const Segment& segment : segments) total += segment.bytes;
    return total;
  }
};

enum class Outcome { kDone, kFailed, kWithdrawn, kAborted, kLost, kTimed };

struct Chunk;
struct Operation;
class Stream;
class StreamPool;

struct QueuePlace {
  const void* queue = nullptr;  // Several share a place, and only its own may take it out.
  int priority = 0;
  std::list<Operation*>::iterator position;
};

// All that lasts for one step. It is reset as a whole, so that nothing reaches the next.
struct Progress {
  std::size_t segment_index = 0;
  std::int64_t offset = 0;
  QueuePlace start_place, slot_place, kernel_place, link_place;
  StreamPool* pool = nullptr;  // The one that it waited in.
  Stream* stream = nullptr;    // While it has work on a compute stream.
  Address slot = 0;            // Set if it is an upload that goes on a kernel stream.
  // Set once its turn is over: the event behind the work that was queued, or null for none.
  std::optional<Handle> turn_event;
  std::list<Chunk*> sendable;
  int unsent_chunks = 0, live_chunks = 0;
  int unarranged_chunks = 0;  // Those whose work on the device is yet to be issued.
  std::int64_t step_bytes = 0, uncut_bytes = 0;  // Of a transfer.
};

struct Operation : Progress {
  Id id = 0, lane_id = 0;
  int priority = 0;
  // Submitted the moment an earlier one was reaped. Then the next is likely to be as prompt, and
  // threads stay awake for it. Under a light load, they go to sleep at once.
  bool is_prompt = false;
  bool is_flat_out = false;      // So were the last several.
  std::vector<Id> after, needs;  // Both order it; a failure spreads only along `needs`.
  std::vector<Step> steps;       // Run one after the other.

  // Kept by the graph.
  enum class State { kWaiting, kStarted, kEnded, kRetired } state = State::kWaiting;
  Operation *previous = nullptr, *next = nullptr;
  std::size_t blockers = 0;  // Unretired predecessors in other lanes.
  std::vector<Operation*> blocked, needed_by;
  bool acknowledged = false;  // Python has seen that it failed.

  Outcome outcome = Outcome::kDone;
  Status status;  // With kFailed.
  Id cause = 0;   // With kAborted.
  std::vector<std::shared_ptr<std::promise<void>>> watchers;  // Each wakes as it is destroyed.
  bool cancelled = false;
  bool is_queued = false;  // Then its task's next turn need not wait for that work.
  std::size_t step_index = 0;

  // When it was started, first issued, last on the link, and ended; kept only while tracing.
  enum Moment { kStarted, kIssued, kCrossed, kEnded };
  std::unique_ptr<Times> times;

  void stamp(Moment moment, bool again = false) {
    if (times && (again || !(*times)[moment]))
      (*times)[moment] = Clock::now().time_since_epoch().count();
  }

  Step& step() { return steps[step_index]; }
  Segment& segment() { return step().segments[segment_index]; }
  bool has_step() const { return step_index < steps.size(); }
  bool has_segment() { return segment_index < step().segments.size(); }
  bool stopped() const { return outcome != Outcome::kDone; }

  void next_step() {
    ++step_index;
    static_cast<Progress&>(*this) = {};
  }
  void consume(std::int64_t bytes) {
    offset += bytes;
    uncut_bytes = std::max<std::int64_t>(uncut_bytes - bytes, 0);
    if (offset == segment().bytes) ++segment_index, offset = 0;
  }
  void fail(Status why) {
    if (!stopped()) outcome = Outcome::kFailed, status = why;
  }
  void withdraw() {
    if (!stopped()) outcome = Outcome::kWithdrawn;
  }
};

// Operations whose current step is over, and no longer touches memory.
using Finished = std::deque<Operation*>;

}  // namespace asyncuda
