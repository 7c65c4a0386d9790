// The lock under which Python queues other libraries' work: a run's function, or a graph's launch.
//
// The engine offers each operation once its inputs are ready. Whoever has had the turn passes it on
// directly, with no trip through the engine's thread.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <unordered_set>

#include "base/operation.h"
#include "order/outbox.h"

namespace asyncuda {

class Turns {
 public:
  explicit Turns(Outbox& outbox) : outbox_(outbox) {}

  // For the engine's thread. `take_back` returns whether the operation was still waiting.
  void offer(Operation* op);
  bool take_back(Id id);
  void forget(Id id);
  void stop();

  // Each gives an id, or zero. The first blocks, and gives zero only once the engine has stopped.
  Id take_on_thread();
  Id take_on_loop();
  // For an operation that Python knows to be ready, although it may not have been offered yet.
  Id take_early(Id id);
  void pass();
  void hold(bool on);

 private:
  using Line = std::map<Id, Taker>;

  Line* next_line();
  Id take(bool on_loop);
  bool remove(Id id);
  void announce();

  Outbox& outbox_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Line lines_[kPriorities];
  int passed_over_[kPriorities] = {};
  std::unordered_set<Id> taken_early_;
  int holders_ = 0, holds_ = 0;
  bool is_shared_ = false;  // Whether the holders are runs, which may have it together.
  bool stopped_ = false;
};

}  // namespace asyncuda
