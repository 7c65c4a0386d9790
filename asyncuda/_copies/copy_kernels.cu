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

// Return `number % axis.count`, and leave the quotient in `number`.
__device__ __forceinline__ u64 split(u64& number, const Axis& axis) {
  u64 outer = __umul64hi(number, axis.inverse), step = number - outer * axis.count;
  if (step >= axis.count) step -= axis.count, ++outer;
  number = outer;
  return step;
}

__device__ __forceinline__ unsigned split(unsigned& number, const Axis& axis) {
  unsigned count = axis.count, outer = __umulhi(number, axis.inverse >> 32);
  unsigned step = number - outer * count;
  if (step >= count) step -= count, ++outer;
  number = outer;
  return step;
}

// The addresses of a thread's words. Each axis is read once for all of them.
template <class Count, int kAxes>
__device__ __forceinline__ void locate(const Side<kAxes>& side, const unsigned* words,
                                       u64* addresses) {
  Count rest[kWordsPerThread];
  int last = side.axis_count - 1;
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    rest[i] = side.first_word + words[i], addresses[i] = side.base;
#pragma unroll 1
  for (int at = 0; at < last; ++at) {
    const Axis axis = side.axes[at];
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) addresses[i] += split(rest[i], axis) * axis.stride;
  }
  long long stride = side.axes[last].stride;
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    addresses[i] += side.index ? side.index[rest[i]] * stride : rest[i] * stride;
}

// What one launch moves, and in which order. A block takes a tile of 1,024 words at a time.
struct Work {
  unsigned words, word_bytes, tiles;
  unsigned is_huge;  // Whether a side needs 64 bits to count its words, which is slower.
  // If its count is not zero, the stream is folded into rows of `stride` words, with `count`
  // square tiles across them. A transpose then uses whole cache lines on both sides.
  Axis fold;
};

// This thread's words in a tile: the first, and how far apart they are. Some may be past the end.
// A warp takes 8 columns by 4 rows, so it needs no shared memory, which a busy SM may lack.
__device__ __forceinline__ unsigned first_in(const Work& work, unsigned tile, unsigned& apart) {
  unsigned thread = threadIdx.x, width = work.fold.stride;
  apart = kThreads;
  if (!work.fold.count) return tile * kThreads * kWordsPerThread + thread;
  unsigned column = split(tile, work.fold) * kTileSide + thread / 32 % 4 * 8 + thread % 8;
  unsigned row = tile * kTileSide + thread / 128 * 16 + thread / 8 % 4;
  apart = 4 * width;
  return column < width ? row * width + column : work.words;
}

// All the loads come first, so that their latencies overlap.
template <class Word>
__device__ __forceinline__ void move(const u64* dst, const u64* src, int count) {
  Word words[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    if (i < count) words[i] = *reinterpret_cast<const Word*>(src[i]);
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i)
    if (i < count) *reinterpret_cast<Word*>(dst[i]) = words[i];
}

template <int kAxes>
__device__ __forceinline__ void arrange(const Side<kAxes>& dst, const Side<kAxes>& src,
                                        const Work& work) {
  for (unsigned tile = blockIdx.x; tile < work.tiles; tile += gridDim.x) {
    unsigned words[kWordsPerThread], apart, word = first_in(work, tile, apart);
    int count = 0;
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i, word += apart) {
      count += word < work.words;
      words[i] = word < work.words ? word : 0;  // Or an index could be read past its end.
    }
    u64 to[kWordsPerThread], from[kWordsPerThread];
    if (work.is_huge) {
      locate<u64>(dst, words, to), locate<u64>(src, words, from);
    } else {
      locate<unsigned>(dst, words, to), locate<unsigned>(src, words, from);
    }
    switch (work.word_bytes) {
      case 16:
        move<uint4>(to, from, count);
        break;
      case 8:
        move<u64>(to, from, count);
        break;
      case 4:
        move<unsigned>(to, from, count);
        break;
      case 2:
        move<unsigned short>(to, from, count);
        break;
      default:
        move<unsigned char>(to, from, count);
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
