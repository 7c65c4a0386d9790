#include "streams/copy_kernels.h"

#include <algorithm>
#include <cstdlib>

namespace asyncuda {
namespace {

constexpr std::int64_t kThreads = 256, kTileSide = 32, kWidestWord = 16;
constexpr std::int64_t kSector = 32;  // The GPU reads and writes its memory this much at a time.
constexpr std::int64_t kFewestFoldedRows = 8;
constexpr std::int64_t kMappedBlocks = 32, kMostBlocks = 1 << 20;
constexpr std::size_t kFewAxes = 6, kMostAxes = 64;

struct KernelAxis {
  std::uint64_t count;
  std::int64_t stride;
  std::uint64_t inverse;
};

KernelAxis kernel_axis(std::uint64_t count, std::int64_t stride) {
  return {count, stride, ~std::uint64_t{0} / count};
}

struct Work {
  std::uint32_t words, word_bytes, tiles, is_huge;
  KernelAxis fold;
};

template <std::size_t kAxes>
struct Side {
  Address base;
  std::uint64_t first_word;
  const std::int64_t* index;
  std::uint64_t axis_count;
  KernelAxis axes[kAxes];

  void add(std::uint64_t count, std::int64_t stride) {
    axes[axis_count++] = kernel_axis(count, stride);
  }
};

// Python leaves out axes of one item, and an array has fewer than 2^60 bytes, so they all fit.
template <std::size_t kAxes>
Side<kAxes> side_of(Stretch stretch, std::int64_t word) {
  const Strided& memory = stretch.memory;
  Side<kAxes> side{
      memory.base, static_cast<std::uint64_t>(stretch.offset / word), memory.index, 0, {}};
  if (memory.run > word || memory.axes.empty()) side.add(memory.run / word, word);
  for (const Axis& axis : memory.axes) side.add(axis.count, axis.stride);
  return side;
}

std::int64_t divide_up(std::int64_t number, std::int64_t by) { return (number + by - 1) / by; }

// How many words apart in the stream those are that share a sector, as in a transpose. Zero if
// they are close enough for a flat tile, or too few for a square one.
std::int64_t fold_width(const Strided& memory, std::int64_t words, std::int64_t word) {
  if (memory.run >= kSector) return 0;
  std::int64_t width = memory.run / word;
  for (const Axis& axis : memory.axes) {
    if (std::abs(axis.stride) < kSector && axis.count >= kFewestFoldedRows)
      return width >= kTileSide && words / width >= kFewestFoldedRows ? width : 0;
    width *= axis.count;
  }
  return 0;
}

bool is_huge(const Strided& memory, std::int64_t word) {
  std::int64_t words = memory.run / word;
  for (const Axis& axis : memory.axes) words *= axis.count;
  return words > UINT32_MAX;
}

Work work_of(const Strided& dst, const Strided& src, std::int64_t bytes, std::int64_t word,
             bool may_fold) {
  std::uint32_t words = bytes / word, tiles = divide_up(words, kTileSide * kTileSide);
  Work work{
      words, static_cast<std::uint32_t>(word), tiles, is_huge(dst, word) || is_huge(src, word), {}};
  std::int64_t width = std::max(fold_width(dst, words, word), fold_width(src, words, word));
  if (may_fold && width) {
    work.fold = kernel_axis(divide_up(width, kTileSide), width);
    work.tiles = work.fold.count * divide_up(words, kTileSide * width);
  }
  return work;
}

template <std::size_t kAxes>
Status launch_arrange(Stream& stream, Handle kernel, Stretch dst, Stretch src, const Work& work,
                      std::int64_t most_blocks) {
  struct {
    Side<kAxes> dst, src;
    Work work;
  } arguments{side_of<kAxes>(dst, work.word_bytes), side_of<kAxes>(src, work.word_bytes), work};
  std::int64_t blocks = std::clamp<std::int64_t>(work.tiles, 1, most_blocks);
  return stream.launch(kernel, blocks, kThreads, &arguments, sizeof arguments);
}

std::int64_t lowest_bit(std::uint64_t bits) { return bits & -bits; }

}  // namespace

std::int64_t word_of(const Strided& memory) {
  std::uint64_t bits = kWidestWord | memory.base | memory.run;
  for (const Axis& axis : memory.axes) bits |= axis.stride;
  return lowest_bit(bits);
}

Status arrange(Stream& stream, const CopyKernels& kernels, Stretch dst, Stretch src,
               std::int64_t bytes, bool is_mapped) {
  std::int64_t word =
      lowest_bit(word_of(dst.memory) | word_of(src.memory) | dst.offset | src.offset | bytes);
  std::int64_t blocks = is_mapped ? kMappedBlocks : kMostBlocks;
  Work work =
      work_of(dst.memory, src.memory, bytes, word, !is_mapped);  // The link wants long runs.
  if (std::max(dst.memory.axes.size(), src.memory.axes.size()) < kFewAxes)
    return launch_arrange<kFewAxes>(stream, kernels.arrange, dst, src, work, blocks);
  return launch_arrange<kMostAxes>(stream, kernels.arrange_deep, dst, src, work, blocks);
}

Status launch_empty(Stream& stream, const CopyKernels& kernels) {
  Strided nothing = Strided::flat(0, kWidestWord);
  return arrange(stream, kernels, {nothing, 0}, {nothing, 0}, 0, false);
}

Status peek(Stream& stream, const CopyKernels& kernels, Address dst, Address src,
            std::int64_t bytes) {
  std::uint64_t arguments[] = {dst, src, static_cast<std::uint64_t>(bytes)};
  constexpr std::int64_t kBlockBytes = kThreads * kWidestWord;
  std::int64_t blocks = divide_up(bytes, kBlockBytes);
  return stream.launch(kernels.peek, blocks, kThreads, arguments, sizeof arguments);
}

}  // namespace asyncuda
