#include "streams/stream_pool.h"

#include <algorithm>

#include "streams/copy_kernels.h"

namespace asyncuda {
namespace {

// Streams are kept shallow: one blocks its caller at about a thousand queued items, and what is
// issued cannot be withdrawn.
constexpr std::size_t kMaxKernels = 32;
constexpr int kMaxCopies = 128;
constexpr std::int64_t kLargestArranged = 64 << 20;

// Issues the next stretch of a copy, a fill or a small upload.
Status issue_segments(Stream& stream, const CopyKernels& kernels, Operation& op) {
  Status status;
  for (int i = 0; i < kMaxCopies && op.has_segment() && !status.failed(); ++i) {
    const Segment& segment = op.segment();
    std::int64_t left = segment.bytes - op.offset;
    if (op.step().kind == StepKind::kZero) {
      status = stream.zero(segment.device.base, left);
      op.consume(left);
    } else if (op.slot) {
      status = stream.copy(StepKind::kUpload, Copy2D{segment.device.base, op.slot, left, 1, 0, 0});
      op.consume(left);
    } else if (const KernelOrder* order = segment.by_kernel.get()) {
      std::int64_t bytes = std::min(left, kLargestArranged);
      Strided source = order->other;
      source.index = order->other_index;
      status =
          arrange(stream, kernels, {order->device, op.offset}, {source, op.offset}, bytes, false);
      op.consume(bytes);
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

StreamPool::StreamPool(const std::vector<Handle>& handles, const CopyKernels& kernels,
                       Driver& driver, EventPool& events, Finished& finished)
    : kernels_(kernels), finished_(finished) {
  for (Handle handle : handles) all_.push_back({Stream(driver, events, handle), {}});
  for (Leased& leased : all_) idle_.push_back(&leased);
}

void StreamPool::start(Operation* op) {
  op->pool = this;
  waiting_.push(op);
}

bool StreamPool::take_back(Operation* op) { return waiting_.remove(op); }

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
      moved = true;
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
  Step& step = op->step();
  op->stamp(Operation::kIssued);
  bool is_kernel = step.kind == StepKind::kLaunch;
  Status status = is_kernel ? stream.launch(step) : issue_segments(stream, kernels_, *op);
  if (status.failed()) op->fail(status);
  if (status.failed() && is_kernel) return finished_.push_back(op);
  if (!op->stopped()) op->stream = &stream;  // Or work that needs it could be chained behind it.
  leased.issued.push_back({op, stream.mark()});
}

bool StreamPool::in_flight() const {
  return std::any_of(busy_.begin(), busy_.end(), [](auto* each) { return !each->issued.empty(); });
}

void StreamPool::synchronize() {
  for (Leased* leased : busy_) leased->stream.synchronize();
}

}  // namespace asyncuda
