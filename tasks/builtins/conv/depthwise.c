// One filter for each channel, on one core. A vector holds one pixel of LANES channels, in either layout, and one image
// of those channels lies in the workspace with its padding, so that the sums need test no edges.
#include <string.h>

#include "tensors.h"
#include "vectors.h"

#define PADDED_W (IN_W + 2 * PAD_W)
#define WEIGHTS (FILTER_H * FILTER_W)
#define FOR_PIXELS(tensor)                          \
  for (int row = 0; row < HEIGHT_OF(tensor); row++) \
    for (int column = 0; column < WIDTH_OF(tensor); column++)

typedef struct {
  Floats weights[WEIGHTS], of_image[WEIGHTS];
  Floats padded[];
} Workspace;

// Past the last channel, lanes repeat it.
INLINE Index lane_offset(int tensor, int image, int first_channel, int lane, int row, int column) {
  const int channel = IN_C % LANES ? LESSER(first_channel + lane, IN_C - 1) : first_channel + lane;
  if (tensor == TENSOR_FILTERS) return offset_in(tensor, channel, 0, row, column);
  return offset_in(tensor, image, channel, row, column);
}

INLINE int is_adjacent(int tensor, int channel) {
  return tensor != TENSOR_FILTERS && IS_NHWC(tensor) && channel + LANES <= IN_C;
}

INLINE Floats load(const Element* from, int tensor, int image, int channel, int row, int column) {
  Words bits = {0};
  if (is_adjacent(tensor, channel))
    bits = __builtin_convertvector(*(const Elements*)&from[offset_in(tensor, image, channel, row, column)], Words);
  else
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) bits[lane] = from[lane_offset(tensor, image, channel, lane, row, column)];
  return widen(bits);
}

INLINE void store(Element* out, int image, int channel, int row, int column, Floats sums) {
  const Words bits = narrow(sums);
  if (is_adjacent(COMPUTED, channel))
    *(Elements*)&out[offset_in(COMPUTED, image, channel, row, column)] = __builtin_convertvector(bits, Elements);
  else
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) out[lane_offset(COMPUTED, image, channel, lane, row, column)] = bits[lane];
}

INLINE Floats* pixel_of_x(Workspace* w, size_t row, size_t column) {
  return &w->padded[(row + PAD_H) * PADDED_W + column + PAD_W];
}

// Meets each pixel of y with its window.
INLINE void slide(Workspace* restrict w, Element* out, const Element* y, int image, int channel) {
  FOR_PIXELS(TENSOR_Y) {
    Floats* window = &w->padded[(size_t)row * STRIDE_H * PADDED_W + column * STRIDE_W];
    Floats at_y = FORWARD ? (Floats){0} : load(y, TENSOR_Y, image, channel, row, column);
#pragma GCC unroll 25
    for (size_t tap = 0; tap < WEIGHTS; tap++) {
      Floats* at_x = &window[tap / FILTER_W * DILATION_H * PADDED_W + tap % FILTER_W * DILATION_W];
      if (FORWARD) at_y += *at_x * w->weights[tap];
      if (BACKWARD_DATA) *at_x += at_y * w->weights[tap];
      if (BACKWARD_WEIGHTS) w->of_image[tap] += *at_x * at_y;
    }
    if (FORWARD) store(out, image, channel, row, column, at_y);
  }
}

void conv(Element* out, const Element* first, const Element* second, void* workspace) {
  const Element *x = first, *filters = FORWARD ? second : first, *y = second;  // but for the one that is computed
  const size_t padded_bytes = sizeof(Floats) * (IN_H + 2 * PAD_H) * PADDED_W;
  Workspace* w = workspace;
  memset(w->padded, 0, padded_bytes);
  for (int channel = 0; channel < IN_C; channel += LANES) {
    FOR_PIXELS(TENSOR_FILTERS)
      w->weights[row * FILTER_W + column] =
          BACKWARD_WEIGHTS ? (Floats){0} : load(filters, TENSOR_FILTERS, 0, channel, row, column);
    for (int image = 0; image < BATCH; image++) {
      if (BACKWARD_DATA) memset(w->padded, 0, padded_bytes);
      else FOR_PIXELS(TENSOR_X) *pixel_of_x(w, row, column) = load(x, TENSOR_X, image, channel, row, column);
      // Summed image by image, a long sum loses less to rounding.
      if (BACKWARD_WEIGHTS) memset(w->of_image, 0, sizeof w->of_image);
      slide(w, out, y, image, channel);
      if (BACKWARD_WEIGHTS)
        for (int tap = 0; tap < WEIGHTS; tap++) w->weights[tap] += w->of_image[tap];
      if (BACKWARD_DATA) FOR_PIXELS(TENSOR_X) store(out, image, channel, row, column, *pixel_of_x(w, row, column));
    }
    if (BACKWARD_WEIGHTS)
      FOR_PIXELS(TENSOR_FILTERS) store(out, 0, channel, row, column, w->weights[row * FILTER_W + column]);
  }
}
