"""Adapters for other packages' kernels, one file each. None imports its package before it is probed."""
