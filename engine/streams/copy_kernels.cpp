#include "streams/copy_kernels.h"

#include <algorithm>

namespace asyncuda {
namespace {

constexpr std::int64_t kThreads = 256, kWordsPerBlock = 4 * kThreads, kWidestWord = 16;
constexpr std::int64_t kMappedBlocks = 32, kMostBlocks = 1 << 20;
constexpr std::size_t kFewAxes = 6, kMostAxes = 64;

template <std::size_t kAxes>
struct Side {
  Address base;
  std::uint64_t first_word;
  const std::int64_t* index;
  std::uint64_t axis_count;
  struct {
    std::uint64_t count;
    std::int64_t stride;
    std::uint64_t inverse;
  } axes[kAxes];

  void add(std::uint64_t count, std::int64_t stride) {
    axes[axis_count++] = {count, stride, ~std::uint64_t{0} / count};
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

template <std::size_t kAxes>
Status launch_arrange(Stream& stream, Handle kernel, Stretch dst, Stretch src, std::int64_t words,
                      std::int64_t word, std::int64_t most_blocks) {
  struct {
    Side<kAxes> dst, src;
    std::int64_t words, word_bytes;
  } arguments{side_of<kAxes>(dst, word), side_of<kAxes>(src, word), words, word};
  std::int64_t blocks =
      std::clamp<std::int64_t>((words + kWordsPerBlock - 1) / kWordsPerBlock, 1, most_blocks);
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
  if (std::max(dst.memory.axes.size(), src.memory.axes.size()) < kFewAxes)
    return launch_arrange<kFewAxes>(stream, kernels.arrange, dst, src, bytes / word, word, blocks);
  return launch_arrange<kMostAxes>(stream, kernels.arrange_deep, dst, src, bytes / word, word,
                                   blocks);
}

Status launch_empty(Stream& stream, const CopyKernels& kernels) {
  Strided nothing = Strided::flat(0, kWidestWord);
  return arrange(stream, kernels, {nothing, 0}, {nothing, 0}, 0, false);
}

Status peek(Stream& stream, const CopyKernels& kernels, Address dst, Address src,
            std::int64_t bytes) {
  std::uint64_t arguments[] = {dst, src, static_cast<std::uint64_t>(bytes)};
  constexpr std::int64_t kBlockBytes = kThreads * kWidestWord;
  std::int64_t blocks = (bytes + kBlockBytes - 1) / kBlockBytes;
  return stream.launch(kernels.peek, blocks, kThreads, arguments, sizeof arguments);
}

}  // namespace asyncuda
