// Sends a small upload on a kernel stream instead of the link's, while nothing else is in flight.
// Its task's kernel can then follow it on that stream, with no round trip through the host.
// With a kernel of 20 to 50 µs, this saves a small trip 2 µs, and early_read.h 6 to 8.
#pragma once

#include <cstring>

#include "base/settings.h"
#include "transfer/link.h"

namespace asyncuda {

// If the operation suits, this stages its bytes in a slot, which it keeps until its step is over.
inline void stage_if_small(Operation* op, const Settings& settings, Link& uploads) {
  if (op->steps.size() != 1 || op->step().segments.size() != 1 || !uploads.is_idle()) return;
  Segment& segment = op->segment();
  if (!segment.is_plain() || 2 * segment.bytes >= settings.inline_bytes) return;
  op->slot = uploads.lend_slot();
  if (!op->slot) return;
  std::memcpy(reinterpret_cast<char*>(op->slot), reinterpret_cast<char*>(segment.other.base),
              segment.bytes);
}

}  // namespace asyncuda
