// When the work on the GPU will end, if it takes as long as it did the last time.
//
// The engine sleeps until shortly before then, and polls through the end. If the guess is wrong,
// its usual naps still bound how late it notices.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "base/operation.h"

namespace asyncuda {

class Forecast {
 public:
  struct Window {
    Clock::time_point from, until;
    Clock::duration expected;
  };

  // Work with equal keys is taken to be alike. With a key of zero, nothing is expected.
  void begin(Id id, std::uint64_t key) {
    if (key && running_.size() < kMostRunning) running_.push_back({id, key, Clock::now()});
  }

  void end(Id id) {
    auto work =
        std::find_if(running_.begin(), running_.end(), [id](Work at) { return at.id == id; });
    if (work == running_.end()) return;
    if (durations_.size() >= kMostKnown) durations_.clear();
    Clock::time_point now = Clock::now();
    if (work == running_.begin()) durations_[work->key] = now - start_of(*work);
    last_end_ = now;
    running_.erase(work);
  }

  std::size_t running() const { return running_.size(); }

  std::optional<Window> window() const {
    auto known = running_.empty() ? durations_.end() : durations_.find(running_.front().key);
    if (known == durations_.end()) return std::nullopt;
    Clock::duration expected = known->second, margin = expected / 20 + kWaking;
    Clock::time_point start = start_of(running_.front()), due = start + expected;
    return Window{expected < kTooShortToSleep ? start : due - margin, due + margin, expected};
  }

 private:
  struct Work {
    Id id;
    std::uint64_t key;
    Clock::time_point issued;
  };

  static constexpr std::size_t kMostRunning = 64, kMostKnown = 1024;
  static constexpr auto kWaking = Microseconds(120), kTooShortToSleep = Microseconds(400);

  Clock::time_point start_of(const Work& work) const { return std::max(work.issued, last_end_); }

  std::deque<Work> running_;
  std::unordered_map<std::uint64_t, Clock::duration> durations_;
  Clock::time_point last_end_;
};

}  // namespace asyncuda
