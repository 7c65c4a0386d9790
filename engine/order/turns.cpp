#include "order/turns.h"

namespace asyncuda {

void Turns::offer(Operation* op) {
  auto lock = lock_eagerly(mutex_);
  if (taken_early_.count(op->id)) return;
  lines_[op->priority].emplace(op->id, op->step().taker);
  announce();
}

bool Turns::take_back(Id id) {
  auto lock = lock_eagerly(mutex_);
  if (!remove(id)) return false;
  announce();
  return true;
}

void Turns::forget(Id id) {
  auto lock = lock_eagerly(mutex_);
  taken_early_.erase(id);
}

void Turns::stop() {
  std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

Id Turns::take_on_thread() {
  std::unique_lock lock(mutex_);
  Id id = 0;
  changed_.wait(lock, [&] { return stopped_ || (id = take(false)); });
  return id;
}

Id Turns::take_on_loop() {
  auto lock = lock_eagerly(mutex_);
  return stopped_ ? 0 : take(true);
}

Id Turns::take_early(Id id) {
  auto lock = lock_eagerly(mutex_);
  if (stopped_) return 0;
  // A run may still hold it, between queueing its work and passing it on.
  ++holders_, is_shared_ = false;
  if (!remove(id)) taken_early_.insert(id);
  return id;
}

void Turns::pass() {
  auto lock = lock_eagerly(mutex_);
  --holders_;
  announce();
}

void Turns::hold(bool on) {
  auto lock = lock_eagerly(mutex_);
  holds_ += on ? 1 : -1;
  announce();
}

// The line whose first operation may take the turn now, if there is one.
Turns::Line* Turns::next_line() {
  Line* next = nullptr;
  for (int priority = 0; priority < kPriorities; ++priority) {
    if (!lines_[priority].empty() && (!next || passed_over_[priority] + 1 >= kMostPassedOver))
      next = &lines_[priority];
  }
  if (!next || holds_) return nullptr;
  return !holders_ || (is_shared_ && next->begin()->second == Taker::kRun) ? next : nullptr;
}

Id Turns::take(bool on_loop) {
  Line* line = next_line();
  if (!line || (line->begin()->second == Taker::kLoop) != on_loop) return 0;
  auto [id, taker] = *line->begin();
  for (int priority = 0; priority < kPriorities; ++priority) {
    bool waits_on = &lines_[priority] != line && !lines_[priority].empty();
    passed_over_[priority] = waits_on ? passed_over_[priority] + 1 : 0;
  }
  line->erase(line->begin());
  ++holders_, is_shared_ = taker == Taker::kRun;
  announce();
  return id;
}

bool Turns::remove(Id id) {
  return std::any_of(std::begin(lines_), std::end(lines_), [id](Line& at) { return at.erase(id); });
}

void Turns::announce() {
  Line* line = next_line();
  if (line) line->begin()->second == Taker::kLoop ? outbox_.nudge() : changed_.notify_one();
}

}  // namespace asyncuda
