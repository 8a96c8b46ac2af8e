// One filter for each channel. There is no matrix product to speak of and memory sets the pace, so neighbouring threads
// take neighbours in memory: columns in NCHW, channels in NHWC.
#include "splits.cuh"

INLINE float pixel_or_zero(const Element* image, int item, int channel, int row, int column) {
  const Index offset = offset_in(WINDOWED, item, channel, row, column);
  return is_inside(row, column) ? widen(image[offset]) : 0.f;
}

#if BACKWARD_WEIGHTS

#define LANES (X_IS_NHWC ? 32 : 1)  // channels of one block

// Each thread sums a whole filter over some of its channel's pixels.
extern "C" __global__ void __launch_bounds__(threads)
conv(Element* __restrict__ out, const Element* __restrict__ x, const Element* __restrict__ y,
     unsigned char* __restrict__ workspace) {
  constexpr Index PIXELS = BATCH * PLANE_OF(TENSOR_Y), AT_ONCE = threads / LANES;
  const int channel = LESSER(blockIdx.x * LANES + threadIdx.x % LANES, IN_C - 1);
  const bool is_split = start_splits(workspace);
  float sums[FILTER_H * FILTER_W] = {};
  for (Index number = blockIdx.y * AT_ONCE + threadIdx.x / LANES; number < PIXELS; number += gridDim.y * AT_ONCE) {
    const Place at = place_of(number, true, 1, OUT_H, OUT_W);
    const float gradient = widen(y[offset_in(TENSOR_Y, at.item, channel, at.row, at.column)]);
#pragma unroll
    for (int tap = 0; tap < FILTER_H * FILTER_W; tap++) {
      const int row = source_row(at.row, tap / FILTER_W), column = source_column(at.column, tap % FILTER_W);
      sums[tap] += gradient * pixel_or_zero(x, at.item, channel, row, column);
    }
  }
  sum_over_block<threads, LANES>(sums, [&](int lane, int tap, float total) {
    const Index filter = blockIdx.x * LANES + lane, offset = filter * (FILTER_H * FILTER_W) + tap;
    if (filter >= IN_C) return;
    if (is_split) copy_of_out(workspace, blockIdx.y)[offset] = total;
    else out[offset] = narrow(total);
  });
}

#else

// A thread computes a strip of STRIP outputs, one below the other, from LINE rows of the image. Backwards, strips start
// at multiples of the stride, so that the compiler knows which of their outputs meet which rows.
#define REACH ((FILTER_H - 1) * DILATION_H)
#define STRIP (FORWARD ? rows : rows * STRIDE_H)
#define LINE (FORWARD ? (rows - 1) * STRIDE_H + REACH + 1 : rows + CEIL_DIV(REACH, STRIDE_H) + 1)

INLINE int top_of_line(int strip) {
  return FORWARD ? strip * rows * STRIDE_H - PAD_H : strip * rows + PAD_H / STRIDE_H - CEIL_DIV(REACH, STRIDE_H);
}

// Which of the LINE rows the strip's output `o` meets through the filter's row `r`; or -1 if none.
INLINE int row_in_line(int o, int r) {
  if (FORWARD) return o * STRIDE_H + r * DILATION_H;
  const int above = o + PAD_H % STRIDE_H + CEIL_DIV(REACH, STRIDE_H) * STRIDE_H - r * DILATION_H;
  return above % STRIDE_H == 0 ? above / STRIDE_H : -1;
}

extern "C" __global__ void __launch_bounds__(threads)
conv(Element* __restrict__ out, const Element* __restrict__ first, const Element* __restrict__ second, unsigned char*) {
  const Element *image = INPUT(WINDOWED, first, second), *filters = INPUT(DENSE, first, second);
  constexpr int STRIPS = CEIL_DIV(HEIGHT_OF(COMPUTED), STRIP);
  const Place at = place_of(blockIdx.x * threads + threadIdx.x, IS_NHWC(COMPUTED), IN_C, STRIPS, WIDTH_OF(COMPUTED));
  if (at.item >= BATCH) return;
  float sums[STRIP] = {};
#pragma unroll
  for (int s = 0; s < FILTER_W; s++) {
    const int column = source_column(at.column, s);
    float line[LINE];  // the compiler drops the rows that no output meets
#pragma unroll
    for (int i = 0; i < LINE; i++) line[i] = pixel_or_zero(image, at.item, at.channel, top_of_line(at.row) + i, column);
#pragma unroll
    for (int r = 0; r < FILTER_H; r++) {
      const float weight = widen(filters[offset_in(DENSE, at.channel, 0, r, s)]);
#pragma unroll
      for (int o = 0; o < STRIP; o++)
        if (row_in_line(o, r) >= 0) sums[o] += weight * line[row_in_line(o, r)];
    }
  }
#pragma unroll
  for (int o = 0; o < STRIP; o++)
    if (at.row * STRIP + o < HEIGHT_OF(COMPUTED))
      out[offset_in(COMPUTED, at.item, at.channel, at.row * STRIP + o, at.column)] = narrow(sums[o]);
}

#endif
