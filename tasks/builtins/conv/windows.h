// Any convolution as a batch of products (see product.h): one for each group.
//
// With a stride, backward_data meets each pixel of x through only some places in the filter. So it has a product for
// each phase of the stride too, and multiplies no zeros.
#pragma once
#include "product.h"

#define PHASES_H (BACKWARD_DATA ? LESSER(STRIDE_H, IN_H) : 1)
#define PHASES_W (BACKWARD_DATA ? LESSER(STRIDE_W, IN_W) : 1)
#define PRODUCTS (GROUPS * PHASES_H * PHASES_W)
#define TAPS (IN_C / GROUPS * FILTER_H * FILTER_W)
#define PHASE_PIXELS (BATCH * CEIL_DIV(IN_H, STRIDE_H) * CEIL_DIV(IN_W, STRIDE_W))
#define MOST_ROWS (FORWARD ? BATCH * OUT_H * OUT_W : BACKWARD_DATA ? PHASE_PIXELS : TAPS)
#define CLIPPED (BACKWARD_DATA || PAD_H || PAD_W)

#define CHANNELS_FIRST (!FILTERS_IS_NHWC && FILTER_H * FILTER_W > 1)  // taps count as the filters lie in memory
#define DENSE_ALONG_INNER (FORWARD || (BACKWARD_DATA ? CHANNELS_FIRST : !Y_IS_NHWC))
#define ALONG_INNER(side) ((side) == DENSE ? DENSE_ALONG_INNER : IS_NHWC(WINDOWED) != BACKWARD_WEIGHTS)

// How many elements follow each other in memory, inside the image all or none.
#define WINDOWED_RUN (IS_NHWC(WINDOWED) && !CHANNELS_FIRST ? PER_GROUP(WINDOWED) : 1)
#define DENSE_RUN (!DENSE_ALONG_INNER ? CHANNELS : FORWARD ? TAPS : BACKWARD_DATA ? 1 : OUT_H * OUT_W)
#define PIXEL_RUN (IS_NHWC(COMPUTED) || PHASES_H * PHASES_W > 1 ? 1 : PLANE_OF(COMPUTED))
#define IN_FOURS(side) (((side) == DENSE ? DENSE_RUN : WINDOWED_RUN) % 4 == 0)
#define OUT_IN_FOURS ((BACKWARD_WEIGHTS ? TAPS : LONG_SIDE == DENSE ? CHANNELS : PIXEL_RUN) % 4 == 0)

// Along one axis: the pixels first + i * pixel_step, and the places first_tap + t * tap_step in the filter.
typedef struct {
  unsigned first, pixel_step, pixels, first_tap, tap_step, taps;
} Phase;

typedef struct {
  int group;
  Phase down, across;
} Product;

INLINE Phase phase_at(int first, int size, int out_size, int filter, int pad, int stride, int dilation, int tap_step) {
  Phase phase = {0, 1, (unsigned)out_size, 0, 1, (unsigned)filter};
  if (!BACKWARD_DATA) return phase;
  const int tries = LESSER(tap_step, filter);
  int tap = 0;
  while (tap < tries && (first + pad - tap * dilation) % stride != 0) tap++;
  phase.first = first, phase.pixel_step = stride, phase.pixels = CEIL_DIV(size - first, stride);
  phase.first_tap = tap, phase.tap_step = tap_step, phase.taps = tap < tries ? CEIL_DIV(filter - tap, tap_step) : 0;
  return phase;
}

INLINE Product product_at(unsigned number) {
  const Product product = {
      (int)(number / (PHASES_H * PHASES_W)),
      phase_at(number / PHASES_W % PHASES_H, IN_H, OUT_H, FILTER_H, PAD_H, STRIDE_H, DILATION_H, TAP_STEP_H),
      phase_at(number % PHASES_W, IN_W, OUT_W, FILTER_W, PAD_W, STRIDE_W, DILATION_W, TAP_STEP_W)};
  return product;
}

INLINE Index pixels_of(Product p) { return BATCH * p.down.pixels * p.across.pixels; }
INLINE Index taps_of(Product p) { return PER_GROUP(WINDOWED) * p.down.taps * p.across.taps; }
INLINE Index depth_of(Product p) { return BACKWARD_WEIGHTS ? pixels_of(p) : taps_of(p); }

INLINE Index extent_of(Product p, int side) {
  return side == DENSE ? CHANNELS : BACKWARD_WEIGHTS ? taps_of(p) : pixels_of(p);
}

INLINE Place pixel_at(Product p, Index number) {
  Place pixel = place_of(number, 1, 1, p.down.pixels, p.across.pixels);
  pixel.row = p.down.first + pixel.row * p.down.pixel_step;
  pixel.column = p.across.first + pixel.column * p.across.pixel_step;
  return pixel;
}

INLINE Place tap_at(Product p, Index number) {
  Place tap = place_of(number, FILTERS_IS_NHWC, PER_GROUP(WINDOWED), p.down.taps, p.across.taps);
  tap.row = p.down.first_tap + tap.row * p.down.tap_step;
  tap.column = p.across.first_tap + tap.column * p.across.tap_step;
  return tap;
}

// Backwards, a pixel and a tap of one phase leave the same remainder, so each may be divided by the stride alone.
INLINE Part window_of_pixel(Product p, Index number) {
  const Place at = pixel_at(p, number);
  const int row = BACKWARD_DATA ? (unsigned)(at.row + PAD_H) / STRIDE_H : at.row * STRIDE_H - PAD_H;
  const int column = BACKWARD_DATA ? (unsigned)(at.column + PAD_W) / STRIDE_W : at.column * STRIDE_W - PAD_W;
  return part_in(WINDOWED, at.item, p.group * PER_GROUP(WINDOWED), row, column);
}

INLINE Part window_of_tap(Product p, Index number) {
  const Place at = tap_at(p, number);
  const unsigned row = at.row * DILATION_H, column = at.column * DILATION_W;
  if (BACKWARD_DATA) return part_in(WINDOWED, 0, at.channel, -(row / STRIDE_H), -(column / STRIDE_W));
  return part_in(WINDOWED, 0, at.channel, row, column);
}

INLINE Part outer_part(Product p, int side, Index number) {
  if (side == WINDOWED) return BACKWARD_WEIGHTS ? window_of_tap(p, number) : window_of_pixel(p, number);
  const int first_filter = p.group * PER_GROUP(TENSOR_Y);
  if (BACKWARD_DATA) return part_in(DENSE, first_filter, number, 0, 0);
  return FORWARD ? part_in(DENSE, first_filter + number, 0, 0, 0) : part_in(DENSE, 0, first_filter + number, 0, 0);
}

INLINE Part inner_part(Product p, int side, Index number) {
  if (side == WINDOWED) return BACKWARD_WEIGHTS ? window_of_pixel(p, number) : window_of_tap(p, number);
  const Part along_filter = {number, 0, 0};
  if (FORWARD) return along_filter;
  const Place at = BACKWARD_DATA ? tap_at(p, number) : pixel_at(p, number);
  return part_in(DENSE, BACKWARD_DATA ? at.channel : at.item, 0, at.row, at.column);
}

INLINE Index out_offset(Product p, int side, Index number) {
  const Index channel = p.group * CHANNELS + number;
  if (BACKWARD_WEIGHTS) return side == DENSE ? channel * TAPS : number;
  if (side == DENSE) return offset_in(COMPUTED, 0, channel, 0, 0);
  const Place at = pixel_at(p, number);
  return offset_in(COMPUTED, at.item, 0, at.row, at.column);
}
