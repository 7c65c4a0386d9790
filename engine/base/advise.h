// madvise, for big ranges.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

namespace asyncuda {

constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.

// Linux locks the address space while it fills or frees pages, and the loop waits for that lock
// whenever it maps memory. So such advice is given a piece at a time.
inline bool advise_pages(std::uint64_t start, std::uint64_t bytes, int advice) {
  constexpr std::uint64_t kPiece = 2 << 20;
  bool is_slow = advice == kPopulateWrite || advice == MADV_DONTNEED;
  for (std::uint64_t stop = start + bytes, next; start < stop; start = next) {
    next = is_slow ? std::min(stop, (start / kPiece + 1) * kPiece) : stop;
    if (madvise(reinterpret_cast<void*>(start), next - start, advice) != 0) return false;
  }
  return true;
}

}  // namespace asyncuda
