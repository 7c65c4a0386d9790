// What Python hands the engine when it is made. _engine/tuning.py explains the numbers.
#pragma once

#include <cstdint>
#include <vector>

#include "base/cuda_api.h"
#include "base/mailbox.h"
#include "base/operation.h"

namespace asyncuda {

// Null if they could not be loaded.
struct CopyKernels {
  Handle arrange, arrange_deep, peek;
};

struct Settings {
  EntryPoints api;
  Handle context;
  int ordinal;
  std::int64_t page_bytes;
  bool rdma;      // Whether pages are made so that a network card can use them.
  int wakeup_fd;  // An eventfd, signalled when completions arrive.

  std::vector<Handle> link_streams;  // For each direction: the link's, then the scratch copies'.
  std::vector<Handle> kernel_streams[kPriorities], utility_streams;

  Address ring;         // `slots` slots for uploads, then as many for downloads.
  Address device_ring;  // As large, for chunks that a kernel arranges. Zero if there was no room.
  Address pool_start;   // The addresses that the pager maps.
  std::int64_t pool_bytes;
  CopyKernels kernels;
  std::int64_t slots, slot_bytes, part_bytes, inline_bytes, tail_bytes;
  bool caches_slots;
  std::int64_t lone_chunk_bytes, shared_chunk_bytes;
  std::int64_t copy_threads, download_threads, thread_bytes, bulk_bytes;

  Microseconds spin, idle_spin, worker_spin, sm_patience;
  bool stays_awake;  // Whether the engine and the loop spin while a completion is near.
  bool crowded;      // Too few CPUs to spin without yielding.
};

}  // namespace asyncuda
