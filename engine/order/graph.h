// Which operation may start: the order within each task's lane, and dependencies between lanes.
//
// An operation *ends* when its outcome is known and it will touch memory no more. It *retires*
// when all that it follows has retired too. The two differ for one that is withdrawn or aborted
// early: it stays in the graph, so that its successors still follow its predecessors.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "base/operation.h"

namespace asyncuda {

struct Lane {
  Operation *first = nullptr, *last = nullptr;
  Operation* unstarted = nullptr;
};

// A failed operation is reported twice: with its outcome when it ends, and as kDone when it is
// gone.
struct Completion {
  Id id;
  Outcome outcome = Outcome::kDone;
  Status status;
  Id cause = 0;
  bool was_running = false;
  Times times = {};  // With kTimed, which comes just before a traced operation's outcome.
};

class Graph {
 public:
  // Adds an operation. Its less urgent predecessors inherit its priority, and go in `raised`.
  void admit(std::unique_ptr<Operation> op, std::vector<Operation*>& raised);
  Operation* find(Id id) const;
  void end(Operation* op);
  // Lets a failed operation be erased. Until Python has seen it fail, new work may still need it.
  void acknowledge(Id id);
  void lose_all(Status fault);

  // Calls `start(op)` for each operation with no predecessor left, and `chain(op)` for each whose
  // only predecessors are in its lane. `chain` returns whether it took the operation.
  template <class Start, class Chain>
  void advance(Start start, Chain chain) {
    while (!changed_.empty()) {
      Lane* lane = next_changed_lane();
      while (lane && lane->unstarted) {
        Operation* op = lane->unstarted;
        if (op->state != Operation::State::kWaiting || op->blockers) break;
        if (op->previous && !chain(op)) break;
        op->state = Operation::State::kStarted;
        lane->unstarted = op->next;
        if (!op->previous) start(op);
      }
    }
  }
  void mark_changed(const Operation* op) { changed_.push_back(op->lane_id); }

  std::size_t lanes() const { return lanes_.size(); }
  bool idle() const { return lanes_.empty(); }
  std::vector<Completion> completions;

 private:
  void add_dependencies(Operation* op);
  void lend_priority(Operation* op, std::vector<Operation*>& raised);
  Lane* next_changed_lane();
  void retire_first(Lane& lane);
  void erase_if_finished(Operation* op);

  std::unordered_map<Id, std::unique_ptr<Operation>> operations_;
  std::unordered_map<Id, Lane> lanes_;
  std::deque<Id> changed_;  // Lanes in which something changed.
};

}  // namespace asyncuda
