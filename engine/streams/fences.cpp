#include "streams/fences.h"

#include <algorithm>

namespace asyncuda {

void Fences::start(Operation* op) {
  const Step& step = op->step();
  Handle event = step.kind == StepKind::kEventFence ? step.handle
                 : step.kind == StepKind::kTurn     ? *op->turn_event
                                                    : nullptr;
  fences_.push_back({op, event, !event});
}

bool Fences::take_back(Operation* op) {
  auto is_its = [op](const Fence& fence) { return fence.op == op; };
  auto found = std::find_if(fences_.begin(), fences_.end(), is_its);
  if (found == fences_.end()) return false;
  give_back_event(*found);
  fences_.erase(found);
  return true;
}

void Fences::give_back_event(const Fence& fence) {
  if (fence.event && fence.is_own) events_.give_back(fence.event);
}

bool Fences::poll(bool held) {
  std::size_t kept = 0;
  bool is_line_busy = false;  // Turns in line end in order, so only the first is asked.
  for (Fence& fence : fences_) {
    bool is_in_line = fence.op->step().is_in_line;
    Status status = is_in_line && is_line_busy ? Status{kNotReady} : check(fence, held);
    if (status.code == kNotReady) {
      is_line_busy |= is_in_line;
      fences_[kept++] = fence;
      continue;
    }
    if (status.failed()) fence.op->fail(status);
    give_back_event(fence);
    finished_.push_back(fence.op);
  }
  bool moved = kept < fences_.size();
  fences_.resize(kept);
  return moved;
}

Status Fences::check(Fence& fence, bool held) {
  if (!fence.event) {
    if (held) return {kNotReady};
    // Wait out a graph capture: our event would join the graph, and a query would then break it.
    Handle stream = fence.op->step().handle;
    int capturing = 0;
    Status status = CUDA_CALL(driver_, cuStreamIsCapturing, stream, &capturing);
    if (capturing || status.code == kCaptureImplicit) return {kNotReady};
    if (!status.failed()) status = events_.record(stream, &fence.event);
    if (status.failed()) return status;
  }
  return CUDA_CALL(driver_, cuEventQuery, fence.event);
}

}  // namespace asyncuda
