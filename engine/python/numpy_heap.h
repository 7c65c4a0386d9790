// The memory behind NumPy's allocator hook.
//
// NumPy may call the hook on any thread, without the GIL, after the device has closed and in a
// forked child. So the heap never calls Python or the driver. It maps a buffer for each big array,
// keeps freed ones for the next, and tells the loop, which pins them when it gets to it.
#pragma once

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

namespace asyncuda::numpy_hook {

using Size = std::size_t;
constexpr Size kSmallestLent = 256 << 10, kHugePage = 2 << 20, kSmallestPage = 4096;

// One lock for all heaps, so that a fork can take it. A child would otherwise find it held.
inline std::mutex heaps_mutex;
using Lock = std::lock_guard<std::mutex>;

// There are eight sizes to each doubling, so that arrays of similar sizes reuse a buffer.
inline Size buffer_size(Size wanted) {
  static const Size page = sysconf(_SC_PAGESIZE);
  Size step = page;
  while (step * 16 <= wanted) step *= 2;
  return (wanted + step - 1) / step * step;
}

inline char* map_buffer(Size size) {
  Size slack = size < kHugePage ? 0 : kHugePage;
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  char* first = static_cast<char*>(mapped);
  if (!slack) return first;
  Size before = -reinterpret_cast<std::uintptr_t>(first) % kHugePage;
  if (before) munmap(first, before);
  munmap(first + before + size, slack - before);
  madvise(first + before, size, MADV_HUGEPAGE);
  return first + before;
}

class Heap {
 public:
  // The serial tells a buffer from a later one at the same address.
  struct Name {
    char* start;
    Size size;
    std::uint64_t serial;
  };

  Heap(int wakeup_fd, Size most_kept) : wakeup_fd_(wakeup_fd), most_kept_(most_kept) {}
  ~Heap() { stop(); }

  // Returns null if the array should be an ordinary one.
  void* lend(Size wanted, bool zeroed) noexcept {
    if (wanted < kSmallestLent || wanted > most_kept_ || owner_ != getpid()) return nullptr;
    Size size = buffer_size(wanted);
    std::unique_lock lock(heaps_mutex);
    if (wakeup_fd_ < 0 || in_use_ + size > allowance_) return nullptr;
    auto idle = idle_.lower_bound({size, nullptr});
    if (idle == idle_.end() || idle->first != size) return lend_new(size);
    char* start = idle->second;
    Buffer& buffer = buffers_.find(start)->second;
    buffer.idle_entry = idle_.extract(idle);
    buffer.is_lent = true;
    in_use_ += size;
    lock.unlock();
    return zeroed ? std::memset(start, 0, wanted) : start;
  }

  // Returns 0 for memory that is not ours.
  Size size_of(void* start) {
    if (reinterpret_cast<std::uintptr_t>(start) % kSmallestPage) return 0;
    Lock lock(heaps_mutex);
    auto found = buffers_.find(static_cast<char*>(start));
    return found == buffers_.end() ? 0 : found->second.size;
  }

  void take_back(void* memory) {
    char* start = static_cast<char*>(memory);
    std::unique_lock lock(heaps_mutex);
    Buffer& buffer = buffers_.find(start)->second;
    if (owner_ != getpid()) {  // Nothing is pinned in a child, and nothing is lent again.
      withdraw(start, buffer);
      buffer.state = kDisowned;
    }
    buffer.is_lent = false;
    if (buffer.state == kDisowned) return unmap(start, lock);
    if (buffer.state != kKept) return;
    idle_.insert(std::move(buffer.idle_entry));
    in_use_ -= buffer.size;
    if (!allowance_) tell_loop();  // A task may be waiting for the room.
  }

  // Stops lending the buffer. Unless `even_if_lent`, it fails if an array has it.
  bool withdraw(Name name, bool even_if_lent) {
    Lock lock(heaps_mutex);
    Buffer* buffer = find(name);
    if (buffer && buffer->is_lent && !even_if_lent) return false;
    if (buffer) withdraw(name.start, *buffer);
    return true;
  }

