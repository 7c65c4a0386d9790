#include "engine.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "transfer/host_sources.h"
#include "transfer/small_upload.h"

namespace asyncuda {
namespace {

constexpr auto kShortKernel = Microseconds(50);
constexpr auto kShortestNap = Microseconds(20), kLongestNap = Microseconds(1000);
constexpr auto kSlowestChunk = Microseconds(5000);

constexpr int kUtilityPool = kPriorities;
constexpr Status kRaised{kInvalidValue, "the function"};

using State = Operation::State;

}  // namespace

Engine::Engine(Settings settings)
    : settings_(std::move(settings)),
      driver_{settings_.api, {}},
      events_(driver_),
      outbox_(settings_),
      workers_(settings_,
               [this](Chunk* chunk) { inbox_.post({Command::kCopied, 0, nullptr, chunk}); }),
      uploads_(StepKind::kUpload, settings_, driver_, events_, workers_, finished_, outbox_),
      downloads_(StepKind::kDownload, settings_, driver_, events_, workers_, finished_, outbox_),
      early_read_(settings_, graph_, downloads_, finished_),
      turns_(outbox_),
      fences_(driver_, events_, finished_),
      pager_(settings_) {
  auto add_pool = [this](const std::vector<Handle>& handles) {
    pools_.push_back(
        std::make_unique<StreamPool>(handles, settings_.kernels, driver_, events_, finished_));
  };
  for (const auto& handles : settings_.kernel_streams) add_pool(handles);
  add_pool(settings_.utility_streams);
}

void Engine::end_turn(Id id, Handle event, bool raised) {
  inbox_.post({Command::kTurnEnded, id, nullptr, nullptr, raised ? kRaised : Status{}, event});
  turns_.pass();
}

std::future<void> Engine::watch(Id id) {
  auto watcher = std::make_shared<std::promise<void>>();
  std::future<void> read = watcher->get_future();
  inbox_.post({Command::kWatch, id, nullptr, nullptr, {}, nullptr, std::move(watcher)});
  return read;
}

void Engine::hold(bool on) {
  turns_.hold(on);
  post(on ? Command::kHold : Command::kResume);
}

void Engine::submit(std::unique_ptr<Operation> op) {
  inbox_.post({Command::kSubmit, 0, std::move(op), nullptr});
}

void Engine::reap(std::vector<Completion>& completions) {
  outbox_.take(completions);
  for (const Completion& completion : completions) {
    if (completion.outcome != Outcome::kDone && completion.outcome != Outcome::kTimed)
      post(Command::kAcknowledge, completion.id);
  }
}

void Engine::run() {
  begin();
  Clock::time_point last_moved = Clock::now();
  while (!abandoned_ && !(stopping_ && graph_.idle() && !in_flight())) {
    if (turn()) {
      last_moved = Clock::now();
    } else {
      pause(Clock::now() - last_moved);
    }
  }
  workers_.stop();
  turns_.stop();
  paging_.stop();
  pinning_.stop();
  if (!abandoned_) events_.destroy_all();
}

void Engine::run_pager(const std::function<bool()>& make_room) {
  run_memory_steps(paging_, [&](const Step& step) {
    Status status = pager_.perform(step);
    return status.code == kOutOfMemory && make_room() ? pager_.perform(step) : status;
  });
}

void Engine::run_pinner() {
  auto set_hold = [this](bool on) { hold(on); };
  run_memory_steps(pinning_,
                   [&](const Step& step) { return pin_or_unpin(settings_, step, set_hold); });
}

void Engine::run_memory_steps(MemoryThread& thread, const MemoryThread::Perform& perform) {
  thread.run(settings_, perform, [this](Id id, Status status) {
    inbox_.post({Command::kMemoryStepDone, id, nullptr, nullptr, status});
  });
}

void Engine::begin() {
  pthread_setname_np(pthread_self(), "asyncuda-engine");
  Status status = driver_.enter(settings_.context);
  if (status.failed()) driver_.lose(status);
  try {
    workers_.start();
  } catch (const std::system_error&) {
    driver_.lose({kOutOfMemory, "starting the copy threads"});
  }
}

// Returns whether anything moved.
bool Engine::turn() {
  inbox_.take(commands_);
  bool moved = !commands_.empty();
  for (Command& command : commands_) handle(command);
  if (!driver_.fault.failed()) {
    moved |= poll();
    settle();
    publish();
    moved |= holds_ == 0 && issue();
    settle();
  }
  if (driver_.fault.failed()) lose_device();
  publish();
  return moved;
}

void Engine::handle(Command& command) {
  Operation* op = command.id ? graph_.find(command.id) : nullptr;
  switch (command.kind) {
    case Command::kSubmit:
      return admit(std::move(command.op));
    case Command::kCancel:
      if (op) interrupt(op);
      return;
    case Command::kMemoryStepDone:
      if (!op) return;
      if (driver_.check(command.status.code, command.status.call).failed())
        op->fail(command.status);
      return finished_.push_back(op);
    case Command::kTurnEnded:
      turns_.forget(command.id);
      if (op) follow_turn(op, command);
      return;
    case Command::kWatch:
      if (op && std::any_of(op->steps.begin(), op->steps.end(), needs_sources))
        op->watchers.push_back(command.watcher);
      return command.watcher.reset();
    case Command::kAcknowledge:
      return graph_.acknowledge(command.id);
    case Command::kCopied:
      if (!lost_) (command.chunk->upload ? uploads_ : downloads_).on_copied(command.chunk);
      return;
    case Command::kHold:
      ++holds_;
      return;
    case Command::kResume:
      --holds_;
      return;
    case Command::kTrace:
      ++traces_;
      return;
    case Command::kUntrace:
      --traces_;
      return;
    case Command::kStop:
      stopping_ = true;
      return;
    case Command::kAbandon:
      abandoned_ = true;
      return;
  }
}

void Engine::admit(std::unique_ptr<Operation> submitted) {
  if (graph_.idle()) expects_more_ = submitted->is_prompt;
  if (traces_ > 0) submitted->times = std::make_unique<Times>();
  std::vector<Operation*> raised;
  graph_.admit(std::move(submitted), raised);
  for (Operation* op : raised) {
    if (op->state != State::kStarted || !op->has_step()) continue;
    if (Link* link = link_of(op)) {
      link->reprioritize(op);
    } else if (turns_.take_back(op->id) || (op->pool && op->pool->take_back(op))) {
      start_step(op);
    }
  }
}

// A turn that was taken early may end before the operation has started.
void Engine::follow_turn(Operation* op, const Command& ended) {
  if (op->state >= State::kEnded) return;
  op->turn_event = ended.event;
  op->stamp(Operation::kStarted);
  op->stamp(Operation::kIssued);
  if (ended.status.failed()) op->fail(ended.status);
  // Nothing is chained behind one that failed, since it may need what that should have written.
  op->is_queued = !op->stopped() && op->step().is_in_line && &op->step() == &op->steps.back();
  forecast(op);
  if (op->state == State::kStarted) fences_.start(op);
  graph_.mark_changed(op);
}

void Engine::interrupt(Operation* op) {
  op->cancelled = true;
  if (op->turn_event) return;  // What was queued cannot be taken back.
  if (op->state == State::kWaiting) {
    op->withdraw();
    graph_.end(op);
  } else if (op->state == State::kStarted && op->has_step()) {
    if (early_read_.take_back(op) || turns_.take_back(op->id) || fences_.take_back(op) ||
        (op->pool && op->pool->take_back(op))) {
      op->withdraw();
      finished_.push_back(op);
    } else if (Link* link = link_of(op)) {
      link->cancel(op);
    }
  }
}

bool Engine::poll() {
  bool moved = uploads_.poll();
  moved |= downloads_.poll();
  for (auto& pool : pools_) moved |= pool->poll();
  moved |= early_read_.poll(restarting_);
  for (Operation* op : restarting_) start_step(op);
  restarting_.clear();
  return fences_.poll(holds_ > 0) || moved;
}

bool Engine::issue() {
  bool moved = uploads_.issue();
  moved |= downloads_.issue();
  for (auto& pool : pools_) {
    while (Operation* op = pool->issue()) {
      graph_.mark_changed(op);  // Its task's next kernel can now follow it.
      outbox_.expect(kShortKernel);
      forecast(op);
      moved = true;
    }
  }
  return moved;
}

// Starts an operation right behind its task's previous one, where a stream keeps them in order.
bool Engine::chain(Operation* op) {
  if (op->steps.size() != 1) return false;
  if (op->step().kind == StepKind::kTurn) {
    if (!op->previous->is_queued || !op->step().is_in_line) return false;
    start_step(op);
    return true;
  }
  if (!op->previous->stream || holds_ > 0) return false;
  if (op->step().kind == StepKind::kDownload) early_read_.offer(op);
  return op->step().kind == StepKind::kLaunch && pools_[op->priority]->chain(op);
}

// Moves finished steps on to the next, and starts whatever that frees.
void Engine::settle() {
  auto start = [this](Operation* op) { start_step(op); };
  auto follow = [this](Operation* op) { return chain(op); };
  do {
    while (!finished_.empty() && !driver_.fault.failed()) {
      Operation* op = finished_.front();
      finished_.pop_front();
      if (op->slot) {
        op->stamp(Operation::kCrossed);
        uploads_.return_slot(std::exchange(op->slot, 0));
      }
      forecast_.end(op->id);
      if (sources_changed(op->step())) op->fail(kSourceChanged);
      if (!op->stopped()) count_moved(op->step());
      op->next_step();
      if (op->has_step() && op->cancelled) op->withdraw();
      op->stopped() ? graph_.end(op) : start_step(op);
    }
    if (driver_.fault.failed()) return;
    graph_.advance(start, follow);
  } while (!finished_.empty());
}

void Engine::start_step(Operation* op) {
  op->stamp(Operation::kStarted);
  if (!op->has_step()) return graph_.end(op);
  if (early_read_.take(op)) return;
  switch (op->step().kind) {
    case StepKind::kUpload:
      read_sources(op->step());
      if (!op->slot && holds_ == 0 && graph_.lanes() == 1 && !in_flight())
        stage_if_small(op, settings_, uploads_);
      return op->slot ? pools_[op->priority]->start(op) : uploads_.start(op);
    case StepKind::kDownload:
      return downloads_.start(op);
    case StepKind::kLaunch:
      return pools_[op->priority]->start(op);
    case StepKind::kTurn:
      return op->turn_event ? fences_.start(op) : turns_.offer(op);
    case StepKind::kCopy:
    case StepKind::kZero:
      return pools_[kUtilityPool]->start(op);
    case StepKind::kStreamFence:
    case StepKind::kEventFence:
      return fences_.start(op);
    case StepKind::kMap:
    case StepKind::kRelease:
      return paging_.post(op->id, op->step());
    case StepKind::kPin:
    case StepKind::kUnpin:
      return pinning_.post(op->id, op->step());
  }
}

void Engine::count_moved(const Step& step) {
  if (std::int64_t bytes = step.link_bytes())
    moved_[step.kind == StepKind::kUpload].fetch_add(bytes, std::memory_order_relaxed);
}

// Waiters hear of a fault only when nothing can touch their memory any more.
void Engine::lose_device() {
  if (!lost_) {
    lost_ = true;
    workers_.stop();
    uploads_.synchronize();
    downloads_.synchronize();
    for (auto& pool : pools_) pool->synchronize();
    turns_.stop();
  }
  graph_.lose_all(driver_.fault);
}

void Engine::publish() {
  if (graph_.completions.empty()) return;
  if (!is_on_link()) outbox_.expect_at_most(graph_.idle() ? Microseconds(0) : kShortKernel);
  outbox_.publish(graph_.completions);
}

void Engine::pause(Clock::duration quiet) {
  // With few CPUs, spinning would waste one. A new call waits for the share, so it must be quick.
  if (settings_.crowded && graph_.lanes() == 1 && !is_on_streams() && workers_.help()) return;
  if (is_on_streams() && !is_on_link() && follows_forecast()) return;
  if (!in_flight()) {  // Whatever comes next will wake this thread.
    return expects_more_ && quiet < settings_.idle_spin ? relax(settings_.crowded) : inbox_.sleep();
  }
  // Spin while a chunk is nearly across, since the link would idle during a wake-up.
  Clock::duration spare = Clock::duration::max();
  for (const Link* link : {&uploads_, &downloads_}) {
    if (link->in_flight()) spare = std::min(spare, link->time_to_spare());
  }
  bool is_due = spare == Clock::duration::zero();
  if (is_due && quiet < (settings_.stays_awake ? kSlowestChunk : settings_.spin))
    return relax(settings_.crowded);
  if (!is_due && !is_on_streams())
    return inbox_.sleep(std::min<Clock::duration>(spare, kLongestNap));
  if (quiet < settings_.spin) return relax(settings_.crowded);
  // Sleep longer as the work runs longer, since noticing its end late then matters less.
  Clock::duration longest = std::clamp<Clock::duration>(quiet / 100, kLongestNap, 5 * kLongestNap);
  Clock::duration nap = std::clamp<Clock::duration>(quiet / 16, kShortestNap, longest);
  inbox_.sleep(is_due ? nap : std::min(nap, spare));
}

void Engine::forecast(Operation* op) {
  const Step& step = op->step();
  std::uint64_t key = step.likeness;
  if (step.kind == StepKind::kLaunch)
    key = reinterpret_cast<std::uint64_t>(step.handle) + 31ull * step.grid[0] * step.grid[1];
  if (settings_.stays_awake && !op->stopped()) forecast_.begin(op->id, key);
}

// Returns whether it has paused. With other work on the streams, a nap could make that late.
bool Engine::follows_forecast() {
  std::optional<Forecast::Window> window = forecast_.window();
  Clock::time_point now = Clock::now();
  if (!window || now > window->until) return false;
  if (now >= window->from) {
    outbox_.expect(kShortKernel);
    relax(settings_.crowded);
    return true;
  }
  if (graph_.lanes() > forecast_.running()) return false;
  Clock::duration nap = std::min<Clock::duration>(window->expected / 8, kLongestNap);
  inbox_.sleep(std::min(nap, window->from - now));
  return true;
}

bool Engine::is_on_streams() const {
  return fences_.in_flight() || early_read_.in_flight() ||
         std::any_of(pools_.begin(), pools_.end(), [](auto& pool) { return pool->in_flight(); });
}

Link* Engine::link_of(Operation* op) {
  if (op->slot) return nullptr;
  StepKind kind = op->step().kind;
  return kind == StepKind::kUpload     ? &uploads_
         : kind == StepKind::kDownload ? &downloads_
                                       : nullptr;
}

}  // namespace asyncuda
