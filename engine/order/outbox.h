// Completions on their way to the loop, and the eventfd that wakes it.
#pragma once

#include <sys/eventfd.h>

#include <atomic>
#include <vector>

#include "base/mailbox.h"
#include "base/settings.h"
#include "order/graph.h"

namespace asyncuda {

class Outbox {
 public:
  explicit Outbox(const Settings& settings) : settings_(settings) {}

  void publish(std::vector<Completion>& batch) {
    if (!batch.empty() && completions_.post_all(batch)) eventfd_write(settings_.wakeup_fd, 1);
  }
  void take(std::vector<Completion>& taken) { completions_.take(taken); }
  std::size_t count() const { return completions_.count(); }
  bool has_completions() const { return completions_.has_mail(); }

  // Wakes the loop with no completion, even if it is spinning for one.
  void nudge() {
    is_nudged_.store(true, std::memory_order_relaxed);  // Only a hint.
    eventfd_write(settings_.wakeup_fd, 1);
  }

  // Says that a completion is near, so that the loop keeps turning and running its other tasks.
  // A sleeping loop takes 25 to 200 µs to wake, and then runs on cold caches.
  void expect(Clock::duration within) {
    if (!settings_.stays_awake) return;
    Clock::time_point now = Clock::now(), before = until_.load(std::memory_order_relaxed);
    until_.store(std::max(before, now + within), std::memory_order_relaxed);  // Only a hint.
    if (before < now) eventfd_write(settings_.wakeup_fd, 1);
  }
  void expect_at_most(Clock::duration within) {
    Clock::time_point before = until_.load(std::memory_order_relaxed);
    until_.store(std::min(before, Clock::now() + within), std::memory_order_relaxed);
  }
  bool is_expecting() const { return Clock::now() < until_.load(std::memory_order_relaxed); }

  // For a loop with nothing else to do: returns with the next completion, or after `longest`.
  void spin_for_next(Clock::duration longest) {
    Clock::time_point give_up = Clock::now() + longest;
    while (!has_completions() && !is_nudged_.load(std::memory_order_relaxed) &&
           Clock::now() < give_up)
      relax(settings_.crowded);
    is_nudged_.store(false, std::memory_order_relaxed);
  }

 private:
  const Settings& settings_;
  Mailbox<Completion> completions_;
  std::atomic<Clock::time_point> until_{};
  std::atomic<bool> is_nudged_{false};
};

}  // namespace asyncuda
