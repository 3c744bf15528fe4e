"""Compiles CUDA C++ with NVRTC and launches it through the driver, both from `cuda-bindings`."""
