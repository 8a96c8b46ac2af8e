// One time step, with 2.5-D blocking: a block owns block_x x block_y points of a plane, and walks along z.
//
// A thread owns a quad: four points in a row. Its neighbours along z wait in a queue of registers, and those along x
// and y come from a tile in shared memory. The loads for the next plane start before this one is computed.
#include "stencil.h"

constexpr int QUADS = block_x / 4, THREADS = QUADS * block_y;
constexpr int SIDE = (RADIUS + 3) / 4;  // quads of halo at each end of a row
constexpr int TILE_ROW = QUADS + 2 * SIDE, TILE = TILE_ROW * (block_y + 2 * RADIUS);
// The tile's halo, without its corners, is shared out among the threads.
constexpr int ABOVE_AND_BELOW = 2 * RADIUS * QUADS, HALO = ABOVE_AND_BELOW + 2 * SIDE * block_y;
constexpr int HALO_EACH = (HALO + THREADS - 1) / THREADS;

struct Place {
  int quad, y;  // from the block's first point
};

__device__ inline Place halo_place(int n) {
  if (n < ABOVE_AND_BELOW) {
    const int y = n / QUADS - RADIUS;
    return {n % QUADS, y < 0 ? y : y + block_y};
  }
  const int quad = (n - ABOVE_AND_BELOW) % (2 * SIDE) - SIDE;
  return {quad < 0 ? quad : quad + QUADS, (n - ABOVE_AND_BELOW) / (2 * SIDE)};
}

__device__ inline int in_tile(Place place) { return (place.y + RADIUS) * TILE_ROW + place.quad + SIDE; }

// In quads from the plane's first point. A place past the arrays reads their edge, which no point of the grid needs.
__device__ inline int in_plane(Place place, int ny, int row) {
  const int quad = min((int)blockIdx.x * QUADS + place.quad, (row - MARGIN) / 4 - 1);
  return min((int)blockIdx.y * block_y + place.y, ny + RADIUS - 1) * (row / 4) + quad;
}

// `previous` and `velocity` are used once. Marking them so leaves L2 to the halos, which other blocks read too.
__device__ inline float4 load_once(const float4* address) { return evict_first ? __ldcs(address) : *address; }

__device__ inline void store_once(float4* address, float4 value) {
  if (evict_first) __stcs(address, value);
  else *address = value;
}

__device__ inline float lane(float4 q, int n) { return n == 0 ? q.x : n == 1 ? q.y : n == 2 ? q.z : q.w; }

// `centre` is the thread's own quad in the tile. Lanes from `points` on lie outside the grid, and keep their values.
__device__ inline float4 stepped(const float4* centre, const float4 (&along_z)[2 * RADIUS + 1], float4 previous,
                                 float4 velocity, int points) {
  const float weights[] = WEIGHTS;
  float along_x[4 * (2 * SIDE + 1)], laplacian[4], next[4];
#pragma unroll
  for (int quad = -SIDE; quad <= SIDE; quad++) {
    const float4 values = quad ? centre[quad] : along_z[RADIUS];
#pragma unroll
    for (int n = 0; n < 4; n++) along_x[4 * (quad + SIDE) + n] = lane(values, n);
  }
  const float* u = along_x + 4 * SIDE;
#pragma unroll
  for (int n = 0; n < 4; n++) laplacian[n] = 3 * weights[0] * u[n];
#pragma unroll
  for (int r = 1; r <= RADIUS; r++) {
    const float4 above = centre[-r * TILE_ROW], below = centre[r * TILE_ROW];
#pragma unroll
    for (int n = 0; n < 4; n++)
      laplacian[n] += weights[r] * ((u[n - r] + u[n + r]) + (lane(above, n) + lane(below, n)) +
                                    (lane(along_z[RADIUS - r], n) + lane(along_z[RADIUS + r], n)));
  }
#pragma unroll
  for (int n = 0; n < 4; n++)
    next[n] = n < points ? 2 * u[n] - lane(previous, n) + lane(velocity, n) * laplacian[n] : lane(previous, n);
  return {next[0], next[1], next[2], next[3]};
}

extern "C" __global__ void __launch_bounds__(THREADS)
    stencil(float4* __restrict__ previous, const float4* __restrict__ current, const float4* __restrict__ velocity,
            int nx, int ny, int nz, int row) {
  // Planes take turns in two tiles, so that one barrier a plane is enough.
  __shared__ float4 tiles[2][TILE];

  const Place own = {(int)threadIdx.x % QUADS, (int)threadIdx.x / QUADS};
  const int points = (int)blockIdx.y * block_y + own.y < ny ? nx - (int)blockIdx.x * block_x - 4 * own.quad : 0;
  const int first_z = blockIdx.z * block_z, depth = block_z ? min(block_z, nz - first_z) : nz;
  const long long plane = row / 4 * (ny + 2 * RADIUS);  // in quads, as all offsets are
  long long at = ORIGIN(row, 4 * plane) / 4 + first_z * plane + in_plane(own, ny, row);

  bool has_halo[HALO_EACH];
  int halo_in_tile[HALO_EACH], halo_from_own[HALO_EACH];
#pragma unroll
  for (int n = 0; n < HALO_EACH; n++) {
    const Place place = halo_place(threadIdx.x + n * THREADS);
    has_halo[n] = (n + 1) * THREADS <= HALO || threadIdx.x + n * THREADS < HALO;
    halo_in_tile[n] = in_tile(place);
    halo_from_own[n] = in_plane(place, ny, row) - in_plane(own, ny, row);
  }

  float4 along_z[2 * RADIUS + 1], front, halo[HALO_EACH] = {}, next_previous = {}, next_velocity = {};
  const auto fetch = [&](long long from) {
    front = current[from + RADIUS * plane];
#pragma unroll
    for (int n = 0; n < HALO_EACH; n++)
      if (has_halo[n]) halo[n] = current[from + halo_from_own[n]];
    if (points > 0) next_previous = load_once(previous + from), next_velocity = load_once(velocity + from);
  };
#pragma unroll
  for (int n = 0; n < 2 * RADIUS; n++) along_z[n + 1] = current[at + (n - RADIUS) * plane];
  fetch(at);

#pragma unroll 1
  for (int z = 0; z < depth; z++, at += plane) {
#pragma unroll
    for (int n = 0; n < 2 * RADIUS; n++) along_z[n] = along_z[n + 1];
    along_z[2 * RADIUS] = front;
    float4* tile = tiles[z % 2];
    tile[in_tile(own)] = along_z[RADIUS];
#pragma unroll
    for (int n = 0; n < HALO_EACH; n++)
      if (has_halo[n]) tile[halo_in_tile[n]] = halo[n];
    const float4 own_previous = next_previous, own_velocity = next_velocity;
    if (z + 1 < depth) fetch(at + plane);
    __syncthreads();
    if (points > 0)
      store_once(previous + at, stepped(tile + in_tile(own), along_z, own_previous, own_velocity, points));
  }
}
