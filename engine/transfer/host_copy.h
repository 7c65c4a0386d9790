// The CPU's half of a staged transfer: gather or scatter, pad or depad, and swap bytes.
#pragma once

#include "transfer/chunk.h"

namespace asyncuda {

void fill_slot(const Part& part, CopyStyle style);
void empty_slot(const Part& part, CopyStyle style);

}  // namespace asyncuda
