#include "streams/fences.h"

#include <algorithm>

namespace asyncuda {

void Fences::start(Operation* op) {
  fences_.push_back({op, op->step().kind == StepKind::kEventFence ? op->step().handle : nullptr});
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
  if (fence.event && fence.op->step().kind == StepKind::kStreamFence)
    events_.give_back(fence.event);
}

bool Fences::poll(bool held) {
  std::size_t kept = 0;
  for (Fence& fence : fences_) {
    Status status = check(fence, held);
    if (status.code == kNotReady) {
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
