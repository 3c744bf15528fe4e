"""Attention over `key_indices`. Each query gathers keys of its own, so a tile's rows are the heads of one token.

`forward` is an online softmax over a query's list. `backward` is three plain matrix products, joined by a buffer of
probabilities and their gradients that `passes` fills for a few queries at a time. No kernel there holds a whole head.
"""
