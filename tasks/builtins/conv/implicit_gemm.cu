// Any convolution as tiled matrix products, whose windows are gathered as the tiles are loaded.
#include "windows.h"
// The products must be defined first.
#include "tiles.cuh"
