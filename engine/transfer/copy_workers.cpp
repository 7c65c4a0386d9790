#include "transfer/copy_workers.h"

#include <pthread.h>

#include <algorithm>

#include "transfer/host_copy.h"

namespace asyncuda {
namespace {

constexpr std::size_t kSharesPerThread = 16;
constexpr auto kSlowShare = Microseconds(1000);
constexpr int kRestAfterSlow = 20;

}  // namespace

void CopyWorkers::start() {
  for (std::int64_t i = 0; i < settings_.copy_threads; ++i) {
    threads_.emplace_back([this] { work(); });
    pthread_setname_np(threads_.back().native_handle(), "asyncuda-copy");
  }
}

void CopyWorkers::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

bool CopyWorkers::copy(Chunk* chunk) {
  const std::vector<Part>& parts = chunk->parts;
  if (chunk->threads == 0) {
    run({chunk, 0, parts.size()});
    return true;
  }
  chunk->unstaged_parts.store(parts.size(), std::memory_order_relaxed);  // Published by the mutex.
  auto lock = lock_eagerly(mutex_);
  auto& line = chunk->op->priority == kHigh ? urgent_ : ordinary_;
  for (std::size_t first = 0, end = 0; first < parts.size(); first = end) {
    for (std::int64_t bytes = 0; end < parts.size() && 2 * bytes <= chunk->part_bytes; ++end) {
      bytes += parts[end].bytes;
    }
    line.push_back({chunk, first, end});
  }
  std::size_t queued = urgent_.size() + ordinary_.size();
  queued_.store(queued, std::memory_order_relaxed);
  if (chunk->more_is_coming) {
    Crew& crew = crews_[chunk->upload];
    crew.size.store(chunk->threads, std::memory_order_relaxed);
    crew.until.store(Clock::now() + settings_.worker_spin, std::memory_order_relaxed);
  }
  // The shares that are waiting may be of many small transfers, each of which asks for few threads.
  std::size_t wanted = std::max<std::size_t>(chunk->threads, queued / kSharesPerThread);
  std::size_t sleepers = sleepers_, awake = threads_.size() - sleepers;
  std::size_t woken = wanted > awake ? std::min(wanted - awake, sleepers) : 0;
  sleepers_ -= woken, wakes_ += woken;
  lock.unlock();
  if (woken > 1 && woken == sleepers) {
    wanted_.notify_all();
  } else {
    while (woken--) wanted_.notify_one();
  }
  return false;
}

bool CopyWorkers::help() {
  if (queued_.load(std::memory_order_relaxed) == 0) return false;
  Clock::time_point start = Clock::now();
  if (start < helps_from_) return false;
  Share share;
  {
    auto lock = lock_eagerly(mutex_);
    // Each short run may fault in a page of a file.
    auto is_long = [this](const Share& next) {
      return next.chunk->parts[next.first].segment->other.run >= settings_.inline_bytes;
    };
    if (stopping_ || next_line().empty() || !is_long(next_line().front())) return false;
    share = pop();
  }
  finish(share);
  Clock::duration took = Clock::now() - start;
  if (took > kSlowShare) helps_from_ = start + kRestAfterSlow * took;
  return true;
}

void CopyWorkers::work() {
  for (Share share; take(share);) finish(share);
}

void CopyWorkers::finish(const Share& share) {
  run(share);
  // Releases this share's bytes; the last one acquires them all, for whoever takes the chunk.
  std::size_t count = share.end - share.first;
  if (share.chunk->unstaged_parts.fetch_sub(count, std::memory_order_acq_rel) == count) {
    on_copied_(share.chunk);
  }
}

CopyWorkers::Share CopyWorkers::pop() {
  Share share = next_line().front();
  next_line().pop_front();
  queued_.store(urgent_.size() + ordinary_.size(), std::memory_order_relaxed);
  return share;
}

bool CopyWorkers::should_spin() const {
  std::size_t wanted = 0;
  Clock::time_point now = Clock::now();
  for (const Crew& crew : crews_) {
    if (now < crew.until.load(std::memory_order_relaxed))
      wanted += crew.size.load(std::memory_order_relaxed);
  }
  return settings_.copy_threads - sleepers_.load(std::memory_order_relaxed) <= wanted;
}

bool CopyWorkers::take(Share& share) {
  while (true) {
    while (queued_.load(std::memory_order_relaxed) == 0 && should_spin()) relax(settings_.crowded);
    auto lock = lock_eagerly(mutex_);
    if (stopping_) return false;
    if (!next_line().empty()) {
      share = pop();
      return true;
    }
    if (!should_spin()) {
      ++sleepers_;
      wanted_.wait(lock, [this] { return wakes_ > 0 || stopping_; });
      if (stopping_) return false;
      --wakes_;
    }
  }
}

void CopyWorkers::run(const Share& share) const {
  for (std::size_t i = share.first; i < share.end; ++i) {
    const Part& part = share.chunk->parts[i];
    (share.chunk->upload ? fill_slot : empty_slot)(part, share.chunk->style);
  }
}

}  // namespace asyncuda
