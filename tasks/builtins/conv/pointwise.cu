// A 1x1 filter with no stride and no padding needs no windows: each tensor is a plain matrix for each group (see
// product.h). Nothing is tested against the image's edges, and NCHW images too are read four values at a time.
#include "product.h"

#define PRODUCTS GROUPS
#define CLIPPED 0

// The matrices' axes: x is PIXELS by INPUTS, y is PIXELS by OUTPUTS, and the filters are OUTPUTS by INPUTS.
enum Axis { PIXELS, INPUTS, OUTPUTS };
constexpr Axis INNER_AXIS = FORWARD ? INPUTS : BACKWARD_DATA ? OUTPUTS : PIXELS;
#define AXIS_OF(side) ((side) == DENSE ? (BACKWARD_DATA ? INPUTS : OUTPUTS) : BACKWARD_WEIGHTS ? INPUTS : PIXELS)
#define LENGTH_OF(axis) ((axis) == PIXELS ? BATCH * IN_H * IN_W : ((axis) == INPUTS ? IN_C : OUT_C) / GROUPS)
#define FASTEST_OF(tensor) BY_TENSOR(tensor, X_IS_NHWC ? INPUTS : PIXELS, INPUTS, Y_IS_NHWC ? OUTPUTS : PIXELS)

#define MOST_ROWS LENGTH_OF(AXIS_OF(WINDOWED))
#define ALONG_INNER(side) (FASTEST_OF(side) == INNER_AXIS)
#define IN_FOURS(tensor) ((FASTEST_OF(tensor) == PIXELS ? IN_H * IN_W : LENGTH_OF(FASTEST_OF(tensor))) % 4 == 0)
#define OUT_IN_FOURS IN_FOURS(COMPUTED)

typedef unsigned Product;  // its group

INLINE Index offset_along(int tensor, Axis axis, Product group, Index number) {
  if (axis == PIXELS) return offset_in(tensor, number / PLANE_OF(tensor), 0, 0, number % PLANE_OF(tensor));
  const Index channel = group * LENGTH_OF(axis) + number;
  if (tensor != TENSOR_FILTERS) return offset_in(tensor, 0, channel, 0, 0);
  return axis == OUTPUTS ? channel * LENGTH_OF(INPUTS) : number;
}

INLINE Product product_at(unsigned number) { return number; }
INLINE Index extent_of(Product, int side) { return LENGTH_OF(AXIS_OF(side)); }
INLINE Index depth_of(Product) { return LENGTH_OF(INNER_AXIS); }
INLINE Part outer_part(Product p, int side, Index number) { return {offset_along(side, AXIS_OF(side), p, number)}; }
INLINE Part inner_part(Product p, int side, Index number) { return {offset_along(side, INNER_AXIS, p, number)}; }
INLINE Index out_offset(Product p, int side, Index number) { return offset_along(COMPUTED, AXIS_OF(side), p, number); }

#include "tiles.cuh"
