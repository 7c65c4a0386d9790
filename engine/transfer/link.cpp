#include "transfer/link.h"

#include <algorithm>
#include <utility>

namespace asyncuda {
namespace {

constexpr std::size_t kMaxCopiesInFlight = 256;
constexpr std::int64_t kChunksPerTransfer = 8;
constexpr std::int64_t kTaper = 2;  // Chunks halve towards the end. More of them would cost more.
constexpr std::int64_t kPage = 4096;
constexpr std::int64_t kAwakeThreadsPerWake = 10;
constexpr std::size_t kSlotsKeptForUrgent = 1;
constexpr std::int64_t kFewReady = 2, kManyReady = 5;  // Staged chunks that are not yet across.
constexpr int kScratchChunksAhead = 4, kMappedChunksAhead = 2;
constexpr std::int64_t kSlowBytesPerMicrosecond = 10'000;  // PCIe 3.
constexpr std::int64_t kGatheredBytesPerMicrosecond = 8'000;
constexpr auto kLinkLatency = Microseconds(50);
constexpr auto kExpectUrgentFor = std::chrono::seconds(1);

}  // namespace

Link::Link(StepKind direction, const Settings& settings, Driver& driver, EventPool& events,
           CopyWorkers& workers, Finished& finished, Outbox& outbox)
    : direction_(direction),
      settings_(settings),
      driver_(driver),
      workers_(workers),
      finished_(finished),
      outbox_(outbox),
      stream_(driver, events, settings.link_streams[direction == StepKind::kUpload ? 0 : 2]),
      device_stream_(driver, events, settings.link_streams[direction == StepKind::kUpload ? 1 : 3]),
      ways_(settings, driver),
      probe_(settings.kernels, device_stream_),
      crew_(direction == StepKind::kUpload ? settings.copy_threads : settings.download_threads) {
  bool upload = direction == StepKind::kUpload;
  for (std::int64_t i = 0; i < settings.slots; ++i) {
    free_slots_.push_back(settings.ring + (upload ? i : settings.slots + i) * settings.slot_bytes);
  }
}

void Link::start(Operation* op) {
  ++transfers_;
  if (op->priority == kHigh) expect_urgent_until_ = Clock::now() + kExpectUrgentFor;
  unsorted_.push(op);
}

void Link::cancel(Operation* op) {
  if (op->stopped() || !(op->has_segment() || op->unsent_chunks || op->unarranged_chunks)) return;
  unsorted_.remove(op);
  probing_.erase(std::remove(probing_.begin(), probing_.end(), op), probing_.end());
  op->withdraw();
  requeue(op);
}

void Link::reprioritize(Operation* op) {
  want_slot_.reprioritize(op);
  want_kernel_slot_.reprioritize(op);
  want_link_.reprioritize(op);
}

void Link::on_copied(Chunk* chunk) {
  Operation* op = chunk->op;
  chunk->upload ? pass_on(chunk) : recycle(chunk);
  requeue(op);
}

bool Link::poll() {
  bool moved = false;
  while (!sent_.empty() && stream_.has_reached(sent_.front()->ticket)) {
    Chunk* chunk = sent_.front();
    sent_.pop_front();
    bytes_in_flight_ -= chunk->bytes;
    copies_in_flight_ -= chunk->copies.size();
    if (sent_.empty()) pace_.note_drained();
    moved = true;
    Operation* op = chunk->op;
    op->stamp(Operation::kCrossed, true);
    chunk->has_device_work() ? for_device_.push_back(chunk) : deliver(chunk);
    requeue(op);
  }
  note_waiting_bytes();
  expect_if_near();
  while (!on_device_.empty() && device_stream_.has_reached(on_device_.front()->ticket)) {
    Chunk* chunk = on_device_.front();
    on_device_.pop_front();
    Operation* op = chunk->op;
    if (chunk->is_by_kernel) probe_.note_room();
    if (chunk->copies.empty()) op->stamp(Operation::kCrossed, true);
    chunk->upload || chunk->copies.empty() ? deliver(chunk) : op->sendable.push_back(chunk);
    requeue(op);
    moved = true;
  }
  return moved;
}

// Chunks that share the first one's event may be crossing already.
void Link::note_waiting_bytes() {
  std::int64_t bytes = 0;
  for (const Chunk* chunk : sent_) {
    // The copy threads need a slot back at once, and the loop needs early word of a copy's end.
    if (chunk->slot || !chunk->op->has_segment()) return;
    if (chunk->ticket != sent_.front()->ticket) bytes += chunk->bytes;
  }
  if (bytes) pace_.note_waiting(bytes);
}

// The device is done with it. A download may still have its slot to empty.
void Link::deliver(Chunk* chunk) {
  bool must_empty_slot = !chunk->upload && !chunk->parts.empty() && !chunk->op->stopped();
  if (!must_empty_slot || workers_.copy(chunk)) recycle(chunk);
}

// The host is done with it, and it goes to the link or to the device, whichever it needs first.
void Link::pass_on(Chunk* chunk) {
  bool crosses_first = !chunk->has_device_work() || (chunk->upload && !chunk->copies.empty());
  crosses_first ? chunk->op->sendable.push_back(chunk) : for_device_.push_back(chunk);
}

bool Link::issue() {
  bool moved = work_on_device();
  moved |= send();  // Early, so that the link is not idle while chunks are cut.
  moved |= choose_ways();
  if (stage()) {
    send();
    moved = true;
  }
  return work_on_device() || moved;
}

Address Link::lend_slot() {
  if (free_slots_.size() <= kSlotsKeptForUrgent + 1) return 0;
  Address slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

bool Link::choose_ways() {
  std::size_t waiting = unsorted_.size() + probing_.size();
  while (Operation* op = unsorted_.pop()) {
    op->step_bytes = op->step().link_bytes();
    if (!ways_.wants_kernel(op->step(), must_pass(*op))) {
      begin(op, false);
    } else {
      op->priority == kHigh ? probing_.push_front(op) : probing_.push_back(op);
    }
  }
  while (!probing_.empty()) {
    // It waits for an SM for only a part of the time that the copy threads would take.
    Operation* op = probing_.front();
    std::optional<bool> has_room = probe_.has_room(
        settings_.sm_patience + Microseconds(op->step_bytes / kGatheredBytesPerMicrosecond));
    if (!has_room) break;
    probing_.pop_front();
    begin(op, *has_room);
  }
  return probing_.size() < waiting;
}

bool Link::must_pass(const Operation& op) const {
  return op.priority == kHigh && bytes_in_flight_ >= settings_.slot_bytes;
}

void Link::begin(Operation* op, bool may_use_kernel) {
  ways_.choose(op->step(), must_pass(*op), may_use_kernel);
  op->uncut_bytes = op->step_bytes;
  requeue(op);
}

// If the GPU fills up, chunks that wait for their kernels must leave slots for other copies.
bool Link::has_slot_for_kernel() const {
  return kernel_chunks_ < std::max<std::int64_t>(settings_.slots - kSlotsKeptForUrgent - 1, 1);
}

bool Link::stage() {
  bool moved = false;
  if (!want_kernel_slot_.empty() && has_slot_for_kernel()) want_slot_.push(want_kernel_slot_.pop());
  while (!free_slots_.empty()) {
    Operation* op =
        free_slots_.size() > kSlotsKeptForUrgent ? want_slot_.pop() : want_slot_.pop(kHigh);
    if (!op) break;
    if (op->segment().way != Way::kCopies && op->priority != kHigh && !has_slot_for_kernel()) {
      want_kernel_slot_.push(op);
      continue;
    }
    want_kernel_slot_.remove(op);
    cut_into_slot(op);
    requeue(op);
    moved = true;
  }
  return moved;
}

void Link::cut_into_slot(Operation* op) {
  Chunk* chunk = new_chunk(op);
  chunk->slot = free_slots_.back();
  free_slots_.pop_back();
  const Segment& segment = op->segment();
  std::int64_t bytes = segment.way != Way::kMapped ? staged_bytes(*op)
                       : segment.direct            ? chunk_bytes()
                                                   : settings_.slot_bytes;
  if (chunk->upload && !segment.direct) fit_crew(*op);
  chunk->threads = threads_for(*op);
  chunk->part_bytes = std::clamp(bytes / std::max<std::int64_t>(chunk->threads, 1) / kPage * kPage,
                                 settings_.inline_bytes, settings_.part_bytes);
  chunk->is_by_kernel = segment.way != Way::kCopies;
  if (chunk->is_by_kernel) {
    cut_for_kernel(*chunk, bytes, settings_.device_ring + (chunk->slot - settings_.ring));
    ++kernel_chunks_;
    if (chunk->copies.empty()) --op->unsent_chunks;
  } else {
    cut_staged(*chunk, bytes);
  }
  op->unarranged_chunks += chunk->has_device_work();
  if (chunk->bytes <= settings_.inline_bytes || chunk->parts.empty()) chunk->threads = 0;
  // Waking the threads again would slow a big transfer, and spinning would double a small one's
  // cost.
  chunk->more_is_coming =
      op->is_flat_out || (op->step_bytes >= settings_.bulk_bytes &&
                          (op->uncut_bytes > 0 || op->is_prompt || !chunk->upload));
  chunk->style = style_of(*chunk);
  if (!chunk->upload || workers_.copy(chunk)) pass_on(chunk);
}

// Waking a thread costs about as much as copying `thread_bytes` does, but in a program that copies
// flat out the threads are awake already. A transfer that has the link to itself and is worth only
// one thread needs none, since the engine has nothing else to do.
std::int64_t Link::threads_for(const Operation& op) const {
  std::int64_t worth = op.step_bytes / settings_.thread_bytes;
  if (op.is_flat_out) worth = op.step_bytes * kAwakeThreadsPerWake / settings_.thread_bytes;
  if (worth < 2 && transfers_ == 1) return 0;
  return std::clamp<std::int64_t>(worth, 1, crew_);
}

// Uses the fewest threads that keep ahead of the link. An upload's end needs them all, since it is
// written in a slower way.
void Link::fit_crew(const Operation& op) {
  std::int64_t ready = sent_.size() + op.sendable.size();
  if (op.uncut_bytes < settings_.tail_bytes || ready <= kFewReady) {
    crew_ = std::min(crew_ + 2, settings_.copy_threads);
  } else if (ready >= kManyReady) {
    crew_ = std::max<std::int64_t>(crew_ - 1, 1);
  }
}

// The size of the next staged chunk. Even a middling array gets several, so that staging overlaps
// the link. Staging the first and the last overlaps nothing, so chunks shrink towards both ends.
std::int64_t Link::staged_bytes(const Operation& op) const {
  std::int64_t bytes = std::min(op.step_bytes / kChunksPerTransfer, op.step_bytes - op.uncut_bytes);
  if (want_slot_.empty()) bytes = std::min(bytes, op.uncut_bytes / kTaper);
  return std::min(std::max(bytes / kPage * kPage, 2 * settings_.part_bytes), settings_.slot_bytes);
}

// Downloads bypass the caches, which saves reading the user's array first. Uploads fill slots
// through the caches, which saves two trips to memory. But the link reads a core's own cache
// slowly, and no later chunk evicts an upload's last ones, so those are moved to the shared cache.
CopyStyle Link::style_of(const Chunk& chunk) const {
  if (chunk.threads == 0) return CopyStyle::kCached;
  if (!chunk.upload || !settings_.caches_slots) return CopyStyle::kStreaming;
  bool is_last = want_slot_.empty() && chunk.op->uncut_bytes < settings_.tail_bytes;
  return is_last ? CopyStyle::kDemoted : CopyStyle::kCached;
}

bool Link::send() {
  if (want_link_.empty()) return false;
  std::int64_t limit = chunk_bytes(), batched = 0;
  // Small chunks share one event. An urgent one may go even when two others are in flight.
  while (batched < settings_.inline_bytes && copies_in_flight_ < kMaxCopiesInFlight &&
         bytes_in_flight_ < 3 * limit) {
    bool has_room = 2 * bytes_in_flight_ <= 3 * limit;
    Operation* op = has_room ? want_link_.pop() : want_link_.pop(kHigh);
    if (!op) break;
    if (op->sendable.empty()) {
      op->sendable.push_back(new_chunk(op));
      cut_direct(*op->sendable.back(), limit);
      op->unarranged_chunks += op->sendable.back()->has_device_work();
    }
    Chunk* chunk = op->sendable.front();
    op->sendable.pop_front();
    if (!chunk->upload && chunk->has_device_work()) {
      for_device_.push_back(chunk);
    } else {
      send_chunk(chunk);
      batched += chunk->bytes;
    }
    requeue(op);
  }
  if (batched == 0) return false;
  stream_.mark();
  expect_if_near();
  return true;
}

void Link::send_chunk(Chunk* chunk) {
  chunk->op->stamp(Operation::kIssued);
  // First, or a thread that is paused in between would find the link faster than it is, for good.
  pace_.note_sent(chunk->bytes, sent_.empty());
  Status status = stream_.copy(direction_, chunk->copies);
  if (status.failed()) chunk->op->fail(status);
  --chunk->op->unsent_chunks;
  chunk->ticket = stream_.next_ticket();
  sent_.push_back(chunk);
  is_expected_ = false;
  bytes_in_flight_ += chunk->bytes;
  copies_in_flight_ += chunk->copies.size();
}

bool Link::work_on_device() {
  if (for_device_.empty()) return false;
  for (Chunk* chunk : for_device_) {
    Operation* op = chunk->op;
    if (chunk->copies.empty()) op->stamp(Operation::kIssued);
    Status status = arrange_chunk(*chunk);
    if (status.failed()) op->fail(status);
    chunk->device_copies.clear();
    chunk->arrangements.clear();
    --op->unarranged_chunks;
    chunk->ticket = device_stream_.mark();
    on_device_.push_back(chunk);
    if ((chunk->upload || chunk->copies.empty()) && !op->has_segment()) expect(chunk->bytes);
  }
  for_device_.clear();
  return true;
}

Status Link::arrange_chunk(const Chunk& chunk) {
  for (const Copy2D& piece : chunk.device_copies) {
    Status status = device_stream_.copy_on_device(piece);
    if (status.failed()) return status;
  }
  for (auto [segment, offset, bytes, slot] : chunk.arrangements) {
    Strided flat = Strided::flat(slot, bytes);
    Stretch array{segment->device, offset};
    Stretch other = slot ? Stretch{flat, 0} : Stretch{segment->other, offset};
    Status status = arrange(device_stream_, settings_.kernels, chunk.upload ? array : other,
                            chunk.upload ? other : array, bytes, segment->way == Way::kMapped);
    if (status.failed()) return status;
  }
  return {};
}

Clock::duration Link::time_to_spare() const {
  bool is_only_sending = on_device_.empty() && probing_.empty() && !sent_.empty();
  return is_only_sending ? pace_.time_to_spare() : Clock::duration::zero();
}

// The loop sleeps through a long transfer, and is woken as its last chunk is about to arrive.
void Link::expect_if_near() {
  if (is_expected_ || sent_.empty() || time_to_spare() > Clock::duration::zero()) return;
  is_expected_ = true;
  auto is_last = [](Chunk* chunk) {
    return !chunk->op->has_segment() && !chunk->op->unsent_chunks;
  };
  if (std::any_of(sent_.begin(), sent_.end(), is_last)) expect(bytes_in_flight_);
}

// Keeps the loop awake until these bytes have crossed, unless the copy threads need its core.
void Link::expect(std::int64_t bytes) {
  if (settings_.crowded && !workers_.are_asleep()) return;
  outbox_.expect(kLinkLatency + Microseconds(bytes / kSlowBytesPerMicrosecond));
}

Chunk* Link::new_chunk(Operation* op) {
  if (idle_chunks_.empty()) {
    chunks_.push_back(std::make_unique<Chunk>());
    idle_chunks_.push_back(chunks_.back().get());
  }
  Chunk* chunk = idle_chunks_.back();
  idle_chunks_.pop_back();
  chunk->op = op;
  chunk->upload = direction_ == StepKind::kUpload;
  ++op->live_chunks, ++op->unsent_chunks;
  return chunk;
}

void Link::recycle(Chunk* chunk) {
  --chunk->op->live_chunks;
  kernel_chunks_ -= std::exchange(chunk->is_by_kernel, false);
  if (chunk->slot) free_slots_.push_back(chunk->slot);
  chunk->slot = 0;
  chunk->bytes = 0;
  chunk->copies.clear();
  chunk->device_copies.clear();
  chunk->arrangements.clear();
  chunk->parts.clear();
  idle_chunks_.push_back(chunk);
}

// Puts an operation in the queues for what it needs next, or finishes it.
void Link::requeue(Operation* op) {
  bool more = op->has_segment() && !op->stopped();
  if (op->stopped()) {
    want_slot_.remove(op);
    want_kernel_slot_.remove(op);
    want_link_.remove(op);
    auto is_anothers = [op](Chunk* chunk) { return chunk->op != op; };
    auto own = std::stable_partition(for_device_.begin(), for_device_.end(), is_anothers);
    op->sendable.insert(op->sendable.end(), own, for_device_.end());
    for_device_.erase(own, for_device_.end());
    for (Chunk* chunk : op->sendable) recycle(chunk);
    op->sendable.clear();
  }
  bool needs_slot = more && !(op->segment().direct && op->segment().way == Way::kCopies);
  bool is_ahead =
      needs_slot && op->segment().way == Way::kMapped && op->live_chunks >= kMappedChunksAhead;
  if (needs_slot && !is_ahead) want_slot_.push(op);
  bool may_cut = more && !needs_slot &&
                 (!op->segment().behind_scratch || op->live_chunks < kScratchChunksAhead);
  if (!op->sendable.empty() || may_cut) want_link_.push(op);
  if (!more && op->live_chunks == 0) {
    --transfers_;
    finished_.push_back(op);
  }
}

// Big chunks lose less of the link between copies; small ones keep others' waits short.
std::int64_t Link::chunk_bytes() const {
  bool shared = transfers_ > 1 || Clock::now() < expect_urgent_until_;
  return shared ? settings_.shared_chunk_bytes : settings_.lone_chunk_bytes;
}

}  // namespace asyncuda
