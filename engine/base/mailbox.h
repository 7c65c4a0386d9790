// A queue that many threads post to, and one thread empties, polls and sleeps on.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace asyncuda {

using Clock = std::chrono::steady_clock;
using Microseconds = std::chrono::microseconds;

// One turn of a spin loop. With few CPUs, the thread being waited for may need this one.
inline void relax(bool crowded) {
  if (crowded) return std::this_thread::yield();
#if defined(__x86_64__)
  for (int i = 0; i < 4; ++i) __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// The engine's locks are held for nanoseconds, and sleeping on one costs tens of microseconds.
inline std::unique_lock<std::mutex> lock_eagerly(std::mutex& mutex) {
  for (int attempt = 0; attempt < 64; ++attempt) {
    if (mutex.try_lock()) return {mutex, std::adopt_lock};
    relax(false);
  }
  return std::unique_lock(mutex);
}

template <class Message>
class Mailbox {
 public:
  void post(Message message) {
    add([&] { messages_.push_back(std::move(message)); });
  }

  // Empties `batch` into the mailbox. Returns whether the mailbox was empty.
  bool post_all(std::vector<Message>& batch) {
    bool was_empty = add([&] { messages_.insert(messages_.end(), batch.begin(), batch.end()); });
    batch.clear();
    return was_empty;
  }

  std::size_t count() const { return count_.load(std::memory_order_relaxed); }
  bool has_mail() const { return count() > 0; }

  // Replaces `taken` with what has arrived.
  void take(std::vector<Message>& taken) {
    taken.clear();
    if (!has_mail()) return;
    auto lock = lock_eagerly(mutex_);
    taken.swap(messages_);
    count_.store(0, std::memory_order_relaxed);
  }

  void sleep() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [this] { return !messages_.empty(); });
  }

  void sleep(Clock::duration longest) {
    std::unique_lock lock(mutex_);
    arrived_.wait_for(lock, longest, [this] { return !messages_.empty(); });
  }

 private:
  template <class Append>
  bool add(Append append) {
    auto lock = lock_eagerly(mutex_);
    bool was_empty = messages_.empty();
    append();
    count_.store(messages_.size(),
                 std::memory_order_relaxed);  // A hint; the mutex orders the messages.
    lock.unlock();
    if (was_empty) arrived_.notify_one();
    return was_empty;
  }

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Message> messages_;
  std::atomic<std::size_t> count_{0};
};

}  // namespace asyncuda
