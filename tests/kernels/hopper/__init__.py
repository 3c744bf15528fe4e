"""The CUDA kernels for sm90."""
