#include "transfer/host_copy.h"

#include <algorithm>
#include <cstring>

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

// Rows of N to 2N bytes, as one or two fixed-size moves: a memcpy call per row costs far more.
template <std::int64_t N>
void copy_narrow_rows(const Copy2D piece) {
  Address dst = piece.dst, src = piece.src;
  std::int64_t tail = piece.width - N;
  for (std::int64_t row = 0; row < piece.rows;
       ++row, dst += piece.dst_pitch, src += piece.src_pitch) {
    std::memcpy(bytes_at(dst), bytes_at(src), N);
    if (tail) std::memcpy(bytes_at(dst + tail), bytes_at(src + tail), N);
  }
}

void copy_rows(const Copy2D& piece, CopyStyle style) {
  if (piece.width < 2) return copy_narrow_rows<1>(piece);
  if (piece.width < 4) return copy_narrow_rows<2>(piece);
  if (piece.width < 8) return copy_narrow_rows<4>(piece);
  if (piece.width < 16) return copy_narrow_rows<8>(piece);
  if (piece.width < 32) return copy_narrow_rows<16>(piece);
  if (piece.width <= 64) return copy_narrow_rows<32>(piece);
  for (std::int64_t row = 0; row < piece.rows; ++row) {
    copy_run(bytes_at(piece.dst + row * piece.dst_pitch),
             bytes_at(piece.src + row * piece.src_pitch), piece.width, style);
  }
}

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
  for (std::int64_t done = 0; done < bytes;) {
    Copy2D piece =
        into_slot ? next_copy(slot, done, segment.other, offset + done, bytes - done, Mover::kCpu)
                  : next_copy(segment.other, offset + done, slot, done, bytes - done, Mover::kCpu);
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