  // For a buffer that is not pinned. It is unmapped now, or else when its array is freed.
  void disown(Name name) {
    std::unique_lock lock(heaps_mutex);
    Buffer* buffer = find(name);
    if (!buffer) return;
    withdraw(name.start, *buffer);
    buffer->state = kDisowned;
    if (!buffer->is_lent) unmap(name.start, lock);
  }

  std::vector<Name> names(bool only_idle) {
    Lock lock(heaps_mutex);
    std::vector<Name> found;
    for (auto& [start, buffer] : buffers_) {
      if (only_idle && (buffer.is_lent || buffer.state != kKept)) continue;
      found.push_back({start, buffer.size, buffer.serial});
    }
    return found;
  }

  // Returns whether anything has happened since the last call.
  bool take_new(std::vector<Name>& into) {
    if (!has_news_.load(std::memory_order_relaxed)) return false;  // The lock orders the rest.
    Lock lock(heaps_mutex);
    has_news_ = false;
    into.swap(new_);
    return true;
  }

  Size in_use() {
    Lock lock(heaps_mutex);
    return in_use_;
  }

  void allow(Size bytes) {
    Lock lock(heaps_mutex);
    allowance_ = bytes;
  }

  void stop() {
    Lock lock(heaps_mutex);
    if (wakeup_fd_ >= 0) close(wakeup_fd_);
    wakeup_fd_ = -1;
  }

 private:
  // A withdrawn buffer is not lent again, but may still be pinned, and so must stay mapped.
  enum State { kKept, kWithdrawn, kDisowned };
  using Idle = std::set<std::pair<Size, char*>>;
  struct Buffer {
    Size size;
    std::uint64_t serial;
    Idle::node_type idle_entry;  // Made in advance, since a free has no way to fail.
    State state = kKept;
    bool is_lent = true;
  };

  void* lend_new(Size size) noexcept {
    char* start = kept_ + size <= most_kept_ ? map_buffer(size) : nullptr;
    if (!start) return nullptr;
    try {
      Idle entry{{size, start}};
      buffers_.emplace(start, Buffer{size, ++last_serial_, entry.extract(entry.begin())});
      new_.push_back({start, size, last_serial_});
    } catch (const std::bad_alloc&) {
      buffers_.erase(start);
      munmap(start, size);
      return nullptr;
    }
    kept_ += size, in_use_ += size;
    tell_loop();
    return start;
  }

  Buffer* find(Name name) {
    auto found = buffers_.find(name.start);
    return found != buffers_.end() && found->second.serial == name.serial ? &found->second
                                                                          : nullptr;
  }

  void withdraw(char* start, Buffer& buffer) {
    if (buffer.state != kKept) return;
    buffer.state = kWithdrawn;
    kept_ -= buffer.size;
    if (buffer.is_lent) in_use_ -= buffer.size;
    idle_.erase({buffer.size, start});
  }

  void unmap(char* start, std::unique_lock<std::mutex>& lock) {
    Size size = buffers_.extract(start).mapped().size;
    lock.unlock();  // Unmapping takes milliseconds.
    munmap(start, size);
  }

  void tell_loop() {
    has_news_ = true;
    if (wakeup_fd_ >= 0) eventfd_write(wakeup_fd_, 1);
  }

  const pid_t owner_ = getpid();
  int wakeup_fd_;  // Our own copy, since the loop closes its one under the GIL. -1 once stopped.
  const Size most_kept_;
  Size allowance_ = 0, in_use_ = 0, kept_ = 0;
  std::uint64_t last_serial_ = 0;
  std::unordered_map<char*, Buffer> buffers_;
  Idle idle_;
  std::vector<Name> new_;
  std::atomic<bool> has_news_{false};
};

}  // namespace asyncuda::numpy_hook
