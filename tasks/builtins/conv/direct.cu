// The sum as it is defined, for any geometry. A thread sums for `chunk` neighbouring channels of one group, which share
// what it reads of the image.
#include "common.cuh"

#define CHUNKS CEIL_DIV(CHANNELS, chunk)  // of one group

#if BACKWARD_WEIGHTS

// A block for each chunk of filters and each weight in them. Its threads share out the pixels.
extern "C" __global__ void __launch_bounds__(threads)
conv(Element* __restrict__ out, const Element* __restrict__ x, const Element* __restrict__ y) {
  const Place tap = place_of(blockIdx.x, FILTERS_IS_NHWC, PER_GROUP(TENSOR_X), FILTER_H, FILTER_W);
  const int group = tap.item / CHUNKS, k = group * CHANNELS + tap.item % CHUNKS * chunk;
  const int last_k = (group + 1) * CHANNELS - 1, c = group * PER_GROUP(TENSOR_X) + tap.channel;
  float sums[chunk] = {};
  for (Index number = threadIdx.x; number < BATCH * PLANE_OF(TENSOR_Y); number += threads) {
    const Place at = place_of(number, true, 1, OUT_H, OUT_W);
    const int row = source_row(at.row, tap.row), column = source_column(at.column, tap.column);
    if (!is_inside(row, column)) continue;
    const float value = widen(x[offset_in(TENSOR_X, at.item, c, row, column)]);
#pragma unroll
    for (int e = 0; e < chunk; e++)
      sums[e] += value * widen(y[offset_in(TENSOR_Y, at.item, LESSER(k + e, last_k), at.row, at.column)]);
  }
  sum_over_block<threads, 1>(sums, [&](int, int e, float total) {
    if (k + e <= last_k) out[offset_in(COMPUTED, k + e, tap.channel, tap.row, tap.column)] = narrow(total);
  });
}

#else

// A thread for each chunk of channels and each pixel, in the order of `out`.
extern "C" __global__ void __launch_bounds__(threads)
conv(Element* __restrict__ out, const Element* __restrict__ first, const Element* __restrict__ second) {
  const Element *image = INPUT(WINDOWED, first, second), *filters = INPUT(DENSE, first, second);
  const Index number = (Index)blockIdx.x * threads + threadIdx.x;
  const Place at = place_of(number, IS_NHWC(COMPUTED), GROUPS * CHUNKS, HEIGHT_OF(COMPUTED), WIDTH_OF(COMPUTED));
  if (at.item >= BATCH) return;
  const int group = at.channel / CHUNKS, channel = at.channel % CHUNKS * chunk;
  float sums[chunk] = {};
#pragma unroll 1
  for (unsigned tap = 0; tap < FILTER_H * FILTER_W; tap++) {
    const int row = source_row(at.row, tap / FILTER_W), column = source_column(at.column, tap % FILTER_W);
    if (!is_inside(row, column)) continue;
#pragma unroll 4
    for (int summed = 0; summed < PER_GROUP(WINDOWED); summed++) {
      const int source = group * PER_GROUP(WINDOWED) + summed;
      const float value = widen(image[offset_in(WINDOWED, at.item, source, row, column)]);
#pragma unroll
      for (int e = 0; e < chunk; e++) {
        const int own = CHANNELS % chunk ? LESSER(channel + e, CHANNELS - 1) : channel + e;
        const int k = group * PER_GROUP(TENSOR_Y) + (FORWARD ? own : summed), c = FORWARD ? summed : own;
        sums[e] += value * widen(filters[offset_in(DENSE, k, c, 0, tap)]);
      }
    }
  }
#pragma unroll
  for (int e = 0; e < chunk; e++)
    if (channel + e < CHANNELS)
      out[offset_in(COMPUTED, at.item, group * CHANNELS + channel + e, at.row, at.column)] = narrow(sums[e]);
}

#endif
