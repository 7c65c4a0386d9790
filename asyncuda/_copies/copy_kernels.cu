// The copies that CUDA's own cannot do, or do slowly. engine/streams/copy_kernels.cpp launches
// them, and copy_twins.py stands in for them on the simulator. They include no header, so that any
// NVRTC can compile them.
typedef unsigned long long u64;

constexpr int kThreads = 256, kWordsPerThread = 4, kTileSide = 32;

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

// Returns `number % axis.count`, and leaves the quotient in `number`.
__device__ __forceinline__ u64 split(u64& number, const Axis& axis) {
  u64 outer = __umul64hi(number, axis.inverse), step = number - outer * axis.count;
  if (step >= axis.count) step -= axis.count, ++outer;
  number = outer;
  return step;
}

template <int kAxes>
__device__ __forceinline__ u64 locate(const Side<kAxes>& side, u64 word) {
  u64 address = side.base, rest = side.first_word + word;
  int last = side.axis_count - 1;
#pragma unroll 1
  for (int i = 0; i < last; ++i) address += split(rest, side.axes[i]) * side.axes[i].stride;
  return address + (side.index ? side.index[rest] : rest) * side.axes[last].stride;
}

// What to move, and in which order. A block takes a tile of 1,024 words at a time.
struct Work {
  u64 words, word_bytes, tiles;
  // If its count is not zero, the stream is folded into rows of `stride` words, each of which
  // crosses `count` square tiles. A transpose then uses whole cache lines on both sides.
  Axis fold;
};

// This thread's words in a tile: the first, and how far apart they are. Some may be past the end.
// A warp takes 8 columns by 4 rows, so it needs no shared memory, which a busy SM may lack.
__device__ __forceinline__ u64 first_in(const Work& work, u64 tile, u64& apart) {
  unsigned thread = threadIdx.x;
  apart = kThreads;
  if (!work.fold.count) return tile * kThreads * kWordsPerThread + thread;
  u64 width = work.fold.stride;
  u64 column = split(tile, work.fold) * kTileSide + thread / 32 % 4 * 8 + thread % 8;
  u64 row = tile * kTileSide + thread / 128 * 16 + thread / 8 % 4;
  apart = 4 * width;
  return column < width ? row * width + column : work.words;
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
__device__ __forceinline__ void arrange(const Side<kAxes>& dst, const Side<kAxes>& src,
                                        const Work& work) {
  for (u64 tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
    u64 to[kWordsPerThread], from[kWordsPerThread], apart, word = first_in(work, tile, apart);
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i, word += apart) {
      to[i] = word < work.words ? locate(dst, word) : 0;
      from[i] = word < work.words ? locate(src, word) : 0;
    }
    switch (work.word_bytes) {
      case 16:
        move<uint4>(to, from);
        break;
      case 8:
        move<u64>(to, from);
        break;
      case 4:
        move<unsigned>(to, from);
        break;
      case 2:
        move<unsigned short>(to, from);
        break;
      default:
        move<unsigned char>(to, from);
    }
  }
}

// They differ only in the size of their arguments, which each launch has to copy.
#define ARRANGE(name, axes)                                                                \
  extern "C" __global__ void __launch_bounds__(kThreads)                                   \
      name(const __grid_constant__ Side<axes> dst, const __grid_constant__ Side<axes> src, \
           const __grid_constant__ Work work) {                                            \
    arrange(dst, src, work);                                                               \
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
