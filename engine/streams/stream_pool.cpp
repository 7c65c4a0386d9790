#include "streams/stream_pool.h"

namespace asyncuda {
namespace {

// Streams are kept shallow: one blocks its caller at about a thousand queued items, and what is
// issued cannot be withdrawn.
constexpr std::size_t kMaxKernels = 32;
constexpr int kMaxCopies = 128;

// Issues the next stretch of a copy or a fill.
Status issue_segments(Stream& stream, Operation& op) {
  Status status;
  for (int i = 0; i < kMaxCopies && op.has_segment() && !status.failed(); ++i) {
    const Segment& segment = op.segment();
    std::int64_t left = segment.bytes - op.offset;
    if (op.step().kind == StepKind::kZero) {
      status = stream.zero(segment.device.base, left);
      op.consume(left);
    } else {
      Copy2D piece =
          next_copy(segment.device, op.offset, segment.other, op.offset, left, Mover::kCuda);
      status = stream.copy_on_device(piece);
      op.consume(piece.bytes());
    }
  }
  return status;
}

}  // namespace

StreamPool::StreamPool(const std::vector<Handle>& handles, Driver& driver, EventPool& events,
                       Finished& finished)
    : finished_(finished) {
  for (Handle handle : handles) all_.push_back({Stream(driver, events, handle), {}});
  for (Leased& leased : all_) idle_.push_back(&leased);
}

bool StreamPool::chain(Operation* op) {
  if (!waiting_.empty()) return false;  // Or one task could keep its stream for ever.
  for (Leased* leased : busy_) {
    if (&leased->stream != op->previous->stream) continue;
    if (leased->issued.size() >= kMaxKernels) return false;
    issue_on(*leased, op);
    return true;
  }
  return false;
}

bool StreamPool::poll() {
  bool moved = false;
  for (std::size_t i = 0; i < busy_.size();) {
    auto& [stream, issued] = *busy_[i];
    while (!issued.empty() && stream.has_reached(issued.front().ticket)) {
      Operation* op = issued.front().op;
      issued.pop_front();
      op->stream = nullptr;
      if (!issued.empty())
        issued.front().op->stamp(Operation::kIssued, true);  // Its turn has come.
      if (op->has_segment() && op->cancelled) op->withdraw();
      op->has_segment() && !op->stopped() ? waiting_.push(op) : finished_.push_back(op);
      moved = true;
    }
    if (issued.empty()) {
      idle_.push_back(busy_[i]);
      busy_[i] = busy_.back();
      busy_.pop_back();
    } else {
      ++i;
    }
  }
  return moved;
}

Operation* StreamPool::issue() {
  if (idle_.empty() || waiting_.empty()) return nullptr;
  Operation* op = waiting_.pop();
  busy_.push_back(idle_.back());
  idle_.pop_back();
  issue_on(*busy_.back(), op);
  return op;
}

void StreamPool::issue_on(Leased& leased, Operation* op) {
  Stream& stream = leased.stream;
  op->stamp(Operation::kIssued);
  bool is_kernel = op->step().kind == StepKind::kLaunch;
  Status status = is_kernel ? stream.launch(op->step()) : issue_segments(stream, *op);
  if (status.failed()) op->fail(status);
  if (status.failed() && is_kernel) return finished_.push_back(op);
  op->stream = &stream;
  leased.issued.push_back({op, stream.mark()});
}

void StreamPool::synchronize() {
  for (Leased* leased : busy_) leased->stream.synchronize();
}

}  // namespace asyncuda
