"""Trains a small Llama on packed rows that are spread over the ranks, and checks the loss against one process.

torchrun --nproc-per-node 2 examples/context_parallel_transformers.py
"""

import datetime
import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # torch would import it later, which keeps the group alive and can abort the exit
import transformers

import unattn

VOCABULARY, STEPS = 64, 5
ROWS = [[150, 37, 70], [57, 200]]  # the lengths of each row's documents


def train(device, cp=None):
    """The loss at each step; on one process unless given `cp`."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
    name = "unattn_cp" if cp else "unattn"  # under "unattn", a shard would attend only to itself
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in ROWS]).to(device)
    ids = 7 * positions % VOCABULARY
    # Shift before sharding. A document's last token has no target.
    targets = ids.masked_fill(positions == 0, -100).roll(-1, 1)
    count = (targets != -100).sum()
    if cp:
        ids, positions, targets = cp.shard(ids), cp.shard(positions), cp.shard(targets, fill=-100)

    losses = []
    for _ in range(STEPS):
        loss = model(ids, position_ids=positions, labels=targets, shift_labels=targets, num_items_in_batch=count).loss
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.detach())
        if cp:  # each rank has a share of the loss, and of every gradient
            for share in (losses[-1], *(parameter.grad for parameter in model.parameters())):
                dist.all_reduce(share)
        optimizer.step()
    return torch.stack(losses)


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo", timeout=datetime.timedelta(minutes=2))
    cp = unattn.ContextParallel()
    unattn.integrations.transformers.register(context_parallel=cp, name="unattn_cp")
    sharded = train(device, cp)
    if dist.get_rank() == 0:
        alone = train(device)
        for step, (ours, theirs) in enumerate(zip(sharded.tolist(), alone.tolist(), strict=True)):
            print(f"step {step}: loss {ours:.5f} on {dist.get_world_size()} ranks, {theirs:.5f} on one")
        torch.testing.assert_close(sharded, alone, rtol=1e-4, atol=0)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
