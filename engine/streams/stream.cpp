#include "streams/stream.h"

#include <algorithm>
#include <utility>

namespace asyncuda {
namespace {

constexpr std::size_t kSmallestBatch = 4;

Memcpy2D::Side side_of(bool on_host, Address address, std::int64_t pitch) {
  Memcpy2D::Side side{};
  side.memory_type = on_host ? kHostMemory : kDeviceMemory;
  (on_host ? side.host : side.device) = address;
  side.pitch = pitch;
  return side;
}

}  // namespace

Status EventPool::record(Handle stream, Handle* event) {
  if (idle_.empty()) {
    Handle created = nullptr;
    Status status = CUDA_CALL(driver_, cuEventCreate, &created, kEventDisableTiming);
    if (status.failed()) return status;
    all_.push_back(created);
    idle_.push_back(created);
  }
  Status status = CUDA_CALL(driver_, cuEventRecord, idle_.back(), stream);
  if (status.failed()) return status;
  *event = idle_.back();
  idle_.pop_back();
  return status;
}

void EventPool::destroy_all() {
  for (Handle event : all_) driver_.api.cuEventDestroy(event);
  all_.clear();
  idle_.clear();
}

Status Stream::copy(StepKind kind, const Copy2D& piece) {
  if (piece.rows > 1) {
    Memcpy2D request{side_of(kind == StepKind::kUpload, piece.src, piece.src_pitch),
                     side_of(kind == StepKind::kDownload, piece.dst, piece.dst_pitch),
                     static_cast<std::size_t>(piece.width), static_cast<std::size_t>(piece.rows)};
    return CUDA_CALL(driver_, cuMemcpy2DAsync, &request, handle_);
  }
  if (kind == StepKind::kUpload) {
    return CUDA_CALL(driver_, cuMemcpyHtoDAsync, piece.dst, piece.src, piece.width, handle_);
  }
  if (kind == StepKind::kDownload) {
    return CUDA_CALL(driver_, cuMemcpyDtoHAsync, piece.dst, piece.src, piece.width, handle_);
  }
  return CUDA_CALL(driver_, cuMemcpyDtoDAsync, piece.dst, piece.src, piece.width, handle_);
}

Status Stream::copy(StepKind kind, const std::vector<Copy2D>& copies) {
  // Use one driver call for all, since a call costs more than moving 64 KiB does.
  if (driver_.api.cuMemcpyBatchAsync && copies.size() >= kSmallestBatch &&
      std::all_of(copies.begin(), copies.end(),
                  [](const Copy2D& piece) { return piece.rows == 1; })) {
    std::vector<Address> dst, src;
    std::vector<std::size_t> sizes;
    for (const Copy2D& piece : copies) {
      dst.push_back(piece.dst);
      src.push_back(piece.src);
      sizes.push_back(piece.width);
    }
    CopyAttributes attributes{kAccessInStreamOrder, {}, kPreferCopyEngines};
    std::size_t first = 0, failed_index = 0;
    Status status = CUDA_CALL(driver_, cuMemcpyBatchAsync, dst.data(), src.data(), sizes.data(),
                              copies.size(), &attributes, &first, 1, &failed_index, handle_);
    if (status.code != kNotSupported) return status;
  }
  Status status;
  for (std::size_t i = 0; i < copies.size() && !status.failed(); ++i)
    status = copy(kind, copies[i]);
  return status;
}

Status Stream::copy_on_device(Copy2D piece) {
  Status status = copy(StepKind::kCopy, piece);
  if (status.code != kInvalidValue || piece.rows == 1) return status;
  status = {};
  for (auto rows = std::exchange(piece.rows, 1); rows > 0 && !status.failed(); --rows) {
    status = copy(StepKind::kCopy, piece);
    piece.dst += piece.dst_pitch, piece.src += piece.src_pitch;
  }
  return status;
}

Status Stream::zero(Address address, std::int64_t bytes) {
  return CUDA_CALL(driver_, cuMemsetD8Async, address, 0, bytes, handle_);
}

Status Stream::launch(Step& step) {
  std::size_t size = step.arguments.size();
  void* extra[] = {reinterpret_cast<void*>(kLaunchParamBuffer), step.arguments.data(),
                   reinterpret_cast<void*>(kLaunchParamSize), &size, nullptr};
  if (step.cooperative) {
    LaunchAttribute cooperative{kLaunchCooperative, {1}};
    LaunchConfig config{{}, {}, step.shared, handle_, &cooperative, 1};
    std::copy_n(step.grid, 3, config.grid);
    std::copy_n(step.block, 3, config.block);
    return CUDA_CALL(driver_, cuLaunchKernelEx, &config, step.handle, nullptr,
                     size ? extra : nullptr);
  }
  return CUDA_CALL(driver_, cuLaunchKernel, step.handle, step.grid[0], step.grid[1], step.grid[2],
                   step.block[0], step.block[1], step.block[2], step.shared, handle_, nullptr,
                   size ? extra : nullptr);
}

Status Stream::launch(Handle kernel, unsigned blocks, unsigned threads, void* arguments,
                      std::size_t size) {
  void* extra[] = {reinterpret_cast<void*>(kLaunchParamBuffer), arguments,
                   reinterpret_cast<void*>(kLaunchParamSize), &size, nullptr};
  return CUDA_CALL(driver_, cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, handle_,
                   nullptr, extra);
}

Stream::Ticket Stream::mark() {
  // The work is already issued, so a failure here cannot end it: the stream is queried instead.
  Handle event = nullptr;
  events_.record(handle_, &event);
  marks_.push_back(event);
  return reached_ + marks_.size();
}

bool Stream::has_reached(Ticket ticket) {
  while (reached_ < ticket) {
    Handle event = marks_.front();
    Status status = event ? CUDA_CALL(driver_, cuEventQuery, event)
                          : CUDA_CALL(driver_, cuStreamQuery, handle_);
    if (status.code == kNotReady) return false;
    if (status.failed()) {
      driver_.lose(status);
      return false;
    }
    if (event) events_.give_back(event);
    marks_.pop_front();
    ++reached_;
  }
  return true;
}

}  // namespace asyncuda
