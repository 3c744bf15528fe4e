"""Runs causal attention over three packed sequences, on a GPU if there is one, and shows which backend ran and why."""

import torch

import unattn

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)

# [batch, tokens, heads, head dim]: 8 query heads share 2 key and value heads.
query = torch.randn(1, 1024, 8, 64, device=device, dtype=dtype, requires_grad=True)
key = torch.randn(1, 1024, 2, 64, device=device, dtype=dtype, requires_grad=True)
value = torch.randn(1, 1024, 2, 64, device=device, dtype=dtype, requires_grad=True)
lengths = [600, 24, 400]

out = unattn.attention(query, key, value, is_causal=True, seqlens_Q=lengths)
out.sum().backward()

print(f"out: {tuple(out.shape)}, {out.dtype}\n")
print(unattn.explain(query, key, value, is_causal=True, seqlens_Q=lengths))
