"""Bad arguments fail on every rank before anything is sent, and a lost peer is an error rather than a hang."""

import datetime
import os
import threading

import pytest
import torch
import torch.distributed as dist

import unattn
from tests.distributed.pool import Pool, groups
from tests.harness.doubles import Double
from unattn.dispatch import registry
from unattn.distributed.agreement import FIRST_CALLS
from unattn.distributed.link import Link

X = torch.ones(2, 4, 2, 8)
BAD_ATTENTION = [
    (dict(dropout_p=0.1), "dropout_p must be 0.0 under context parallelism, got 0.1: a kernel draws"),
    (dict(page_table=torch.zeros(2, 1)), "paged cache cannot be sharded"),
    (dict(cumulative_seqlen_Q=[0, 4]), "give the global lengths as seqlens"),
    (dict(seqlens_Q=[9, 4]), "at most the 8 tokens that 2 such shards hold, got 9"),
    (dict(seqlens_Q=[4, 4, 4]), "one entry for each of the 2 batch rows"),
    (dict(seqlens_Q=[4], seqlens=[8]), "give either it or seqlens_Q"),
    (dict(seqlens_Q=[4], seqlens_KV=[4, 4]), "equally many entries"),
    (dict(seqlens_Q=[4, 3], attn_mask=torch.ones(8)), "hide the padding in the mask"),
    (dict(seqlens_KV=[5], is_causal=True), "causal_type must be CausalType.TopLeft"),
    (dict(seqlens_KV=[5], alibi_slopes=torch.ones(2)), "alibi_slopes only in self-attention"),
    (dict(replicated=True), "replicated must be an int"),
    (dict(replicated=5), "replicated must be from 0 to query's 4 tokens"),
    (dict(replicated=1), "query, past its replicated tokens, must be a shard"),
    (dict(replicated=2, seqlens_KV=[3]), "replicated is for self-attention in a dense batch"),
    (dict(key=X[:1], value=X[:1]), "the same batch size"),
    (dict(max_seqlen_KV=4), "give the global lengths as seqlens"),
    (dict(causal=True), "unexpected keyword argument 'causal'"),
    (dict(key=X[:, :2], value=X[:, :2], seqlens=[8]), "is for self-attention"),
    (dict(query=X[:, None], key=X[:, None], value=X[:, None]), "query must"),  # a neighborhood's grid
    (dict(query=X[:, :3], key=X[:, :3], value=X[:, :3]), "query must be a shard"),
    (dict(query=X.to("meta"), key=X.to("meta"), value=X.to("meta")), "plain tensors"),
    (dict(seqlens=[4]), "must have the 2 tokens that shard gives"),
    (dict(seqlens=[4, 4]), "one entry for a dense batch"),
    (dict(seqlens=[-1]), "seqlens must not be negative"),
    (dict(seqlens=8), "seqlens must be a list"),
    (dict(attn_mask=torch.ones(4, 4)), r"\(2, 2, 4, 8\), got shape \(4, 4\); its rows are this rank's"),
    (dict(attn_mask=torch.ones(8, 8)), "attn_mask must broadcast"),
    (dict(window_size=(-2, 0)), "window_size must hold"),
    (dict(sinks=torch.ones(1)), "sinks must be"),
    (dict(backend="abacus"), "backend must be one of"),
    (dict(backend="sdpa", softcap=1.0), "does not support softcap"),
]


def gather_texts(link, text, device):
    texts = [None] * link.size
    dist.all_gather_object(texts, text, link.group)
    return texts


def forbid_sending(patch):
    """Except the comparison of calls."""
    patch.setattr(Link, "gather_texts", gather_texts)
    for name in ("exchange", "gather"):
        patch.setattr(Link, name, lambda *_: pytest.fail("something was sent"))


def refuse_attention(comm, index):
    arguments, message = BAD_ATTENTION[index]
    cp = unattn.ContextParallel(groups[2], comm)
    with pytest.MonkeyPatch.context() as patch, pytest.raises((TypeError, ValueError), match=message):
        forbid_sending(patch)
        cp.attention(**dict(query=X, key=X, value=X) | arguments)


