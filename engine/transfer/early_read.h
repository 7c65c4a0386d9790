// Saves a small download its round trip through the host, when it reads what its task's kernel
// writes: a built-in kernel, queued right behind that one, copies the bytes to a slot.
//
// A copy queued there would stall other streams' copies, and could not be cancelled. This one only
// reads, and the download does not depend on it. If it is late, the download takes the link.
#pragma once

#include <vector>

#include "base/settings.h"
#include "order/graph.h"
#include "transfer/link.h"

namespace asyncuda {

class EarlyRead {
 public:
  EarlyRead(const Settings& settings, Graph& graph, Link& downloads, Finished& finished)
      : settings_(settings), graph_(graph), downloads_(downloads), finished_(finished) {}

  // For an operation that waits only for its task's work on one stream.
  void offer(Operation* op);
  // Whether it takes over a step that is starting: its download, or one that would unmap its
  // source.
  bool take(Operation* op);
  bool take_back(Operation* op);
  // Returns whether anything moved. The steps that it adds to `restart` must be started again.
  bool poll(std::vector<Operation*>& restart);
  bool in_flight() const { return slot_ != 0; }

 private:
  bool suits(Operation* op) const;

  const Settings& settings_;
  Graph& graph_;
  Link& downloads_;
  Finished& finished_;

  Id wanted_by_ = 0;  // Zero once the download has gone another way.
  Address slot_ = 0, source_ = 0;
  std::int64_t bytes_ = 0;
  Stream* stream_ = nullptr;
  Stream::Ticket ticket_ = 0;
  Status status_;
  Clock::time_point give_up_at_;
  std::vector<Operation*> held_back_;
};

}  // namespace asyncuda
