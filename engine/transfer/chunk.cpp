#include "transfer/chunk.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace asyncuda {
namespace {

// A stream blocks its caller at about a thousand queued items.
constexpr std::size_t kMaxCopies = 128, kMaxLaunches = 32;
constexpr std::int64_t kCacheLine = 64;
constexpr std::int64_t kLinkPacket = 256;  // Chunks start at its multiples, to fill packets.
constexpr std::int64_t kScratchEdge = 2 << 20;
constexpr std::int64_t kWideRow = 512;  // Rows this wide cross nearly as fast as flat bytes.

// The next bytes of a direct transfer that go as one chunk.
struct NextBytes {
  std::int64_t bytes;
  bool skips_scratch = false;
};

// With scratch memory, each chunk is also copied on the device. For a download's first chunk and an
// upload's last, that copy overlaps nothing. So that chunk is short, and chunks grow away from that
// end only as fast as the device outruns the link. If rows are wide, it skips scratch altogether.
NextBytes next_bytes(const Chunk& chunk, std::int64_t limit) {
  const Segment& segment = chunk.op->segment();
  std::int64_t done = chunk.op->offset, left = segment.bytes - done;
  std::int64_t stretched = limit + limit / 8;  // Rather than leave a sliver.
  if (!segment.behind_scratch) return {left <= stretched ? std::max(left, limit) : limit};

  std::int64_t row = segment.behind_scratch->run;
  bool is_wide = row >= kWideRow;
  std::int64_t near = 0, far = kScratchEdge;  // Bytes from that end of the transfer.
  while (far <= (chunk.upload ? left - 1 : done))
    near = std::exchange(far, far * (is_wide ? 6 : 2));
  std::int64_t wanted = chunk.upload ? left - near : std::min(left, far - done);
  if (wanted > stretched) wanted = limit;

  std::int64_t unit = std::lcm(row, kLinkPacket);
  if (unit > limit / 4) unit = row;
  std::int64_t stop = (done + wanted + unit - 1) / unit * unit;
  bool rows_match = segment.other.axes.empty() || segment.other.run == row;  // One 2D copy will do.
  return {std::min(stop - done, left), is_wide && rows_match && near == 0};
}

Copy2D link_copy(const Chunk& chunk, const Strided& device, const Strided& host,
                 std::int64_t host_offset, std::int64_t limit) {
  std::int64_t offset = chunk.op->offset;
  return chunk.upload ? next_copy(device, offset, host, host_offset, limit, Mover::kCuda)
                      : next_copy(host, host_offset, device, offset, limit, Mover::kCuda);
}

// Moves the operation on, past bytes that the chunk has taken.
void take(Chunk& chunk, std::int64_t bytes) {
  Operation& op = *chunk.op;
  const Segment& segment = op.segment();
  for (std::int64_t at = op.offset, end = at + bytes; segment.behind_scratch && at < end;) {
    const Strided &real = *segment.behind_scratch, &scratch = segment.device;
    chunk.device_copies.push_back(chunk.upload
                                      ? next_copy(real, at, scratch, at, end - at, Mover::kCuda)
                                      : next_copy(scratch, at, real, at, end - at, Mover::kCuda));
    at += chunk.device_copies.back().bytes();
  }
  op.consume(bytes);
}

// The unused device bytes between the chunk's last copy and the operation's next segment, or -1
// if the two cannot go as one copy.
std::int64_t gap_to_bridge(const Chunk& chunk) {
  if (chunk.parts.empty()) return -1;
  const Segment &last = *chunk.parts.back().segment, &next = chunk.op->segment();
  bool flat = last.device.axes.empty() && next.device.axes.empty();
  bool adjacent = last.device.base + last.bytes + last.slack == next.device.base;
  return flat && adjacent && next.slack >= 0 ? last.slack : -1;
}

bool goes_on(Operation& op, Way way, bool direct) {
  return op.has_segment() && op.segment().way == way && op.segment().direct == direct;
}

void add_parts(Chunk& chunk, Part whole) {
  std::int64_t grain = whole.segment->grain();
  std::int64_t step = std::max(grain, chunk.part_bytes / grain * grain);
  for (std::int64_t done = 0; done < whole.bytes; done += step) {
    chunk.parts.push_back({whole.segment, whole.offset + done, std::min(step, whole.bytes - done),
                           whole.staged + done});
  }
}

}  // namespace

