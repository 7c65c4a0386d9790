// Streams for work on the device. A task leases one for as long as it has work in flight there.
#pragma once

#include <deque>
#include <vector>

#include "base/fair_queue.h"
#include "base/operation.h"
#include "base/settings.h"
#include "streams/run_threads.h"
#include "streams/stream.h"

namespace asyncuda {

class StreamPool {
 public:
  // With `threads`, its streams are lent to runs. There may be a list of streams for each priority.
  StreamPool(const std::vector<std::vector<Handle>>& handles, const CopyKernels& kernels,
             Driver& driver, EventPool& events, Finished& finished, RunThreads* threads = nullptr);

  void start(Operation* op);
  // Returns whether the operation was still waiting for a stream.
  bool take_back(Operation* op);
  // Issues a kernel right behind its task's previous one, if that is running in this pool.
  bool chain(Operation* op);

  // A run's function has returned, so all of its work is on the stream.
  void end_loan(Operation* op);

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
    int priority;
    std::deque<Issued> issued;
    Operation* lent_to = nullptr;
  };

  bool end_loan_early(Leased& leased);
  void issue_on(Leased& leased, Operation* op);

  bool has_thread() const { return !threads_ || threads_->has_free(); }

  const CopyKernels& kernels_;
  Finished& finished_;
  RunThreads* threads_;
  std::vector<Leased> all_;
  std::vector<Leased*> idle_, busy_;
  FairQueue<&Operation::start_place> waiting_;
};

}  // namespace asyncuda
