// The threads that move bytes between users' arrays and staging slots. They never call CUDA.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "base/settings.h"
#include "transfer/chunk.h"

namespace asyncuda {

class CopyWorkers {
 public:
  // `on_copied` is called, on the thread that copied it, when the last part of a chunk is done.
  CopyWorkers(const Settings& settings, std::function<void(Chunk*)> on_copied)
      : settings_(settings), on_copied_(std::move(on_copied)) {}
  ~CopyWorkers() { stop(); }

  void start();
  // Waits for the parts being copied, and drops the rest.
  void stop();

  // Copies a chunk that needs no thread at once, and returns true. Hands any other to the threads.
  bool copy(Chunk* chunk);
  // Copies a waiting share on the engine's thread, unless that may be slow. Returns whether it did.
  bool help();
  bool are_asleep() const { return sleepers_.load(std::memory_order_relaxed) == threads_.size(); }

 private:
  struct Share {
    Chunk* chunk;
    std::size_t first, end;  // Its parts.
  };

  void work();
  void finish(const Share& share);
  // Both need the mutex.
  std::deque<Share>& next_line() { return urgent_.empty() ? ordinary_ : urgent_; }
  Share pop();
  bool take(Share& share);
  bool should_spin() const;
  void run(const Share& share) const;

  const Settings& settings_;
  std::function<void(Chunk*)> on_copied_;
  std::vector<std::thread> threads_;
  Clock::time_point helps_from_;  // After a slow share, as from a cold file, the engine holds off.

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::deque<Share> urgent_, ordinary_;
  std::atomic<std::size_t> sleepers_{0};  // Changed under the mutex; a hint outside it.
  std::size_t wakes_ = 0;  // Sleepers that were told to wake, and already count as awake.
  struct Crew {  // Only hints: how many may spin for a direction's next chunk, and until when.
    std::atomic<std::size_t> size{0};
    std::atomic<Clock::time_point> until{};
  } crews_[2];
  bool stopping_ = false;
  std::atomic<std::size_t> queued_{0};  // A hint for spinners; the mutex orders the shares.
};

}  // namespace asyncuda
