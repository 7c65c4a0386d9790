// Finds out whether a kernel would run soon, by launching an empty one. Another program's or
// library's kernels can fill the GPU too, and a kernel that was issued cannot be taken back.
#pragma once

#include <optional>

#include "streams/copy_kernels.h"

namespace asyncuda {

class SmProbe {
 public:
  SmProbe(const CopyKernels& kernels, Stream& stream) : kernels_(kernels), stream_(stream) {}

  // Whether a kernel gets an SM within `patience`. Ask again while there is no answer.
  std::optional<bool> has_room(Clock::duration patience) {
    Clock::time_point now = Clock::now();
    if (ticket_ && stream_.has_reached(ticket_)) {
      if (is_watched_) note_room();  // Or it may have ended long ago.
      ticket_ = 0;
    }
    if (now < trusted_until_) return is_watched_ = false, true;
    if (!ticket_) {
      if (launch_empty(stream_, kernels_).failed()) return false;
      ticket_ = stream_.mark(), launched_at_ = now;
    }
    is_watched_ = now - launched_at_ < patience;
    return is_watched_ ? std::nullopt : std::optional(false);
  }

  // Work that needs an SM has just ended.
  void note_room() { trusted_until_ = Clock::now() + kTrustedFor; }

 private:
  static constexpr auto kTrustedFor = Microseconds(100);

  const CopyKernels& kernels_;
  Stream& stream_;
  Stream::Ticket ticket_ = 0;
  Clock::time_point launched_at_, trusted_until_;
  bool is_watched_ = false;
};

}  // namespace asyncuda
