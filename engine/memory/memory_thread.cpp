#include "memory/memory_thread.h"

#include <unistd.h>

#include "base/advise.h"

namespace asyncuda {

void MemoryThread::run(const Settings& settings, const Perform& perform, const Report& report) {
  Status entered = Driver{settings.api, {}}.enter(settings.context);
  for (std::vector<std::pair<Id, Step>> taken;;) {
    steps_.sleep();
    steps_.take(taken);
    for (auto& [id, step] : taken) {
      if (id == 0) return;
      report(id, entered.failed() ? entered : perform(step));
    }
  }
}

// Mapping and releasing both begin by unmapping the pages at the step's `addresses`.
Status Pager::perform(const Step& step) {
  Status status;
  for (Address address : step.addresses) {
    Status unmapped = unmap(address);
    if (!status.failed()) status = unmapped;
  }
  if (status.failed()) return status;
  if (step.kind == StepKind::kRelease) return release_spares(0);

  std::size_t count = step.bytes / settings_.page_bytes, spare_before = spare_.size();
  status = map(step.start, count);
  if (status.failed()) {
    for (std::size_t i = 0; i < count; ++i) unmap(step.start + i * settings_.page_bytes);
    release_spares(spare_before);
  }
  return status;
}

Status Pager::map(Address start, std::size_t count) {
  MemoryLocation location{kLocationDevice, settings_.ordinal};
  PageProperties properties{kAllocationPinned, 0, location, nullptr,
                            settings_.rdma ? kRdmaCapable : 0};
  std::size_t size = settings_.page_bytes;
  while (spare_.size() < count) {
    PageHandle page = 0;
    Status status = CUDA_CALL(driver_, cuMemCreate, &page, size, &properties, 0);
    if (status.failed()) return status;
    spare_.push_back(page);
  }
  for (Address address = start; address < start + count * size; address += size) {
    if (mapped_.count(address)) continue;  // Still mapped, since an earlier unmap failed.
    Status status = CUDA_CALL(driver_, cuMemMap, address, size, 0, spare_.back(), 0);
    if (status.failed()) return status;
    mapped_[address] = spare_.back();
    spare_.pop_back();
  }
  PageAccess access{location, kAccessReadWrite};
  return CUDA_CALL(driver_, cuMemSetAccess, start, count * size, &access, 1);
}

Status Pager::unmap(Address address) {
  auto found = mapped_.find(address);
  if (found == mapped_.end()) return {};
  Status status = CUDA_CALL(driver_, cuMemUnmap, address, settings_.page_bytes);
  if (status.failed()) return status;
  spare_.push_back(found->second);
  mapped_.erase(found);
  return status;
}

Status Pager::release_spares(std::size_t keep) {
  for (; spare_.size() > keep; spare_.pop_back()) {
    Status status = CUDA_CALL(driver_, cuMemRelease, spare_.back());
    if (status.failed()) return status;
  }
  return {};
}

std::vector<std::pair<Address, Pager::PageHandle>> Pager::pages() const {
  std::vector<std::pair<Address, PageHandle>> all(mapped_.begin(), mapped_.end());
  for (PageHandle page : spare_) all.emplace_back(0, page);
  return all;
}

Status pin_or_unpin(const Settings& settings, const Step& step,
                    const std::function<void(bool)>& hold) {
  Driver driver{settings.api, {}};
  bool pin = step.kind == StepKind::kPin;
  // The driver would otherwise fault the pages in while it blocks every other thread.
  std::int64_t into_page = step.start % sysconf(_SC_PAGESIZE);
  if (pin) advise_pages(step.start - into_page, step.bytes + into_page, kPopulateWrite);
  hold(true);
  Status status =
      pin ? CUDA_CALL(driver, cuMemHostRegister, step.start, step.bytes, kRegisterPortable)
          : CUDA_CALL(driver, cuMemHostUnregister, step.start);
  hold(false);
  return status;
}

}  // namespace asyncuda
