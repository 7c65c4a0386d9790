// A CUDA stream whose progress is followed by recording events and querying them.
// Host callbacks would take the GIL, and never run after a fault.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "base/cuda_api.h"
#include "base/operation.h"
#include "base/strided.h"

namespace asyncuda {

// Grows only to the number of marks in flight, which the link and the compute streams cap.
class EventPool {
 public:
  explicit EventPool(Driver& driver) : driver_(driver) {}

  Status record(Handle stream, Handle* event);
  void give_back(Handle event) { idle_.push_back(event); }
  void destroy_all();

 private:
  Driver& driver_;
  std::vector<Handle> all_, idle_;
};

class Stream {
 public:
  using Ticket = std::uint64_t;

  Stream(Driver& driver, EventPool& events, Handle handle)
      : driver_(driver), events_(events), handle_(handle) {}

  Status copy(StepKind kind, const Copy2D& piece);
  Status copy(StepKind kind, const std::vector<Copy2D>& copies);
  // Falls back to a copy per row, since CUDA may refuse a pitch that is not from cuMemAllocPitch.
  Status copy_on_device(Copy2D piece);
  Status zero(Address address, std::int64_t bytes);
  Status launch(Step& step);
  Status launch(Handle kernel, unsigned blocks, unsigned threads, void* arguments,
                std::size_t size);

  // The ticket that the next mark will carry.
  Ticket next_ticket() const { return reached_ + marks_.size() + 1; }
  Ticket mark();
  // Whether the work before a mark is over. It queries the driver, and never blocks.
  bool has_reached(Ticket ticket);
  void synchronize() { driver_.api.cuStreamSynchronize(handle_); }

 private:
  Driver& driver_;
  EventPool& events_;
  Handle handle_;
  std::deque<Handle> marks_;  // Null where no event could be recorded.
  Ticket reached_ = 0;
};

}  // namespace asyncuda
