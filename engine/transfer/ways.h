// Chooses each segment's way when its copy starts: only then is it known whether the host's memory
// is pinned, whether the link is busy, and whether the GPU has room for a kernel.
#pragma once

#include <optional>

#include "base/operation.h"
#include "base/settings.h"

namespace asyncuda {

class Ways {
 public:
  Ways(const Settings& settings, Driver& driver) : settings_(settings), driver_(driver) {}

  // `must_pass` says that the step is urgent, and that the link has others' chunks.
  bool wants_kernel(const Step& step, bool must_pass) const;
  void choose(Step& step, bool must_pass, bool may_use_kernel);
  bool is_ring_mapped();

 private:
  enum class Pinned { kNo, kYes, kMapped };  // Kernels reach mapped memory by the host's address.

  Pinned pinning_of(const Strided& host);
  bool can_pass(const Step& step) const;
  void choose_for_order(Segment& segment);

  const Settings& settings_;
  Driver& driver_;
  std::optional<bool> is_ring_mapped_;
};

}  // namespace asyncuda
