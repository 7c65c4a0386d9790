// Waits for other libraries' streams and events, and for the work that a turn has queued.
#pragma once

#include <vector>

#include "base/operation.h"
#include "streams/stream.h"

namespace asyncuda {

class Fences {
 public:
  Fences(Driver& driver, EventPool& events, Finished& finished)
      : driver_(driver), events_(events), finished_(finished) {}

  void start(Operation* op);
  // Returns whether it was still waiting.
  bool take_back(Operation* op);
  // A held engine only queries, so it records no event.
  bool poll(bool held);
  bool in_flight() const { return !fences_.empty(); }

 private:
  struct Fence {
    Operation* op;
    Handle event;  // Null until one is recorded on the stream.
    bool is_own;
  };

  void give_back_event(const Fence& fence);
  Status check(Fence& fence, bool held);

  Driver& driver_;
  EventPool& events_;
  Finished& finished_;
  std::vector<Fence> fences_;
};

}  // namespace asyncuda
