// Stands in for CuPy's header, which needs Thrust. Kernels cannot use complex numbers, but their preambles name them.
#pragma once
template <class T>
struct complex {
  T re, im;
  T real() const { return re; }
  T imag() const { return im; }
};
namespace thrust { using ::complex; }
