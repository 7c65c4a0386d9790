// Hands runs to the Python threads that call users' functions, each with the stream that it is
// lent.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "base/operation.h"

namespace asyncuda {

class RunThreads {
 public:
  struct Run {
    Id id;
    Handle stream;
  };

  explicit RunThreads(std::int64_t count) : free_(count + 1) {}

  // For the engine's thread. One more run than there are threads is handed over, so that a thread
  // goes straight from one to the next. The rest wait in the engine, in order of priority.
  bool has_free() const { return free_ > 0; }
  void hand_over(Run run) {
    --free_;
    std::unique_lock lock(mutex_);
    runs_.push_back(run);
    lock.unlock();
    changed_.notify_one();
  }
  // Returns whether no thread had taken it yet.
  bool take_back(Id id) {
    std::lock_guard lock(mutex_);
    auto found = std::find_if(runs_.begin(), runs_.end(), [id](Run run) { return run.id == id; });
    if (found == runs_.end()) return false;
    runs_.erase(found);
    ++free_;
    return true;
  }
  void note_return() { ++free_; }
  void stop() {
    std::lock_guard lock(mutex_);
    stopped_ = true;
    changed_.notify_all();
  }

  // For the run threads. It blocks, and gives nothing once the engine has stopped.
  std::optional<Run> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopped_ || !runs_.empty(); });
    if (stopped_) return std::nullopt;
    Run run = runs_.front();
    runs_.pop_front();
    return run;
  }

 private:
  std::int64_t free_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Run> runs_;
  bool stopped_ = false;
};

}  // namespace asyncuda
