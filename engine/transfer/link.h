// One direction of the PCIe link, with its half of the staging ring.
//
// CUDA serves copies first come, first served. So only a couple of chunks are ever with the
// driver, and this class picks whose goes next. A copy that is queued behind a long kernel stalls
// other streams' copies, so none is issued before it can run.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/fair_queue.h"
#include "base/settings.h"
#include "order/outbox.h"
#include "streams/sm_probe.h"
#include "streams/stream.h"
#include "transfer/chunk.h"
#include "transfer/copy_workers.h"
#include "transfer/pace.h"
#include "transfer/ways.h"

namespace asyncuda {

class Link {
 public:
  Link(StepKind direction, const Settings& settings, Driver& driver, EventPool& events,
       CopyWorkers& workers, Finished& finished, Outbox& outbox);

  void start(Operation* op);
  void cancel(Operation* op);
  void reprioritize(Operation* op);
  void on_copied(Chunk* chunk);

  // Each returns whether anything moved. `poll` issues nothing.
  bool poll();
  bool issue();

  // A slot that staging can spare, or zero.
  Address lend_slot();
  bool is_ring_mapped() { return ways_.is_ring_mapped(); }
  void return_slot(Address slot) { free_slots_.push_back(slot); }

  bool is_idle() const { return transfers_ == 0; }
  bool in_flight() const { return !sent_.empty() || !on_device_.empty() || !probing_.empty(); }
  // How long the engine may sleep, with no risk of the link running dry.
  Clock::duration time_to_spare() const;
  void synchronize() {
    stream_.synchronize();
    device_stream_.synchronize();
  }

 private:
  bool choose_ways();
  bool must_pass(const Operation& op) const;
  void begin(Operation* op, bool may_use_kernel);
  bool stage();
  void cut_into_slot(Operation* op);
  bool has_slot_for_kernel() const;
  std::int64_t staged_bytes(const Operation& op) const;
  std::int64_t threads_for(const Operation& op) const;
  void fit_crew(const Operation& op);
  CopyStyle style_of(const Chunk& chunk) const;
  bool send();
  void send_chunk(Chunk* chunk);
  void note_waiting_bytes();
  void pass_on(Chunk* chunk);
  void deliver(Chunk* chunk);
  bool work_on_device();
  Status arrange_chunk(const Chunk& chunk);
  void expect_if_near();
  void expect(std::int64_t bytes);
  Chunk* new_chunk(Operation* op);
  void recycle(Chunk* chunk);
  void requeue(Operation* op);
  std::int64_t chunk_bytes() const;

  const StepKind direction_;
  const Settings& settings_;
  Driver& driver_;
  CopyWorkers& workers_;
  Finished& finished_;
  Outbox& outbox_;

  Stream stream_, device_stream_;
  Ways ways_;
  SmProbe probe_;
  std::int64_t crew_;  // The most copy threads that a chunk asks for.
  std::deque<Chunk*> sent_, for_device_, on_device_;
  std::vector<Address> free_slots_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
  std::vector<Chunk*> idle_chunks_;

  FairQueue<&Operation::start_place> unsorted_;  // Not yet known to be pinned or pageable.
  std::deque<Operation*> probing_;               // Waiting to hear whether a kernel would run.
  FairQueue<&Operation::slot_place> want_slot_;
  FairQueue<&Operation::kernel_place> want_kernel_slot_;
  FairQueue<&Operation::link_place> want_link_;
  std::size_t transfers_ = 0, copies_in_flight_ = 0;
  std::int64_t bytes_in_flight_ = 0, kernel_chunks_ = 0;
  Clock::time_point expect_urgent_until_;
  Pace pace_;
  bool is_expected_ = false;  // Whether the loop was told of what is in flight.
};

}  // namespace asyncuda
