// Gives each call of a graph a recording that no other call is using.
//
// The choice is made only when the call is ready to run. Made at submission, it could put a call
// behind another that is still waiting for its input.
#pragma once

#include <unordered_map>
#include <vector>

#include "base/fair_queue.h"
#include "base/operation.h"

namespace asyncuda {

class Recordings {
 public:
  // Returns whether the operation has one. If not, it waits in line.
  bool acquire(Operation* op);
  // Returns whether it was waiting.
  bool take_back(Operation* op);
  // Returns the operation that gets the recording next, if any was waiting.
  Operation* release(Operation* op);

 private:
  struct InUse {
    std::vector<int> free;
    FairQueue<&Operation::slot_place> waiting;
  };

  std::unordered_map<Id, InUse> graphs_;  // Only those with a call under way.
};

}  // namespace asyncuda
