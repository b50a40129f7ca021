"""`make gpu-tune`: times other shapes of the CUDA kernels against the ones in use."""