@pytest.mark.parametrize("index", range(len(BAD_ATTENTION)), ids=["-".join(bad) for bad, _ in BAD_ATTENTION])
def test_bad_attention_arguments(pool, index):
    for comm in ("p2p", "a2a"):
        pool.run(2, refuse_attention, comm, index)


def refuse_the_rest():
    cp = unattn.ContextParallel()
    outside = dist.new_group([0])
    attempts = [
        (lambda: unattn.ContextParallel(comm="ring"), "comm must be one of"),
        (lambda: unattn.ContextParallel("world"), "group must be a ProcessGroup"),
        (lambda: unattn.ContextParallel(a2a_size=2), "a2a_size is for"),
        (lambda: unattn.ContextParallel(comm="a2a+p2p"), "a2a_size must be an int"),
        (lambda: unattn.ContextParallel(comm="a2a+p2p", a2a_size=3), "must divide the group's 4 ranks"),
        (lambda: cp.shard([1, 2]), "x must be a torch.Tensor"),
        (lambda: cp.shard(X, 4), "dim must be an axis"),
        (lambda: cp.shard(X, seqlens=[1, 2]), "must sum to the 4 tokens"),
        (lambda: cp.unshard(X, seqlens=[40]), "must have the 10 tokens"),
        *[(lambda: unattn.ContextParallel(outside), "must include this rank")] * (dist.get_rank() > 0),
    ]
    for attempt, message in attempts:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()


def test_bad_groups_modes_and_shards(pool):
    pool.run(4, refuse_the_rest)


def test_torch_distributed_must_be_initialised():
    with pytest.raises(ValueError, match="init_process_group"):
        unattn.ContextParallel()


class FewKeys(Double):
    def refusals(self, problem, device, backward):
        return ["takes one or two keys"] if problem.kv.longest > 2 else []


def refuse_one_ranks_tile():
    """Of 5 tokens, the first rank holds 2 and the second 3."""
    x = X[:1]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(unattn.UnsupportedError, match="one or two keys"):
        forbid_sending(patch)
        patch.setattr(registry, "_third_party", [FewKeys()])
        unattn.ContextParallel(groups[2]).attention(x, x, x, True, seqlens=[5], backend="double")


def test_a_backend_that_refuses_one_rank_refuses_all(pool):
    pool.run(2, refuse_one_ranks_tile)


def disagree():
    cp, rank = unattn.ContextParallel(groups[2]), dist.get_rank(groups[2])
    x = X[:, : 2 + 2 * rank]
    attempts = [
        lambda: cp.attention(X, X, X, is_causal=rank == 0),
        lambda: cp.attention(x, x, x),
        lambda: cp.attention(X, X, X, seqlens_Q=[8, 3 + rank]),
        lambda: cp.attention(X.clone().requires_grad_(rank == 0), X, X),
        lambda: cp.unshard(x),
        lambda: cp.unshard(X) if rank else cp.attention(X, X, X),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match="every rank must make the same call"):
            attempt()
    with pytest.raises(ValueError, match="softcap must be finite"):
        cp.attention(X, X, X, softcap=-rank)
    torch.testing.assert_close(cp.attention(X, X, X), X)
    assert len(attempts) + 2 == FIRST_CALLS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Link, "gather_texts", lambda *_: pytest.fail("a later call was compared"))
        cp.attention(X, X, X, is_causal=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="every rank must make the same call"):
        patch.setenv("UNATTN_CHECK", "1")
        attempts[0]()


def test_ranks_that_disagree_raise_in_the_first_calls_or_under_unattn_check(pool):
    pool.run(2, disagree)


def lose_a_peer():
    # Which of gloo's messages comes depends on which of its threads notices first.
    lost = r"(?i)gloo|timed out|timeout|closed|reset|broken pipe"
    dist.barrier()  # the group's short timeout also covers making it
    impatient = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=lost):
            unattn.ContextParallel(impatient).attention(X, X, X)
    dist.barrier()
    if dist.get_rank() == 1:
        threading.Timer(1, os._exit, [1]).start()  # once it has answered
        return
    with pytest.raises(RuntimeError, match=lost):
        unattn.ContextParallel().attention(X, X, X)


def test_a_silent_or_dead_peer_is_an_error(tmp_path):
    pool = Pool(tmp_path, 2)
    try:
        pool.run(2, lose_a_peer)
    finally:
        pool.close()
