// Learns how fast a link is, so that the engine can sleep through a long copy.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/mailbox.h"

namespace asyncuda {

class Pace {
 public:
  void note_sent(std::int64_t bytes, bool was_idle) {
    if (was_idle) busy_since_ = Clock::now(), bytes_ = 0;
    bytes_ += bytes;
    if (fastest_ == 0 || (was_idle && bytes < kSmallestTimed)) {
      wake_at_ = {};
      return;
    }
    wake_at_ = std::max(wake_at_, Clock::now() - kWaking) + soonest(bytes);
  }

  // These bytes have not begun to cross. Saying so keeps a slow link's lag from adding up.
  void note_waiting(std::int64_t bytes) {
    if (fastest_ > 0) wake_at_ = std::max(wake_at_, Clock::now() - kWaking + soonest(bytes));
  }

  // Only the best rate counts, since looking late makes the link seem slower than it is.
  void note_drained() {
    if (bytes_ < kSmallestTimed) return;
    std::chrono::duration<double, std::micro> took = Clock::now() - busy_since_;
    fastest_ = std::max(fastest_, bytes_ / took.count());
    wake_at_ = {};
  }

  Clock::duration time_to_spare() const {
    if (wake_at_ == Clock::time_point{}) return {};
    Clock::duration left = wake_at_ - Clock::now();
    return left < kShortestSleep ? Clock::duration::zero() : left;
  }

 private:
  Clock::duration soonest(std::int64_t bytes) const {
    std::chrono::duration<double, std::micro> time(kTrusted * bytes / fastest_);
    return std::chrono::duration_cast<Clock::duration>(time);
  }

  static constexpr std::int64_t kSmallestTimed = 8 << 20;
  static constexpr double kTrusted = 0.9;
  static constexpr auto kWaking = Microseconds(300), kShortestSleep = Microseconds(100);

  Clock::time_point busy_since_, wake_at_;
  std::int64_t bytes_ = 0;
  double fastest_ = 0;  // Bytes in a microsecond.
};

}  // namespace asyncuda
