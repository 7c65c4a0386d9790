// Streams for work on the device. A task leases one for as long as it has work in flight there.
#pragma once

#include <deque>
#include <vector>

#include "base/fair_queue.h"
#include "base/operation.h"
#include "base/settings.h"
#include "streams/stream.h"

namespace asyncuda {

class StreamPool {
 public:
  StreamPool(const std::vector<Handle>& handles, const CopyKernels& kernels, Driver& driver,
             EventPool& events, Finished& finished);

  void start(Operation* op);
  // Returns whether the operation was still waiting for a stream.
  bool take_back(Operation* op);
  // Issues a kernel right behind its task's previous one, if that is running in this pool.
  bool chain(Operation* op);

  bool poll();
  // Issues one waiting operation and returns it, if a stream is free.
  Operation* issue();

  bool in_flight() const;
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

  const CopyKernels& kernels_;
  Finished& finished_;
  std::vector<Leased> all_;
  std::vector<Leased*> idle_, busy_;
  FairQueue<&Operation::start_place> waiting_;
};

}  // namespace asyncuda
