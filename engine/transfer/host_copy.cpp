#include "transfer/host_copy.h"

#include <algorithm>
#include <cstring>
#include <optional>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace asyncuda {
namespace {

char* bytes_at(Address address) { return reinterpret_cast<char*>(address); }

// Shorter runs are always written to the core's own cache.
constexpr std::int64_t kLongRun = 32 * 1024;

#if defined(__x86_64__)
constexpr std::size_t kLine = 64, kPage = 4096, kPages = 4, kGroup = kPages * kPage;

// Moves a line from this core's cache to the shared one. Older assemblers lack the mnemonic.
void demote(const char* line) { asm volatile(".byte 0x0f, 0x1c, 0x07" ::"D"(line)); }

const bool can_demote = [] {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c >> 25 & 1);  // CLDEMOTE
}();

void demote_all(const char* start, std::size_t bytes) {
  for (std::size_t at = 0; can_demote && at < bytes; at += kLine) demote(start + at);
}

// Copies four pages side by side, since the hardware prefetcher stops at each page's end.
template <CopyStyle kStyle>
__attribute__((target("avx2,prfchw"))) void copy_pages(char* dst, const char* src,
                                                       std::size_t bytes) {
  const std::size_t head = -reinterpret_cast<Address>(dst) % kLine;
  std::memcpy(dst, src, head);
  std::size_t done = head;
  for (; done + kGroup <= bytes; done += kGroup) {
    for (std::size_t line = done; line < done + kPage; line += kLine) {
      for (std::size_t at = line; at < line + kGroup; at += kPage) {
        auto from = reinterpret_cast<const __m256i*>(src + at);
        auto to = reinterpret_cast<__m256i*>(dst + at);
        __m256i low = _mm256_loadu_si256(from), high = _mm256_loadu_si256(from + 1);
        if constexpr (kStyle == CopyStyle::kStreaming) {
          __builtin_prefetch(src + at + kGroup, 0, 2);
          _mm256_stream_si256(to, low);
          _mm256_stream_si256(to + 1, high);
        } else {
          if (at + 8 * kLine < bytes) __builtin_prefetch(dst + at + 8 * kLine, 1, 3);
          _mm256_store_si256(to, low);
          _mm256_store_si256(to + 1, high);
          if (done > head) demote(dst + at - kGroup);  // By now, its store has retired.
        }
      }
    }
  }
  std::memcpy(dst + done, src + done, bytes - done);
  if constexpr (kStyle == CopyStyle::kDemoted)
    demote_all(dst + done - kGroup, bytes - done + kGroup);
  _mm_sfence();  // Streaming stores are not ordered by the release that publishes the part.
}
#else
void demote_all(const char*, std::size_t) {}
#endif

void copy_run(char* dst, const char* src, std::size_t bytes, [[maybe_unused]] CopyStyle style) {
#if defined(__x86_64__)
  if (style != CopyStyle::kCached && bytes >= kLongRun && __builtin_cpu_supports("avx2")) {
    return style == CopyStyle::kDemoted && can_demote
               ? copy_pages<CopyStyle::kDemoted>(dst, src, bytes)
               : copy_pages<CopyStyle::kStreaming>(dst, src, bytes);
  }
#endif
  std::memcpy(dst, src, bytes);
}

// Moves N to 2N bytes as one or two fixed-size moves: a memcpy call per run costs far more.
template <std::int64_t N>
auto narrow_mover(std::int64_t width) {
  return [tail = width - N](Address dst, Address src) {
    std::memcpy(bytes_at(dst), bytes_at(src), N);
    if (N > 1 && tail) std::memcpy(bytes_at(dst + tail), bytes_at(src + tail), N);
  };
}

// Calls `use` with the quickest function that moves a run of `width` bytes.
template <class Use>
void with_mover(std::int64_t width, CopyStyle style, Use use) {
  if (width < 2) return use(narrow_mover<1>(width));
  if (width < 4) return use(narrow_mover<2>(width));
  if (width < 8) return use(narrow_mover<4>(width));
  if (width < 16) return use(narrow_mover<8>(width));
  if (width < 32) return use(narrow_mover<16>(width));
  if (width <= 64) return use(narrow_mover<32>(width));
  use([=](Address dst, Address src) { copy_run(bytes_at(dst), bytes_at(src), width, style); });
}

void copy_rows(const Copy2D& rows, CopyStyle style) {
  with_mover(rows.width, style, [piece = rows](auto move) {
    auto [dst, src, width, count, dst_pitch, src_pitch] = piece;
    for (; count > 0; --count, dst += dst_pitch, src += src_pitch) move(dst, src);
  });
}

// For memory in which few runs are evenly spaced, such as an image's reversed channels or indexed
// rows. Its innermost axes make a block, whose runs' offsets are worked out only once.
class Blocks {
 public:
  static bool suit(const Strided& memory) {
    return memory.index || (memory.axes.size() > 1 && memory.axes[0].count < kFewRuns);
  }

  explicit Blocks(const Strided& memory) : memory_(memory) {
    for (; axis_ + 1 < memory.axes.size() && runs_ * memory.axes[axis_].count <= kMostRuns;
         ++axis_) {
      auto [count, stride] = memory.axes[axis_];
      for (std::int64_t i = runs_; i < runs_ * count; ++i)
        offsets_[i] = offsets_[i - runs_] + stride;
      runs_ *= count;
    }
  }

