// Streams for work on the device. A task leases one for as long as it has work in flight there.
#pragma once

#include <deque>
#include <vector>

#include "base/fair_queue.h"
#include "base/operation.h"
#include "streams/stream.h"

namespace asyncuda {

class StreamPool {
 public:
  StreamPool(const std::vector<Handle>& handles, Driver& driver, EventPool& events,
             Finished& finished);

  void start(Operation* op) {
    op->pool = this;
    waiting_.push(op);
  }
  // Returns whether the operation was still waiting for a stream.
  bool take_back(Operation* op) { return waiting_.remove(op); }
  // Issues a kernel right behind its task's previous one, if that is running in this pool.
  bool chain(Operation* op);

  bool poll();
  // Issues one waiting operation and returns it, if a stream is free.
  Operation* issue();

  bool in_flight() const { return !busy_.empty(); }
  void synchronize();

 private:
  struct Issued {
    Operation* op;
    Stream::Ticket ticket;
  };
  struct Leased {
    Stream stream;
    std::deque<Issued> issued;
  };

  void issue_on(Leased& leased, Operation* op);

  Finished& finished_;
  std::vector<Leased> all_;
  std::vector<Leased*> idle_, busy_;
  FairQueue<&Operation::start_place> waiting_;
};

}  // namespace asyncuda
