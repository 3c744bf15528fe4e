"""What `unattn bench` measures: workloads, the kernels that compete on them, and reports."""
