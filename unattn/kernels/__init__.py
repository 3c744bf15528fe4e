"""Our own kernels, each imported when a backend first needs it."""
