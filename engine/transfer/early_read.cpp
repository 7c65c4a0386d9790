#include "transfer/early_read.h"

#include <algorithm>
#include <cstring>

#include "streams/copy_kernels.h"

namespace asyncuda {

using State = Operation::State;

bool EarlyRead::suits(Operation* op) const {
  Operation* before = op->previous;
  bool ends_on_its_stream = before->step_index + 1 == before->steps.size() && !before->stopped() &&
                            before->step().kind == StepKind::kLaunch;
  if (!ends_on_its_stream || op->step().segments.size() != 1) return false;
  const Segment& segment = op->segment();
  // Only the pool's memory, since only its unmapping can be held back. Reading what that kernel
  // writes also keeps the memory in use for as long as the kernel runs.
  return segment.is_plain() && segment.bytes <= settings_.inline_bytes &&
         segment.device.base - settings_.pool_start < static_cast<Address>(settings_.pool_bytes) &&
         std::count(op->needs.begin(), op->needs.end(), before->id);
}

void EarlyRead::offer(Operation* op) {
  if (slot_ || !settings_.kernels.peek || !suits(op) || !downloads_.is_ring_mapped()) return;
  slot_ = downloads_.lend_slot();
  if (!slot_) return;
  wanted_by_ = op->id;
  source_ = op->segment().device.base, bytes_ = op->segment().bytes;
  stream_ = op->previous->stream;
  status_ = peek(*stream_, settings_.kernels, slot_, source_, bytes_);
  ticket_ = stream_->mark();
}

bool EarlyRead::take(Operation* op) {
  if (!slot_) return false;
  if (op->id == wanted_by_) {
    op->stamp(Operation::kIssued);
    give_up_at_ = Clock::now() + settings_.sm_patience;
    return true;
  }
  auto holds_source = [this](Address page) {
    return page < source_ + bytes_ && source_ < page + settings_.page_bytes;
  };
  const std::vector<Address>& pages = op->step().addresses;
  if (std::none_of(pages.begin(), pages.end(), holds_source)) return false;
  held_back_.push_back(op);
  return true;
}

bool EarlyRead::take_back(Operation* op) {
  if (op->id != wanted_by_) return false;
  wanted_by_ = 0;
  return true;
}

bool EarlyRead::poll(std::vector<Operation*>& restart) {
  if (!slot_) return false;
  Operation* op = graph_.find(wanted_by_);
  if (op && op->state == State::kWaiting) return false;
  if (op && op->state != State::kStarted) op = nullptr;
  if (!stream_->has_reached(ticket_)) {
    if (!op || Clock::now() < give_up_at_) return false;
    wanted_by_ = 0;
    restart.push_back(op);
    return true;
  }
  if (op) {
    auto bytes_at = [](Address address) { return reinterpret_cast<char*>(address); };
    if (status_.failed()) op->fail(status_);
    if (!op->stopped()) std::memcpy(bytes_at(op->segment().other.base), bytes_at(slot_), bytes_);
    op->stamp(Operation::kCrossed);
    finished_.push_back(op);
  }
  downloads_.return_slot(slot_);
  wanted_by_ = slot_ = 0;
  restart.insert(restart.end(), held_back_.begin(), held_back_.end());
  held_back_.clear();
  return true;
}

}  // namespace asyncuda
