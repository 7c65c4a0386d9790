// Slow driver calls that operations wait for: mapping device pages and pinning host memory.
//
// They have threads of their own, since they take milliseconds. They are native because a Python
// thread can wait a second for the GIL after each call while the loop is busy.
#pragma once

#include <functional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/cuda_api.h"
#include "base/mailbox.h"
#include "base/operation.h"
#include "base/settings.h"

namespace asyncuda {

class MemoryThread {
 public:
  using Perform = std::function<Status(const Step&)>;
  using Report = std::function<void(Id, Status)>;

  void post(Id id, const Step& step) { steps_.post({id, step}); }
  void stop() { steps_.post({0, {}}); }
  // Serves until stopped, on the caller's thread.
  void run(const Settings& settings, const Perform& perform, const Report& report);

 private:
  Mailbox<std::pair<Id, Step>> steps_;
};

// Knows where pages really are. A request names only where they should be, so one that fails
// cannot mislead those that were planned behind it.
class Pager {
 public:
  using PageHandle = std::uint64_t;

  explicit Pager(const Settings& settings) : settings_(settings), driver_{settings.api, {}} {}

  Status perform(const Step& step);
  // Each page's address, or zero if it is not mapped, and its handle.
  std::vector<std::pair<Address, PageHandle>> pages() const;

 private:
  Status map(Address start, std::size_t count);
  Status unmap(Address address);
  Status release_spares(std::size_t keep);

  const Settings& settings_;
  Driver driver_;
  std::unordered_map<Address, PageHandle> mapped_;
  std::vector<PageHandle> spare_;
};

// Pinning blocks other threads' copies and launches, so `hold` is on for as long as it lasts.
Status pin_or_unpin(const Settings& settings, const Step& step,
                    const std::function<void(bool)>& hold);

}  // namespace asyncuda
