// The CPU's half of a staged transfer: gather or scatter, pad or depad, and swap bytes.
#pragma once

#include "chunk.h"

namespace asyncuda {

// How long contiguous runs are copied.
enum class CopyStyle { kLibc, kStreaming, kPrefetching };

void fill_slot(const Part& part, CopyStyle style);
void empty_slot(const Part& part, CopyStyle style);

}  // namespace asyncuda