  std::int64_t bytes() const { return runs_ * memory_.run; }

  // Copies whole blocks from `offset` on, which starts one. Returns their bytes.
  std::int64_t copy(std::int64_t offset, std::int64_t limit, Address slot, bool into_slot,
                    CopyStyle style) const {
    auto [count, stride] = memory_.axes[axis_];
    std::int64_t first = offset / bytes() % count,
                 blocks = std::min(count - first, limit / bytes());
    const std::int64_t* index = axis_ + 1 == memory_.axes.size() ? memory_.index : nullptr;
    Address base = memory_.address_at(offset) - (index ? index[first] : first) * stride;
    // By value, or every store through a char pointer would make the compiler load them again.
    with_mover(
        memory_.run, style,
        [=, stride = stride, run = memory_.run, runs = runs_, offsets = offsets_](auto move) {
          Address at = slot;
          for (std::int64_t block = first, end = first + blocks; block < end; ++block) {
            if (index && block + kRowsAhead < end)
              __builtin_prefetch(bytes_at(base + index[block + kRowsAhead] * stride));
            Address start = base + (index ? index[block] : block) * stride;
            for (std::int64_t i = 0; i < runs; ++i, at += run)
              into_slot ? move(at, start + offsets[i]) : move(start + offsets[i], at);
          }
        });
    return blocks * bytes();
  }

 private:
  static constexpr std::int64_t kFewRuns = 32, kMostRuns = 256, kRowsAhead = 8;

  const Strided& memory_;
  std::size_t axis_ = 0;  // The one along which the blocks lie.
  std::int64_t runs_ = 1, offsets_[kMostRuns] = {};
};

template <class Word, class Reverse>
void swap_words(char* at, const char* end, std::int64_t period, Reverse reverse) {
  for (Word word; at < end; at += period) {
    std::memcpy(&word, at, sizeof word);
    word = reverse(word);
    std::memcpy(at, &word, sizeof word);
  }
}

void swap_every(std::int64_t step, char* at, const char* end, std::int64_t size) {
  if (size == 2) {
    swap_words<std::uint16_t>(at, end, step, [](auto w) { return __builtin_bswap16(w); });
  } else if (size == 4) {
    swap_words<std::uint32_t>(at, end, step, [](auto w) { return __builtin_bswap32(w); });
  } else if (size == 8) {
    swap_words<std::uint64_t>(at, end, step, [](auto w) { return __builtin_bswap64(w); });
  } else {
    for (; at < end; at += step) std::reverse(at, at + size);
  }
}

void swap_bytes(const Part& part) {
  const ByteSwap& swap = part.segment->swap;
  const char* end = bytes_at(part.staged + part.bytes);
  for (auto [offset, size, repeats, stride] : swap.fields) {
    char* at = bytes_at(part.staged + offset);
    if (repeats == 1) {
      swap_every(swap.period, at, end, size);
    } else {
      for (; at < end; at += swap.period) swap_every(stride, at, at + repeats * stride, size);
    }
  }
}

void copy_part(const Part& part, bool into_slot, CopyStyle style) {
  const Segment& segment = *part.segment;
  Strided slot = Strided::flat(part.staged, part.bytes);
  std::int64_t offset = part.offset, bytes = part.bytes;
  if (segment.pitch) {
    std::int64_t rows = part.bytes / segment.pitch;
    slot = {part.staged, segment.row, {{rows, segment.pitch}}, nullptr};
    offset = part.offset / segment.pitch * segment.row;
    bytes = rows * segment.row;
  }
  const Strided& host = segment.other;
  std::optional<Blocks> blocks;
  if (Blocks::suit(host)) blocks.emplace(host);
  for (std::int64_t done = 0; done < bytes;) {
    std::int64_t left = bytes - done;
    if (blocks) {
      std::int64_t within = (offset + done) % blocks->bytes();
      std::int64_t flat_bytes = std::min(left, slot.run - done % slot.run);
      if (within == 0 && flat_bytes >= blocks->bytes()) {
        done += blocks->copy(offset + done, flat_bytes, slot.address_at(done), into_slot, style);
        continue;
      }
      left = std::min(left, blocks->bytes() - within);
    }
    Copy2D piece = into_slot ? next_copy(slot, done, host, offset + done, left, Mover::kCpu)
                             : next_copy(host, offset + done, slot, done, left, Mover::kCpu);
    copy_rows(piece, style);
    done += piece.bytes();
  }
}

}  // namespace

void fill_slot(const Part& part, CopyStyle style) {
  std::int64_t row = part.segment->row, pitch = part.segment->pitch;
  bool is_wide = row >= 128;
  if (pitch && !is_wide) std::memset(bytes_at(part.staged), 0, part.bytes);
  copy_part(part, true, style);
  for (std::int64_t at = row; is_wide && at < part.bytes; at += pitch) {
    std::memset(bytes_at(part.staged + at), 0, pitch - row);
  }
  swap_bytes(part);
  bool is_cached = std::min(pitch ? row : part.bytes, part.segment->other.run) < kLongRun;
  if (style == CopyStyle::kDemoted && is_cached) demote_all(bytes_at(part.staged), part.bytes);
}

void empty_slot(const Part& part, CopyStyle style) {
  swap_bytes(part);
  copy_part(part, false, style);
}

}  // namespace asyncuda
