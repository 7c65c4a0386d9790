// Transfers cross the link in chunks: straight from pinned memory, or through a staging slot.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "base/operation.h"
#include "base/strided.h"
#include "streams/stream.h"

namespace asyncuda {

// A stretch of one segment, and where it lies in the slot.
struct Part {
  const Segment* segment;
  std::int64_t offset, bytes;
  Address staged;
};

// A stretch of one segment that a kernel moves, and the slot on the other side of that move.
struct Arrangement {
  const Segment* segment;
  std::int64_t offset, bytes;
  Address slot;  // Zero if it is the host's own memory.
};

// Where the CPU leaves what it writes: in the core's own cache, in the shared one, or in memory.
enum class CopyStyle { kCached, kDemoted, kStreaming };

struct Chunk {
  Operation* op = nullptr;
  bool upload = false;
  CopyStyle style = CopyStyle::kCached;
  Address slot = 0;  // Zero if it goes direct.
  std::int64_t bytes = 0;
  std::int64_t threads = 0;  // How many should be awake to copy it. With none, the engine does.
  bool more_is_coming = false;
  std::int64_t part_bytes = 0;        // What one copy thread takes at a time.
  std::vector<Copy2D> copies;         // What CUDA copies.
  std::vector<Copy2D> device_copies;  // Between scratch memory and the real array, until issued.
  std::vector<Arrangement> arrangements;  // Likewise.
  bool is_by_kernel = false;
  std::vector<Part> parts;  // What the CPU copies.
  std::atomic<std::size_t> unstaged_parts{0};
  Stream::Ticket ticket = 0;

  bool has_device_work() const { return !device_copies.empty() || !arrangements.empty(); }
};

// Each fills the chunk with about the next `limit` bytes of its operation, and advances past them.
void cut_direct(Chunk& chunk, std::int64_t limit);
void cut_staged(Chunk& chunk, std::int64_t limit);
void cut_for_kernel(Chunk& chunk, std::int64_t limit, Address device_slot);

}  // namespace asyncuda
