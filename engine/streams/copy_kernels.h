// Launches the built-in kernels of asyncuda/_copies/copy_kernels.cu.
#pragma once

#include <cstdint>

#include "base/settings.h"
#include "base/strided.h"
#include "streams/stream.h"

namespace asyncuda {

// A stream of bytes from `offset` on. Any index is in device memory.
struct Stretch {
  const Strided& memory;
  std::int64_t offset;
};

// The widest word, up to 16 bytes, that every run of it starts and ends on.
std::int64_t word_of(const Strided& memory);

// With `is_mapped`, one side is host memory. A few blocks then fill the link, and more would only
// keep SMs from other work. One launch counts its words in 32 bits, so `bytes` is at most 512 MiB.
Status arrange(Stream& stream, const CopyKernels& kernels, Stretch dst, Stretch src,
               std::int64_t bytes, bool is_mapped);
// A launch that needs an SM as `arrange` does, and touches nothing.
Status launch_empty(Stream& stream, const CopyKernels& kernels);
Status peek(Stream& stream, const CopyKernels& kernels, Address dst, Address src,
            std::int64_t bytes);

}  // namespace asyncuda
