"""`wt.Triton`: kernels are packed as text, specialised as the JIT would, and compiled with no GPU."""
