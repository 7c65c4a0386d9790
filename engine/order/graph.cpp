#include "order/graph.h"

#include <algorithm>

namespace asyncuda {

using State = Operation::State;

void Graph::admit(std::unique_ptr<Operation> owned, std::vector<Operation*>& raised) {
  Operation* op = owned.get();
  operations_.emplace(op->id, std::move(owned));
  Lane& lane = lanes_[op->lane_id];
  op->previous = lane.last;
  (lane.last ? lane.last->next : lane.first) = op;
  lane.last = op;
  if (!lane.unstarted) lane.unstarted = op;
  add_dependencies(op);
  op->stopped() ? end(op) : lend_priority(op, raised);
  mark_changed(op);
}

Operation* Graph::find(Id id) const {
  auto found = operations_.find(id);
  return found == operations_.end() ? nullptr : found->second.get();
}

void Graph::add_dependencies(Operation* op) {
  for (Id id : op->needs) {
    Operation* needed = find(id);
    if (!needed) continue;
    op->after.push_back(id);
    if (needed->state < State::kEnded) {
      needed->needed_by.push_back(op);
    } else if (needed->stopped() && !op->stopped()) {
      op->outcome = Outcome::kAborted, op->cause = id;
    }
  }
  for (Id id : op->after) {
    Operation* before = find(id);
    if (!before || before->state == State::kRetired || before->lane_id == op->lane_id) continue;
    before->blocked.push_back(op);
    ++op->blockers;
  }
}

void Graph::lend_priority(Operation* op, std::vector<Operation*>& raised) {
  auto raise = [&](Operation* other) {
    if (!other || other->state == State::kRetired || other->priority <= op->priority) return;
    other->priority = op->priority;
    raised.push_back(other);
  };
  auto raise_predecessors = [&](Operation* follower) {
    raise(follower->previous);
    if (follower->blockers == 0) return;
    for (Id id : follower->after) raise(find(id));
  };
  std::size_t visited = raised.size();
  raise_predecessors(op);
  while (visited < raised.size()) raise_predecessors(raised[visited++]);
}

void Graph::end(Operation* op) {
  op->state = State::kEnded;
  std::vector<Operation*> aborted;  // A work list: a chain can be too long to recurse along.
  for (std::size_t taken = 0; op; op = taken < aborted.size() ? aborted[taken++] : nullptr) {
    op->stamp(Operation::kEnded);
    if (op->times) completions.push_back({op->id, Outcome::kTimed, {}, 0, false, *op->times});
    completions.push_back({op->id, op->outcome, op->status, op->cause, false});
    mark_changed(op);
    if (!op->stopped()) continue;
    for (Operation* dependent : op->needed_by) {
      if (dependent->state != State::kWaiting) continue;
      dependent->state = State::kEnded;
      dependent->outcome = Outcome::kAborted, dependent->cause = op->id;
      aborted.push_back(dependent);
    }
  }
}

void Graph::acknowledge(Id id) {
  if (Operation* op = find(id)) {
    op->acknowledged = true;
    erase_if_finished(op);
  }
}

void Graph::lose_all(Status fault) {
  std::size_t first = completions.size();
  for (auto& [id, op] : operations_) {
    if (op->state >= State::kEnded) continue;
    completions.push_back({id, Outcome::kLost, fault, 0, op->stream != nullptr});
  }
  std::sort(completions.begin() + first, completions.end(),
            [](const Completion& a, const Completion& b) { return a.id < b.id; });
  operations_.clear();
  lanes_.clear();
  changed_.clear();
}

// Retires what can be retired in the lane. Returns null if that leaves it empty.
Lane* Graph::next_changed_lane() {
  auto found = lanes_.find(changed_.front());
  changed_.pop_front();
  if (found == lanes_.end()) return nullptr;
  Lane& lane = found->second;
  while (lane.first && lane.first->state == State::kEnded && lane.first->blockers == 0) {
    retire_first(lane);
  }
  if (lane.first) return &lane;
  lanes_.erase(found);
  return nullptr;
}

void Graph::retire_first(Lane& lane) {
  Operation* op = lane.first;
  lane.first = op->next;
  (op->next ? op->next->previous : lane.last) = nullptr;
  if (lane.unstarted == op) lane.unstarted = op->next;
  for (Operation* dependent : op->blocked) {
    if (--dependent->blockers == 0) mark_changed(dependent);
  }
  op->state = State::kRetired;
  erase_if_finished(op);
}

void Graph::erase_if_finished(Operation* op) {
  if (op->state != State::kRetired || (op->stopped() && !op->acknowledged)) return;
  Id id = op->id;
  if (op->stopped()) completions.push_back({id, Outcome::kDone, {}, 0, false});
  operations_.erase(id);
}

}  // namespace asyncuda
