"""Many sequences that each fit one tile, such as a vision model's windows or a video model's frames.

A program takes one KV head and loops over sequences, so the next ones load while it computes. It holds a mask that they
share, and sums that mask's gradient in registers. The backward pass is a single kernel.
"""
