#include "base/strided.h"

#include <algorithm>
#include <limits>

namespace asyncuda {
namespace {

constexpr std::int64_t kMaxPitch = std::numeric_limits<std::int32_t>::max();

struct Position {
  Address address;
  std::int64_t left_in_run;
  Axis ahead;  // Evenly spaced runs from here on, this one included.
};

Position locate(const Strided& memory, std::int64_t offset) {
  if (memory.axes.empty()) return {memory.base + offset, memory.run - offset, {1, 0}};
  std::int64_t runs = offset / memory.run;
  std::int64_t within = offset % memory.run;
  Position at{memory.base + within, memory.run - within, {1, 0}};
  for (const Axis& axis : memory.axes) {
    std::int64_t step = runs % axis.count;
    runs /= axis.count;
    bool indexed = memory.index && &axis == &memory.axes.back();
    at.address += (indexed ? memory.index[step] : step) * axis.stride;
    if (&axis == &memory.axes.front() && !indexed && within == 0) {
      at.ahead = {axis.count - step, axis.stride};
    }
  }
  return at;
}

// The rows of `width` bytes that one 2D copy can take from this position.
Axis rows_at(const Position& at, std::int64_t width, Mover mover) {
  Axis rows = at.left_in_run > width ? Axis{at.left_in_run / width, width} : at.ahead;
  bool refused = mover == Mover::kCuda && (rows.stride < width || rows.stride > kMaxPitch);
  return refused ? Axis{1, width} : rows;
}

}  // namespace

Address Strided::address_at(std::int64_t offset) const { return locate(*this, offset).address; }

std::pair<Address, Address> Strided::bounds() const {
  Address low = base, high = base + run;
  for (const Axis& axis : axes) {
    std::int64_t first = 0, last = axis.count - 1;
    if (index && &axis == &axes.back()) {
      auto [least, most] = std::minmax_element(index, index + axis.count);
      first = *least, last = *most;
    }
    low += std::min(first * axis.stride, last * axis.stride);
    high += std::max(first * axis.stride, last * axis.stride);
  }
  return {low, high};
}

Copy2D next_copy(const Strided& dst, std::int64_t dst_offset, const Strided& src,
                 std::int64_t src_offset, std::int64_t limit, Mover mover) {
  Position to = locate(dst, dst_offset), from = locate(src, src_offset);
  std::int64_t width = std::min({to.left_in_run, from.left_in_run, limit});
  Axis to_rows = rows_at(to, width, mover), from_rows = rows_at(from, width, mover);
  std::int64_t rows = std::min({to_rows.count, from_rows.count, limit / width});
  return {to.address, from.address, width, rows, to_rows.stride, from_rows.stride};
}

}  // namespace asyncuda
