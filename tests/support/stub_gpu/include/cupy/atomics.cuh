// Stands in for CuPy's header: cuda_on_cpu.h has atomics for every type.
