#include "transfer/host_sources.h"

#include <algorithm>
#include <cstring>

namespace asyncuda {
namespace {

constexpr std::int64_t kLargestCopied = 64 << 10;
constexpr std::int64_t kLine = 64, kLines = 16, kMostSampledSegments = 64;
// A read that takes this long has waited for a file, and each further one would too.
constexpr auto kSlowRead = Microseconds(200);

std::int64_t host_bytes(const Segment& segment) {
  return segment.pitch ? segment.bytes / segment.pitch * segment.row : segment.bytes;
}

const char* bytes_at(Address address) { return reinterpret_cast<const char*>(address); }

// Appends the bytes to `kept`, which must have room, and returns where they now lie.
Strided gathered(const Strided& source, std::int64_t bytes, std::vector<char>& kept) {
  Strided flat = Strided::flat(reinterpret_cast<Address>(kept.data() + kept.size()), bytes);
  for (std::int64_t done = 0; done < bytes;) {
    Copy2D piece = next_copy(flat, done, source, done, bytes - done, Mover::kCpu);
    for (std::int64_t row = 0; row < piece.rows; ++row) {
      const char* start = bytes_at(piece.src + row * piece.src_pitch);
      kept.insert(kept.end(), start, start + piece.width);
    }
    done += piece.bytes();
  }
  return flat;
}

void copy_sources(Step& step, std::int64_t total) {
  // A kernel takes the bytes in another order, and whether one runs is not yet known.
  auto has_order = [](const Segment& segment) { return segment.by_kernel != nullptr; };
  bool is_twice = std::any_of(step.segments.begin(), step.segments.end(), has_order);
  step.kept.reserve(is_twice ? 2 * total : total);
  for (Segment& segment : step.segments) {
    segment.other = gathered(segment.other, host_bytes(segment), step.kept);
    segment.direct = false;
    if (!segment.by_kernel) continue;
    Strided in_order = gathered(segment.by_kernel->other, segment.bytes, step.kept);
    segment.by_kernel =
        std::make_shared<KernelOrder>(KernelOrder{segment.by_kernel->device, in_order, nullptr});
  }
}

void sample_sources(Step& step) {
  std::int64_t count = step.segments.size(), taken = std::min(count, kMostSampledSegments);
  std::int64_t lines = std::max<std::int64_t>(kLines / taken, 2);
  Clock::time_point last = Clock::now();
  for (std::int64_t i = 0; i < taken; ++i) {
    const Segment& segment = step.segments[i * count / taken];
    std::int64_t bytes = host_bytes(segment), run = segment.other.run;
    for (std::int64_t line = 0; line < lines; ++line) {
      // The golden ratio keeps the lines out of step with rows, whose edges are often constant.
      std::int64_t offset = bytes * ((line * 618 % 1000) / 1000.0);
      std::int64_t width = std::min(kLine, run);
      offset -= std::max<std::int64_t>(offset % run + width - run, 0);
      Address address = segment.other.address_at(offset);
      step.sampled.emplace_back(address, width);
      step.kept.insert(step.kept.end(), bytes_at(address), bytes_at(address) + width);
      Clock::time_point now = Clock::now();
      if (now - std::exchange(last, now) > kSlowRead) return;
    }
  }
}

bool lie_alike(const Strided& one, const Strided& other) {
  auto is_same = [](Axis a, Axis b) { return a.count == b.count && a.stride == b.stride; };
  return one.index == other.index && one.run == other.run &&
         std::equal(one.axes.begin(), one.axes.end(), other.axes.begin(), other.axes.end(),
                    is_same);
}

// A cache's layers share one index, and going through it for each would hold the loop.
std::vector<std::pair<Address, Address>> host_bounds(const Step& step) {
  std::vector<std::pair<Address, Address>> bounds;
  const Strided* last = nullptr;
  for (const Segment& segment : step.segments) {
    const Strided& host = segment.other;
    if (last && lie_alike(host, *last)) {
      auto [low, high] = bounds.back();
      bounds.emplace_back(low - last->base + host.base, high - last->base + host.base);
    } else {
      bounds.push_back(host.bounds());
    }
    last = &host;
  }
  return bounds;
}

}  // namespace

void read_sources(Step& step) {
  if (!step.kept.empty()) return;
  std::int64_t total = 0;
  for (const Segment& segment : step.segments) total += host_bytes(segment);
  total <= kLargestCopied ? copy_sources(step, total) : sample_sources(step);
}

bool sources_changed(const Step& step) {
  const char* before = step.kept.data();
  for (auto [address, width] : step.sampled) {
    if (std::memcmp(bytes_at(address), before, width) != 0) return true;
    before += width;
  }
  return false;
}

void HostWrites::add(const Operation& op) {
  for (const Step& step : op.steps) {
    if (step.kind != StepKind::kDownload) continue;
    for (auto [low, high] : host_bounds(step)) {
      longest_ = std::max(longest_, high - low);
      by_operation_.emplace(op.id, spans_.emplace(low, high));
    }
  }
}

void HostWrites::remove(Id id) {
  auto [first, last] = by_operation_.equal_range(id);
  for (auto each = first; each != last; ++each) spans_.erase(each->second);
  by_operation_.erase(first, last);
  if (spans_.empty()) longest_ = 0;
}

bool HostWrites::meets(const Step& upload) const {
  if (spans_.empty()) return false;
  for (auto [low, high] : host_bounds(upload)) {
    auto span = spans_.upper_bound(low - std::min(low, longest_));
    for (; span != spans_.end() && span->first < high; ++span) {
      if (span->second > low) return true;
    }
  }
  return false;
}

}  // namespace asyncuda
