"""Trains a small language model with each sequence spread over the ranks, and checks the loss against one process.

torchrun --nproc-per-node 2 examples/context_parallel.py
"""

import argparse
import datetime
import functools
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # torch would import it later, which keeps the group alive and can abort the exit
import torch.nn.functional as F
from torch import nn

import unattn

VOCABULARY, WIDTH, HEADS, HEADS_KV, DIM = 64, 64, 4, 2, 16
LENGTHS = [150, 37, 70]  # packed documents, whose lengths need not divide by the ranks
STEPS = 5


def rotate(x, positions):
    """Rotary embedding of [tokens, heads, dim]."""
    angles = positions[:, None, None] * 10000 ** -torch.linspace(0, 1, DIM // 2, device=x.device)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * HEADS_KV) * DIM))
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.project = nn.Linear(HEADS * DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x, positions, attention):
        query, key, value = self.qkv(x).unflatten(1, (-1, DIM)).split([HEADS, HEADS_KV, HEADS_KV], 1)
        query, key = rotate(query, positions), rotate(key, positions)
        x = x + self.project(attention(query, key, value, is_causal=True, layout="thd", sinks=self.sinks).flatten(1))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens, positions, attention):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions, attention)
        return self.head(x)


def train(device, cp=None):
    """The loss at each step; on one process unless given `cp`."""
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    positions = torch.cat([torch.arange(length, device=device) for length in LENGTHS])
    tokens, targets = 7 * positions % VOCABULARY, 7 * (positions + 1) % VOCABULARY
    weights = torch.full(positions.shape, 1 / len(positions), device=device)
    attention = functools.partial(unattn.attention, seqlens_Q=LENGTHS)
    if cp:
        # Whatever belongs to a token is sharded alike. Padding gets a weight of zero.
        tokens, targets, positions, weights = (cp.shard(x, 0, LENGTHS) for x in (tokens, targets, positions, weights))
        attention = functools.partial(cp.attention, seqlens=LENGTHS)

    losses = []
    for _ in range(STEPS):
        loss = (F.cross_entropy(model(tokens, positions, attention), targets, reduction="none") * weights).sum()
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.detach())
        if cp:  # each rank has a share of the loss, and of every gradient
            for share in (losses[-1], *(parameter.grad for parameter in model.parameters())):
                dist.all_reduce(share)
        optimizer.step()
    return torch.stack(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comm", default="p2p", choices=["p2p", "all_gather", "a2a", "a2a+p2p"])
    parser.add_argument("--a2a-size", type=int)
    args = parser.parse_args()

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo", timeout=datetime.timedelta(minutes=2))
    sharded = train(device, unattn.ContextParallel(comm=args.comm, a2a_size=args.a2a_size))
    if dist.get_rank() == 0:
        alone = train(device)
        for step, (ours, theirs) in enumerate(zip(sharded.tolist(), alone.tolist(), strict=True)):
            print(f"step {step}: loss {ours:.5f} on {dist.get_world_size()} ranks, {theirs:.5f} on one")
        torch.testing.assert_close(sharded, alone, rtol=1e-4, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
