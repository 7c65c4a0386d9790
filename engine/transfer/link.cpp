#include "transfer/link.h"

#include <algorithm>

namespace asyncuda {
namespace {

// Below this, staging costs less than asking the driver whether the memory is pinned.
constexpr std::int64_t kSmallestDirect = 32 * 1024;
constexpr std::size_t kMaxCopiesInFlight = 256;
constexpr std::int64_t kChunksPerTransfer = 8, kTaper = 4;
constexpr std::int64_t kPage = 4096;
constexpr std::int64_t kAwakeThreadsPerWake = 10;
constexpr std::size_t kSlotsKeptForUrgent = 1;
constexpr int kScratchChunksAhead = 4;
constexpr std::int64_t kSlowBytesPerMicrosecond = 10'000;  // PCIe 3.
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
      device_stream_(driver, events,
                     settings.link_streams[direction == StepKind::kUpload ? 1 : 3]) {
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
  if (op->stopped() || (!op->has_segment() && op->unsent_chunks == 0)) return;
  unsorted_.remove(op);
  op->withdraw();
  requeue(op);
}

void Link::reprioritize(Operation* op) {
  want_slot_.reprioritize(op);
  want_link_.reprioritize(op);
}

void Link::on_copied(Chunk* chunk) {
  Operation* op = chunk->op;
  chunk->upload ? op->sendable.push_back(chunk) : recycle(chunk);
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
    if (!chunk->device_copies.empty() && !op->stopped()) {
      copy_on_device(chunk);
      continue;
    }
    bool must_empty_slot = !chunk->upload && chunk->slot && !op->stopped();
    if (must_empty_slot && !workers_.copy(chunk)) continue;
    recycle(chunk);
    requeue(op);
  }
  expect_if_near();
  while (!on_device_.empty() && device_stream_.has_reached(on_device_.front()->ticket)) {
    Chunk* chunk = on_device_.front();
    on_device_.pop_front();
    Operation* op = chunk->op;
    chunk->upload ? recycle(chunk) : op->sendable.push_back(chunk);
    requeue(op);
    moved = true;
  }
  return moved;
}

bool Link::issue() {
  bool sent = send();  // First, so that the link is not idle while chunks are cut.
  bool staged = stage();
  return (staged && send()) || staged || sent;
}

// CUDA refuses a copy that is only partly pinned, or that spans two registrations.
bool Link::is_pinned(const Strided& host) {
  auto [low, high] = host.bounds();
  unsigned type = 0;
  Address start = 0;
  std::size_t size = 0;
  int attributes[] = {kPointerMemoryType, kPointerRangeStart, kPointerRangeSize};
  void* values[] = {&type, &start, &size};
  Status status = CUDA_CALL(driver_, cuPointerGetAttributes, 3, attributes, values, low);
  return !status.failed() && type == kHostMemory && start <= low && high <= start + size;
}

void Link::sort_segments(Operation* op) {
  op->step_bytes = 0;
  for (Segment& segment : op->step().segments) {
    segment.direct = segment.direct && segment.bytes >= kSmallestDirect && is_pinned(segment.other);
    op->step_bytes += segment.bytes;
  }
  op->uncut_bytes = op->step_bytes;
}

bool Link::stage() {
  bool moved = false;
  while (Operation* op = unsorted_.pop()) {
    sort_segments(op);
    requeue(op);
    moved = true;
  }
  while (!free_slots_.empty()) {
    Operation* op =
        free_slots_.size() > kSlotsKeptForUrgent ? want_slot_.pop() : want_slot_.pop(kHigh);
    if (!op) break;
    Chunk* chunk = new_chunk(op);
    chunk->slot = free_slots_.back();
    free_slots_.pop_back();
    std::int64_t bytes = staged_bytes(*op);
    chunk->threads = threads_for(*op);
    chunk->part_bytes =
        std::clamp(bytes / std::max<std::int64_t>(chunk->threads, 1) / kPage * kPage,
                   settings_.inline_bytes, settings_.part_bytes);
    cut_staged(*chunk, bytes);
    if (chunk->bytes <= settings_.inline_bytes) chunk->threads = 0;
    // Waking the threads again would slow a big transfer, and spinning would double a small one's
    // cost.
    chunk->more_is_coming =
        op->is_flat_out || (op->step_bytes >= settings_.bulk_bytes &&
                            (op->uncut_bytes > 0 || op->is_prompt || !chunk->upload));
    chunk->style = style_of(*chunk);
    if (!chunk->upload || workers_.copy(chunk)) op->sendable.push_back(chunk);
    requeue(op);
    moved = true;
  }
  return moved;
}

// Waking a thread costs about as much as copying `thread_bytes` does, but in a program that copies
// flat out the threads are awake already. A transfer that has the link to itself and is worth only
// one thread needs none, since the engine has nothing else to do.
std::int64_t Link::threads_for(const Operation& op) const {
  std::int64_t worth = op.step_bytes / settings_.thread_bytes;
  if (op.is_flat_out) worth = op.step_bytes * kAwakeThreadsPerWake / settings_.thread_bytes;
  if (worth < 2 && transfers_ == 1) return 0;
  bool upload = direction_ == StepKind::kUpload;
  return std::clamp<std::int64_t>(worth, 1,
                                  upload ? settings_.copy_threads : settings_.download_threads);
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
    }
    Chunk* chunk = op->sendable.front();
    op->sendable.pop_front();
    if (!chunk->upload && !chunk->device_copies.empty()) {
      copy_on_device(chunk);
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
  Status status = stream_.copy(direction_, chunk->copies);
  if (status.failed()) chunk->op->fail(status);
  --chunk->op->unsent_chunks;
  chunk->ticket = stream_.next_ticket();
  pace_.note_sent(chunk->bytes, sent_.empty());
  sent_.push_back(chunk);
  is_expected_ = false;
  bytes_in_flight_ += chunk->bytes;
  copies_in_flight_ += chunk->copies.size();
}

void Link::copy_on_device(Chunk* chunk) {
  for (const Copy2D& piece : chunk->device_copies) {
    Status status = device_stream_.copy_on_device(piece);
    if (status.failed()) chunk->op->fail(status);
  }
  chunk->device_copies.clear();
  chunk->ticket = device_stream_.mark();
  on_device_.push_back(chunk);
  if (chunk->upload && !chunk->op->has_segment()) expect(chunk->bytes);
}

Clock::duration Link::time_to_spare() const {
  return on_device_.empty() && !sent_.empty() ? pace_.time_to_spare() : Clock::duration::zero();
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
  if (chunk->slot) free_slots_.push_back(chunk->slot);
  chunk->slot = 0;
  chunk->bytes = 0;
  chunk->copies.clear();
  chunk->device_copies.clear();
  chunk->parts.clear();
  idle_chunks_.push_back(chunk);
}

// Puts an operation in the queues for what it needs next, or finishes it.
void Link::requeue(Operation* op) {
  bool more = op->has_segment() && !op->stopped();
  if (op->stopped()) {
    want_slot_.remove(op);
    want_link_.remove(op);
    for (Chunk* chunk : op->sendable) recycle(chunk);
    op->sendable.clear();
  }
  if (more && !op->segment().direct) want_slot_.push(op);
  bool may_cut = more && op->segment().direct &&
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
