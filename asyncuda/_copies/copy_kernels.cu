// The copies that CUDA's own cannot do, or do slowly. engine/streams/copy_kernels.cpp launches
// them, and copy_twins.py stands in for them on the simulator. They include no header, so that any
// NVRTC can compile them.
typedef unsigned long long u64;

constexpr int kThreads = 256, kWordsPerThread = 4;

struct Axis {
  u64 count;
  long long stride;
  u64 inverse;  // (2^64 - 1) / count, since a division would cost more than the copy.
};

// Memory as a stream of words. Its axes go from the innermost out.
template <int kAxes>
struct Side {
  u64 base, first_word;
  const long long* index;  // If set, the positions taken along the outermost axis.
  u64 axis_count;
  Axis axes[kAxes];
};

template <int kAxes>
__device__ __forceinline__ u64 locate(const Side<kAxes>& side, u64 word) {
  u64 address = side.base, rest = side.first_word + word;
  int last = side.axis_count - 1;
#pragma unroll 1
  for (int i = 0; i < last; ++i) {
    const Axis& axis = side.axes[i];
    u64 outer = __umul64hi(rest, axis.inverse), step = rest - outer * axis.count;
    if (step >= axis.count) step -= axis.count, ++outer;
    address += step * axis.stride;
    rest = outer;
  }
  return address + (side.index ? side.index[rest] : rest) * side.axes[last].stride;
}

// All the loads come first, so that their latencies overlap.
template <class Word>
__device__ __forceinline__ void move(const u64* dst, const u64* src) {
  Word words[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    if (src[i]) words[i] = *reinterpret_cast<const Word*>(src[i]);
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    if (src[i]) *reinterpret_cast<Word*>(dst[i]) = words[i];
}

template <int kAxes>
__device__ __forceinline__ void arrange(const Side<kAxes>& dst, const Side<kAxes>& src, u64 words,
                                        u64 word_bytes) {
  constexpr u64 kTile = kThreads * kWordsPerThread;
  for (u64 first = blockIdx.x * kTile + threadIdx.x; first < words; first += gridDim.x * kTile) {
    u64 to[kWordsPerThread], from[kWordsPerThread];
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      u64 word = first + i * kThreads;
      to[i] = word < words ? locate(dst, word) : 0;
      from[i] = word < words ? locate(src, word) : 0;
    }
    switch (word_bytes) {
      case 16: move<uint4>(to, from); break;
      case 8: move<u64>(to, from); break;
      case 4: move<unsigned>(to, from); break;
      case 2: move<unsigned short>(to, from); break;
      default: move<unsigned char>(to, from);
    }
  }
}

// They differ only in the size of their arguments, which each launch has to copy.
#define ARRANGE(name, axes)                                                                \
  extern "C" __global__ void __launch_bounds__(kThreads)                                   \
      name(const __grid_constant__ Side<axes> dst, const __grid_constant__ Side<axes> src, \
           u64 words, u64 word_bytes) {                                                    \
    arrange(dst, src, words, word_bytes);                                                  \
  }
ARRANGE(asyncuda_arrange, 6)
ARRANGE(asyncuda_arrange_deep, 64)

// Copies a few flat bytes to mapped host memory, 16 for each thread.
extern "C" __global__ void __launch_bounds__(kThreads)
    asyncuda_peek(char* dst, const char* src, u64 bytes) {
  u64 at = (blockIdx.x * kThreads + threadIdx.x) * 16, end = min(at + 16, bytes);
  if (end == at + 16 && reinterpret_cast<u64>(src) % 16 == 0) {
    *reinterpret_cast<uint4*>(dst + at) = *reinterpret_cast<const uint4*>(src + at);
  } else {
    for (; at < end; ++at) dst[at] = src[at];
  }
}
