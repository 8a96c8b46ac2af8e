"""Arrays as kernels take them: views of flat bytes, and tensors."""
