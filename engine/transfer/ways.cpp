#include "transfer/ways.h"

#include <algorithm>

#include "streams/copy_kernels.h"

namespace asyncuda {
namespace {

// Below this, staging costs less than asking the driver whether the memory is pinned.
constexpr std::int64_t kSmallestDirect = 32 * 1024;
constexpr std::int64_t kShortestMappedRun = 256, kMappedWord = 16;
constexpr std::int64_t kMostPassingWords = 64 * 1024;
constexpr std::size_t kMostPassingSegments = 4;
constexpr int kPointerOnDevice = 3;

std::int64_t word_between(const Strided& device, const Strided& host) {
  return std::min(word_of(device), word_of(host));
}

}  // namespace

bool Ways::wants_kernel(const Step& step, bool must_pass) const {
  auto has_order = [](const Segment& segment) { return segment.by_kernel != nullptr; };
  return (must_pass && can_pass(step)) ||
         (settings_.device_ring &&
          std::any_of(step.segments.begin(), step.segments.end(), has_order));
}

// CUDA serves copies first come, first served. A kernel that reads mapped memory needs no turn.
bool Ways::can_pass(const Step& step) const {
  if (!settings_.kernels.arrange || step.segments.size() > kMostPassingSegments) return false;
  std::int64_t words = 0;
  for (const Segment& segment : step.segments) {
    if (segment.pitch || segment.behind_scratch || segment.device.index) return false;
    words += segment.bytes / word_between(segment.device, segment.other);
  }
  return words <= kMostPassingWords;
}

void Ways::choose(Step& step, bool must_pass, bool may_use_kernel) {
  bool passes = may_use_kernel && must_pass && can_pass(step) && is_ring_mapped();
  for (Segment& segment : step.segments) {
    if (may_use_kernel && !passes && segment.by_kernel && settings_.device_ring) {
      choose_for_order(segment);
      continue;
    }
    bool may_skip = segment.direct && segment.bytes >= kSmallestDirect;
    Pinned pinned = may_skip ? pinning_of(segment.other) : Pinned::kNo;
    segment.direct =
        passes ? pinned == Pinned::kMapped && !segment.other.index : pinned != Pinned::kNo;
    if (passes) segment.way = Way::kMapped;
  }
}

void Ways::choose_for_order(Segment& segment) {
  const auto& [device, host, host_index] = *segment.by_kernel;
  bool is_flat = host.axes.empty();
  bool suits_mapping = host.run >= kShortestMappedRun && word_between(device, host) == kMappedWord;
  bool may_skip = segment.swap.fields.empty() && (is_flat || suits_mapping);
  Pinned pinned = may_skip ? pinning_of(host) : Pinned::kNo;
  segment.other = host;
  segment.device = device;
  segment.behind_scratch.reset();
  if (!is_flat && pinned == Pinned::kMapped) {
    segment.way = Way::kMapped, segment.direct = true;
    segment.other.index = host_index;
  } else {
    segment.way = device.axes.empty() ? Way::kCopies : Way::kArranged;
    segment.direct = is_flat && pinned != Pinned::kNo;
  }
}

bool Ways::is_ring_mapped() {
  if (!is_ring_mapped_)
    is_ring_mapped_ = pinning_of(Strided::flat(settings_.ring, 1)) == Pinned::kMapped;
  return *is_ring_mapped_;
}

// CUDA refuses a copy that is only partly pinned, or that spans two registrations.
Ways::Pinned Ways::pinning_of(const Strided& host) {
  auto [low, high] = host.bounds();
  unsigned type = 0;
  Address start = 0, on_device = 0;
  std::size_t size = 0;
  int attributes[] = {kPointerMemoryType, kPointerRangeStart, kPointerRangeSize, kPointerOnDevice};
  void* values[] = {&type, &start, &size, &on_device};
  Status status = CUDA_CALL(driver_, cuPointerGetAttributes, 4, attributes, values, low);
  if (status.failed() || type != kHostMemory || low < start || start + size < high)
    return Pinned::kNo;
  return on_device == low ? Pinned::kMapped : Pinned::kYes;
}

}  // namespace asyncuda
