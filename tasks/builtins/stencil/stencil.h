// What the C and CUDA solvers share: the weights, and where a point lies in the arrays. See operation.py.

// Of the second derivative along one axis, from the centre outwards.
#if RADIUS == 2
#define WEIGHTS {-5.f / 2, 4.f / 3, -1.f / 12}
#elif RADIUS == 4
#define WEIGHTS {-205.f / 72, 8.f / 5, -1.f / 5, 8.f / 315, -1.f / 560}
#elif RADIUS == 8
#define WEIGHTS \
  {-1077749.f / 352800, 16.f / 9, -14.f / 45, 112.f / 1485, -7.f / 396, 112.f / 32175, -2.f / 3861, 16.f / 315315, \
   -1.f / 411840}
#endif

// Where the point (0, 0, 0) is, given the floats from one row to the next and from one plane to the next.
#define ORIGIN(row, plane) (RADIUS * ((long long)(plane) + (row)) + MARGIN)
