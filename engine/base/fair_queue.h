// Operations that wait for a resource: by priority, in turn within one, and never starved.
#pragma once

#include <algorithm>
#include <list>

#include "base/operation.h"

namespace asyncuda {

template <QueuePlace Progress::* Place>
class FairQueue {
 public:
  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }

  void push(Operation* op) {
    QueuePlace& place = op->*Place;
    if (place.queue) return;
    auto& line = lines_[op->priority];
    place = {this, op->priority, line.insert(line.end(), op)};
    ++size_;
  }

  bool remove(Operation* op) {
    QueuePlace& place = op->*Place;
    if (place.queue != this) return false;
    lines_[place.priority].erase(place.position);
    place.queue = nullptr;
    --size_;
    return true;
  }

  void reprioritize(Operation* op) {
    if (remove(op)) push(op);
  }

  // Takes the next operation, but only if one of priority `needed` or higher is waiting.
  Operation* pop(int needed = kPriorities - 1) {
    int chosen = -1;
    for (int priority = 0; priority < kPriorities; ++priority) {
      if (lines_[priority].empty()) continue;
      if (chosen < 0 && priority > needed) return nullptr;
      if (chosen < 0 || ++passed_over_[priority] >= kMostPassedOver) chosen = priority;
    }
    if (chosen < 0) return nullptr;
    passed_over_[chosen] = 0;
    give_way(lines_[chosen]);
    Operation* op = lines_[chosen].front();
    remove(op);
    return op;
  }

 private:
  static constexpr int kLongestSearch = 32;
  static constexpr std::int64_t kSmallestToGiveWay = 1 << 20;

  // Similar transfers that took turns would all end together, and leave the GPU and the other
  // direction idle until then. So a transfer lets an older one go first, unless that one has more
  // bytes left. The older one would have ended first anyway, so neither ends later.
  static void give_way(std::list<Operation*>& line) {
    std::int64_t left = line.front()->uncut_bytes;
    if (left < kSmallestToGiveWay) return;
    auto first = line.begin(), oldest = first, at = first;
    for (int i = 0; i < kLongestSearch && ++at != line.end(); ++i) {
      if ((*at)->id < (*oldest)->id && (*at)->uncut_bytes <= left) oldest = at;
    }
    std::swap(((*first)->*Place).position, ((*oldest)->*Place).position);
    std::iter_swap(first, oldest);
  }

  std::list<Operation*> lines_[kPriorities];
  int passed_over_[kPriorities] = {};
  std::size_t size_ = 0;
};

}  // namespace asyncuda
