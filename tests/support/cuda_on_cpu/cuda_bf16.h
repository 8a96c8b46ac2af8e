// Stands in for CUDA's header.
#pragma once
#include "narrow_floats.h"

typedef emulator::Narrow<7> __nv_bfloat16, nv_bfloat16;
typedef emulator::Pair<__nv_bfloat16> __nv_bfloat162, nv_bfloat162;
NARROW_FUNCTIONS(__nv_bfloat16, __nv_bfloat162, bfloat16, bfloat162)
