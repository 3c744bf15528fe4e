"""What is particular to our own kernels."""
