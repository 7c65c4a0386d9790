// Under nvcc on Linux, these come with the C library's headers.
#pragma once

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
