#include "streams/recordings.h"

#include <utility>

namespace asyncuda {

bool Recordings::acquire(Operation* op) {
  if (op->recording >= 0) return true;
  const Replay& replay = *op->step().replay;
  auto [found, is_new] = graphs_.try_emplace(replay.graph);
  auto& [free, waiting] = found->second;
  for (int i = replay.recordings.size(); is_new && i > 0; --i) free.push_back(i - 1);
  if (free.empty()) {
    waiting.push(op);
    return false;
  }
  op->recording = free.back();
  free.pop_back();
  return true;
}

bool Recordings::take_back(Operation* op) {
  if (!op->step().replay) return false;
  auto found = graphs_.find(op->step().replay->graph);
  return found != graphs_.end() && found->second.waiting.remove(op);
}

Operation* Recordings::release(Operation* op) {
  if (op->recording < 0) return nullptr;
  const Replay& replay = *op->step().replay;
  auto& [free, waiting] = graphs_.at(replay.graph);
  int recording = std::exchange(op->recording, -1);
  if (Operation* next = waiting.pop()) {
    next->recording = recording;
    return next;
  }
  free.push_back(recording);
  if (free.size() == replay.recordings.size()) graphs_.erase(replay.graph);
  return nullptr;
}

}  // namespace asyncuda
