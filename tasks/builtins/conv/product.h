// What the tiled kernels need to know of a convolution: that it is a batch of matrix products,
//
//   out[i, j] = sum over l of windowed[i, l] * dense[j, l]
//
//                       i        j                l
//   forward             pixel    y's channel      tap: x's channel, and a place in the filter
//   backward_data       pixel    x's channel      tap: y's channel, and a place in the filter
//   backward_weights    tap      y's channel      pixel
//
// No matrix is ever built. An element's address is the sum of one Part for its outer index (i or j) and one for its
// inner index (l), so each Part is worked out once for a whole row or column of a tile.
//
// windows.h and pointwise.cu each define the following. `side` is WINDOWED or DENSE.
//
//   Product, product_at(0 .. PRODUCTS - 1)   one product of the batch
//   extent_of(product, side)                 how far i or j runs: at most MOST_ROWS, and CHANNELS
//   depth_of(product)                        how far l runs
//   outer_part, inner_part, out_offset       the terms of an address
//   CLIPPED                                  whether windows can leave their image
//   ALONG_INNER(side)                        whether neighbours in memory differ in l, and not in i or j
//   IN_FOURS(side), OUT_IN_FOURS             whether neighbours come in aligned runs of four
#pragma once
#include "tensors.h"

#define OTHER(side) ((side) == DENSE ? WINDOWED : DENSE)
// The side whose index runs along memory in `out`. Vectors of sums lie along it.
#define LONG_SIDE (!BACKWARD_WEIGHTS && IS_NHWC(COMPUTED) && CHANNELS >= 4 ? DENSE : WINDOWED)

typedef struct {
  Index offset;
  unsigned row, column;  // in the windowed image
} Part;

INLINE Part part_in(int tensor, int item, int channel, int row, int column) {
  const Part part = {offset_in(tensor, item, channel, row, column), (unsigned)row, (unsigned)column};
  return part;
}
