// The thread that issues and follows all work on one device. Records go in; completions come out.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "base/mailbox.h"
#include "base/settings.h"
#include "memory/memory_thread.h"
#include "order/graph.h"
#include "order/outbox.h"
#include "order/turns.h"
#include "streams/fences.h"
#include "streams/forecast.h"
#include "streams/stream_pool.h"
#include "transfer/copy_workers.h"
#include "transfer/early_read.h"
#include "transfer/link.h"

namespace asyncuda {

class Engine {
 public:
  explicit Engine(Settings settings);

  // Serves until stopped. Run it on a thread that Python started: the simulator's entry points
  // take the GIL, which is not safe from a native thread at exit.
  void run();
  // Likewise, each on a thread of its own. They return after `run` does.
  // If the device is full, the pager calls `make_room`, and tries again if that gives true.
  void run_pager(const std::function<bool()>& make_room);
  void run_pinner();
  // Only once those have returned.
  const Pager& pager() const { return pager_; }

  // Whoever takes a turn must end it. With no event, the engine marks the step's stream itself.
  Turns& turns() { return turns_; }
  void end_turn(Id id, Handle event, bool raised);

  // Any thread may call the rest, and none of them blocks.
  void submit(std::unique_ptr<Operation> op);
  void cancel(Id id) { post(Command::kCancel, id); }
  // While held, the engine issues nothing and only queries. Holds nest.
  void hold(bool on);
  void trace(bool on) { post(on ? Command::kTrace : Command::kUntrace); }
  // `run` returns when all work is over, or, if abandoned, as soon as the copy workers stop.
  void stop(bool abandon) { post(abandon ? Command::kAbandon : Command::kStop); }
  // Ready once the operation has no more need of its sources.
  std::future<void> watch(Id id);
  void reap(std::vector<Completion>& completions);
  const Settings& settings() const { return settings_; }
  Outbox& outbox() { return outbox_; }
  // The bytes of all finished uploads, or of all finished downloads.
  std::int64_t bytes_moved(bool up) const { return moved_[up].load(std::memory_order_relaxed); }

 private:
  struct Command {
    enum Kind {
      kSubmit,
      kCancel,
      kMemoryStepDone,
      kTurnEnded,
      kWatch,
      kAcknowledge,
      kCopied,
      kHold,
      kResume,
      kTrace,
      kUntrace,
      kStop,
      kAbandon
    } kind;
    Id id;
    std::unique_ptr<Operation> op;
    Chunk* chunk;
    Status status = {};
    Handle event = nullptr;
    std::shared_ptr<std::promise<void>> watcher = nullptr;
  };

  void post(Command::Kind kind, Id id = 0) { inbox_.post({kind, id, nullptr, nullptr}); }
  void run_memory_steps(MemoryThread& thread, const MemoryThread::Perform& perform);
  void begin();
  bool turn();
  void handle(Command& command);
  void admit(std::unique_ptr<Operation> op);
  void interrupt(Operation* op);
  void follow_turn(Operation* op, const Command& ended);
  bool chain(Operation* op);
  bool poll();
  bool issue();
  void settle();
  void start_step(Operation* op);
  void count_moved(const Step& step);
  void lose_device();
  void publish();
  void pause(Clock::duration quiet);
  void forecast(Operation* op);
  bool follows_forecast();
  bool is_on_link() const { return uploads_.in_flight() || downloads_.in_flight(); }
  bool is_on_streams() const;
  bool in_flight() const { return !lost_ && (is_on_link() || is_on_streams()); }
  Link* link_of(Operation* op);

  const Settings settings_;
  Driver driver_;
  EventPool events_;
  Finished finished_;
  Mailbox<Command> inbox_;
  Outbox outbox_;
  CopyWorkers workers_;
  Graph graph_;
  Link uploads_, downloads_;
  EarlyRead early_read_;
  Turns turns_;
  // Kernels by priority, then copies and fills.
  std::vector<std::unique_ptr<StreamPool>> pools_;
  Fences fences_;
  Forecast forecast_;
  Pager pager_;
  MemoryThread paging_, pinning_;

  std::atomic<std::int64_t> moved_[2] = {};  // Only counts, which order nothing.
  std::vector<Command> commands_;
  std::vector<Operation*> restarting_;
  int holds_ = 0, traces_ = 0;
  bool stopping_ = false, abandoned_ = false, lost_ = false, expects_more_ = false;
};

}  // namespace asyncuda
