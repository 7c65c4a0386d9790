// The few CUDA entry points the engine calls. Python resolves them, so no CUDA header is needed.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>

namespace asyncuda {

using Handle = void*;
using Address = std::uint64_t;

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kNotReady = 600, kNotSupported = 801;
constexpr int kCaptureImplicit = 906;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kCaptureModeRelaxed = 2;
constexpr unsigned kHostMemory = 1, kDeviceMemory = 2;
constexpr int kPointerMemoryType = 2, kPointerRangeStart = 11, kPointerRangeSize = 12;
constexpr int kLocationDevice = 1, kAllocationPinned = 1, kAccessReadWrite = 3;
constexpr std::uint64_t kRdmaCapable = 1 << 8;
constexpr unsigned kRegisterPortable = 1;
constexpr int kAccessInStreamOrder = 1;
constexpr unsigned kPreferCopyEngines = 1;
constexpr std::uintptr_t kLaunchParamBuffer = 1, kLaunchParamSize = 2;
constexpr int kLaunchCooperative = 2;

// CUDA_MEMCPY2D
struct Memcpy2D {
  struct Side {
    std::size_t x, y;
    unsigned memory_type;
    Address host, device;
    Handle array;
    std::size_t pitch;
  } src, dst;
  std::size_t width, rows;
};

// CUmemcpyAttributes
struct CopyAttributes {
  int source_access_order, location_hints[4];
  unsigned flags;
};

// CUlaunchAttribute and CUlaunchConfig
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};
struct LaunchConfig {
  unsigned grid[3], block[3], shared;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// CUmemLocation, CUmemAllocationProp and CUmemAccessDesc
struct MemoryLocation {
  int type, ordinal;
};
struct PageProperties {
  int type, handle_types;
  MemoryLocation location;
  void* windows_only;
  std::uint64_t flags;
};
struct PageAccess {
  MemoryLocation location;
  int flags;
};

// The outcome of a driver call: a CUresult, and the call that gave it.
struct Status {
  int code = 0;
  const char* call = "";
  bool failed() const { return code != 0; }
};

// _cuda/versions.py gives the version of each signature.
struct EntryPoints {
  int (*cuCtxSetCurrent)(Handle);
  int (*cuCtxPushCurrent)(Handle);
  int (*cuCtxPopCurrent)(Handle*);
  int (*cuThreadExchangeStreamCaptureMode)(int*);
  int (*cuMemcpyHtoDAsync)(Address, Address, std::size_t, Handle);
  int (*cuMemcpyDtoHAsync)(Address, Address, std::size_t, Handle);
  int (*cuMemcpyDtoDAsync)(Address, Address, std::size_t, Handle);
  int (*cuMemcpy2DAsync)(const Memcpy2D*, Handle);
  int (*cuMemsetD8Async)(Address, unsigned char, std::size_t, Handle);
  int (*cuLaunchKernel)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, Handle, void**, void**);
  int (*cuLaunchKernelEx)(const LaunchConfig*, Handle, void**, void**);
  int (*cuEventCreate)(Handle*, unsigned);
  int (*cuEventDestroy)(Handle);
  int (*cuEventRecord)(Handle, Handle);
  int (*cuEventQuery)(Handle);
  int (*cuStreamQuery)(Handle);
  int (*cuStreamSynchronize)(Handle);
  int (*cuStreamIsCapturing)(Handle, int*);
  int (*cuPointerGetAttributes)(unsigned, int*, void**, Address);
  int (*cuMemCreate)(std::uint64_t*, std::size_t, const PageProperties*, std::uint64_t);
  int (*cuMemRelease)(std::uint64_t);
  int (*cuMemMap)(Address, std::size_t, std::size_t, std::uint64_t, std::uint64_t);
  int (*cuMemUnmap)(Address, std::size_t);
  int (*cuMemSetAccess)(Address, std::size_t, const PageAccess*, std::size_t);
  int (*cuMemHostRegister)(Address, std::size_t, unsigned);
  int (*cuMemHostUnregister)(Address);
  // Null before CUDA 12.8. Later drivers still offer that version's signature, which this is.
  int (*cuMemcpyBatchAsync)(Address*, Address*, std::size_t*, std::size_t, CopyAttributes*,
                            std::size_t*, std::size_t, std::size_t* failed_index, Handle);
};

// clang-format off
#define ASYNCUDA_ENTRY_POINTS(X) \
  X(cuCtxSetCurrent) \
  X(cuCtxPushCurrent) \
  X(cuCtxPopCurrent) \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuMemcpyHtoDAsync) \
  X(cuMemcpyDtoHAsync) \
  X(cuMemcpyDtoDAsync) \
  X(cuMemcpy2DAsync) \
  X(cuMemsetD8Async) \
  X(cuLaunchKernel) \
  X(cuLaunchKernelEx) \
  X(cuEventCreate) \
  X(cuEventDestroy) \
  X(cuEventRecord) \
  X(cuEventQuery) \
  X(cuStreamQuery) \
  X(cuStreamSynchronize) \
  X(cuStreamIsCapturing) \
  X(cuPointerGetAttributes) \
  X(cuMemCreate) \
  X(cuMemRelease) \
  X(cuMemMap) \
  X(cuMemUnmap) \
  X(cuMemSetAccess) \
  X(cuMemHostRegister) \
  X(cuMemHostUnregister) \
  X(cuMemcpyBatchAsync)
// clang-format on

// Errors after which the context is gone.
constexpr int kFatalCodes[] = {214, 226, 700, 702, 710, 714, 715,
                               716, 717, 718, 719, 721, 810, 911};

inline bool is_fatal(int code) {
  return code && std::count(std::begin(kFatalCodes), std::end(kFatalCodes), code);
}

#define CUDA_CALL(driver, name, ...) (driver).check((driver).api.name(__VA_ARGS__), #name)

// Makes driver calls and remembers a fatal error. Each thread has its own.
struct Driver {
  EntryPoints api;
  Status fault;  // The first error that lost the device.

  Status check(int code, const char* call) {
    if (is_fatal(code)) lose({code, call});
    return {code, call};
  }
  // Prepares this thread. In any mode but relaxed, its calls would break a graph capture elsewhere.
  Status enter(Handle context) {
    int mode = kCaptureModeRelaxed;
    Status status = CUDA_CALL(*this, cuCtxSetCurrent, context);
    return status.failed() ? status : CUDA_CALL(*this, cuThreadExchangeStreamCaptureMode, &mode);
  }
  void lose(Status cause) {
    if (!fault.failed()) fault = cause;
  }
};

}  // namespace asyncuda
