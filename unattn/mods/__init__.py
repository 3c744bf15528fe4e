"""Score and mask functions: from a user's Python to code for each kind of kernel.

`trace` records a call's functions on a tape. `lower` turns the tape into a typed `graph` of the scalar `operations`,
from which `derivatives` and `intervals` derive more nodes, and which `emit` prints as CUDA or Triton. `evaluate` runs
a graph in torch, and `replay` runs a tape that has no graph. `Mods` holds all that is known of a tape.
"""
