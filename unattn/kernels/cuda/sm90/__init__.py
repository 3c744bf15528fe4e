"""The host side of the Hopper kernels in csrc/."""
