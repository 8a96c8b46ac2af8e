// The three tensors, for C and CUDA alike. The geometry arrives as macros (see `defines` in geometry.py), so that the
// many divisions by its sizes become multiplications.
#pragma once

#ifdef __cplusplus
#define INLINE __device__ __forceinline__
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#define TENSOR_X 0
#define TENSOR_FILTERS 1
#define TENSOR_Y 2
#define FORWARD (COMPUTED == TENSOR_Y)
#define BACKWARD_DATA (COMPUTED == TENSOR_X)
#define BACKWARD_WEIGHTS (COMPUTED == TENSOR_FILTERS)

#define BY_TENSOR(tensor, x, filters, y) ((tensor) == TENSOR_X ? (x) : (tensor) == TENSOR_Y ? (y) : (filters))
#define IS_NHWC(tensor) BY_TENSOR(tensor, X_IS_NHWC, FILTERS_IS_NHWC, Y_IS_NHWC)
#define COUNT_OF(tensor) BY_TENSOR(tensor, BATCH, OUT_C, BATCH)
#define CHANNELS_OF(tensor) BY_TENSOR(tensor, IN_C, IN_C / GROUPS, OUT_C)
#define HEIGHT_OF(tensor) BY_TENSOR(tensor, IN_H, FILTER_H, OUT_H)
#define WIDTH_OF(tensor) BY_TENSOR(tensor, IN_W, FILTER_W, OUT_W)
#define PLANE_OF(tensor) ((Index)HEIGHT_OF(tensor) * WIDTH_OF(tensor))
#define SIZE_OF(tensor) (PLANE_OF(tensor) * CHANNELS_OF(tensor) * COUNT_OF(tensor))
#define PER_GROUP(tensor) ((tensor) == TENSOR_Y ? OUT_C / GROUPS : IN_C / GROUPS)
#define CHANNELS PER_GROUP(BACKWARD_DATA ? TENSOR_X : TENSOR_Y)  // those that a group computes; or its filters

// Of a kernel's two inputs, the filter's window slides over one, and the other is read whole.
#define WINDOWED (BACKWARD_DATA ? TENSOR_Y : TENSOR_X)
#define DENSE (BACKWARD_WEIGHTS ? TENSOR_Y : TENSOR_FILTERS)
#define INPUT(tensor, first, second) (((tensor) == WINDOWED) == BACKWARD_DATA ? (second) : (first))

// Unsigned, so that an offset may be summed from parts that are negative or too large by themselves.
typedef INDEX Index;

// In either layout. `item` is an image, or one of the filters.
INLINE Index offset_in(int tensor, Index item, Index channel, Index row, Index column) {
  const Index place = row * WIDTH_OF(tensor) + column;
  if (IS_NHWC(tensor)) return (item * PLANE_OF(tensor) + place) * CHANNELS_OF(tensor) + channel;
  return (item * CHANNELS_OF(tensor) + channel) * PLANE_OF(tensor) + place;
}

typedef struct {
  int item, channel, row, column;
} Place;

// The element at `offset` in a tensor of these sizes.
INLINE Place place_of(Index offset, int is_nhwc, unsigned channels, unsigned height, unsigned width) {
  Place place;
  if (is_nhwc) place.channel = offset % channels, offset /= channels;
  place.column = offset % width, offset /= width;
  place.row = offset % height, offset /= height;
  if (!is_nhwc) place.channel = offset % channels, offset /= channels;
  place.item = offset;
  return place;
}
