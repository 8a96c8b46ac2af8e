// Stands in for CUDA's header.
#pragma once
#include "narrow_floats.h"

typedef emulator::Narrow<10> __half, half;
typedef emulator::Pair<__half> __half2, half2;
typedef emulator::Raw __half_raw;
NARROW_FUNCTIONS(__half, __half2, half, half2)