void cut_direct(Chunk& chunk, std::int64_t limit) {
  Operation& op = *chunk.op;
  auto [bytes, skips_scratch] = next_bytes(chunk, limit);
  while (goes_on(op, Way::kCopies, true) && chunk.copies.size() < kMaxCopies) {
    // A short remainder would split a row, and so cost two more copies.
    std::int64_t room = bytes - chunk.bytes;
    if (!chunk.copies.empty() && room < chunk.copies.back().width) break;
    const Segment& segment = op.segment();
    Copy2D piece = link_copy(chunk, skips_scratch ? *segment.behind_scratch : segment.device,
                             segment.other, op.offset, std::min(room, segment.bytes - op.offset));
    chunk.copies.push_back(piece);
    chunk.bytes += piece.bytes();
    skips_scratch ? op.consume(piece.bytes()) : take(chunk, piece.bytes());
  }
}

void cut_staged(Chunk& chunk, std::int64_t limit) {
  Operation& op = *chunk.op;
  while (goes_on(op, Way::kCopies, false) && chunk.copies.size() < kMaxCopies) {
    const Segment& segment = op.segment();
    std::int64_t gap = gap_to_bridge(chunk);
    std::int64_t start = chunk.bytes + (gap >= 0 ? gap : -chunk.bytes & (kCacheLine - 1));
    std::int64_t room = (limit - start) / segment.grain() * segment.grain();
    if (chunk.parts.empty()) room = std::max(room, segment.grain());
    if (room <= 0) break;

    std::int64_t wanted = std::min(room, segment.bytes - op.offset);
    Strided staged = Strided::flat(chunk.slot + start, wanted);
    Part whole{&segment, op.offset, 0, staged.base};
    while (whole.bytes < wanted && chunk.copies.size() < kMaxCopies) {
      Copy2D piece = link_copy(chunk, segment.device, staged, whole.bytes, wanted - whole.bytes);
      if (gap >= 0) {
        chunk.copies.back().width += gap + piece.width;
      } else {
        chunk.copies.push_back(piece);
      }
      whole.bytes += piece.bytes();
      take(chunk, piece.bytes());
    }
    add_parts(chunk, whole);
    chunk.bytes = start + whole.bytes;
    if (op.offset) break;  // The segment goes on in the next chunk.
  }
}

void cut_for_kernel(Chunk& chunk, std::int64_t limit, Address device_slot) {
  Operation& op = *chunk.op;
  const Way way = op.segment().way;
  const bool direct = op.segment().direct;
  auto cross = [&](Address device, Address host, std::int64_t bytes) {
    chunk.copies.push_back(chunk.upload ? Copy2D{device, host, bytes, 1, 0, 0}
                                        : Copy2D{host, device, bytes, 1, 0, 0});
  };
  while (goes_on(op, way, direct) && chunk.arrangements.size() < kMaxLaunches) {
    const Segment& segment = op.segment();
    std::int64_t start = chunk.bytes + (-chunk.bytes & (kLinkPacket - 1));
    std::int64_t room = (limit - start) / segment.grain() * segment.grain();
    if (chunk.arrangements.empty()) room = std::max(room, segment.grain());
    if (room <= 0) break;

    std::int64_t bytes = std::min(room, segment.bytes - op.offset);
    Address slot = way == Way::kArranged ? device_slot + start : direct ? 0 : chunk.slot + start;
    chunk.arrangements.push_back({&segment, op.offset, bytes, slot});
    if (!direct) add_parts(chunk, {&segment, op.offset, bytes, chunk.slot + start});
    if (direct && way == Way::kArranged) cross(slot, segment.other.base + op.offset, bytes);
    chunk.bytes = start + bytes;
    op.consume(bytes);
  }
  if (!direct && way == Way::kArranged) cross(device_slot, chunk.slot, chunk.bytes);
}

}  // namespace asyncuda
