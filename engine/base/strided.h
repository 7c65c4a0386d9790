// Strided memory seen as a stream of bytes, and the 2D copies that move one stream into another.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "base/cuda_api.h"

namespace asyncuda {

struct Axis {
  std::int64_t count, stride;
};

struct Strided {
  Address base = 0;
  std::int64_t run = 0;                 // Contiguous bytes inside the innermost axis.
  std::vector<Axis> axes;               // Innermost first.
  const std::int64_t* index = nullptr;  // If set, the positions taken along the outermost axis.

  static Strided flat(Address base, std::int64_t bytes) { return {base, bytes, {}, nullptr}; }

  Address address_at(std::int64_t offset) const;
  // The lowest address, and one past the highest.
  std::pair<Address, Address> bounds() const;
};

struct Copy2D {
  Address dst, src;
  std::int64_t width, rows, dst_pitch, src_pitch;
  std::int64_t bytes() const { return width * rows; }
};

// CUDA takes only pitches that are at least the width and fit 31 bits. The CPU takes any.
enum class Mover { kCuda, kCpu };

// The largest 2D copy of at most `limit` bytes that starts at the given offsets into both streams.
Copy2D next_copy(const Strided& dst, std::int64_t dst_offset, const Strided& src,
                 std::int64_t src_offset, std::int64_t limit, Mover mover);

}  // namespace asyncuda
