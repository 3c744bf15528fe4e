"""A model that holds a ContextParallel compiles as one graph, and can be copied and pickled."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import unattn
from tests.distributed import compare, test_sequences
from tests.distributed.cases import Case
from tests.distributed.pool import groups
from tests.distributed.test_options import EVERYTHING
from unattn.distributed import ops
from unattn.distributed.link import Link
from unattn.distributed.ring import Mode

X = torch.randn(2, 22, 4, 8, generator=torch.Generator().manual_seed(0))


class Model(torch.nn.Module):
    def __init__(self, cp):
        super().__init__()
        self.cp, self.weight = cp, torch.nn.Parameter(torch.linspace(-1, 1, 8))

    def forward(self, whole):
        lengths = [whole.shape[1]]
        x = self.cp.shard(whole) * self.weight
        return self.cp.unshard(self.cp.attention(x, x.sin(), x, True, seqlens=lengths), seqlens=lengths)

    def expected(self, whole):
        x = whole * self.weight
        return unattn.attention(x, x.sin(), x, True)


def in_one_graph(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def train_compiled(mode, backend):
    model = Model(compare.context_of(mode))
    compiled = in_one_graph(model, backend, dynamic=True)
    for tokens in (22, 19, 17):
        whole = X[:, :tokens].clone().requires_grad_()
        with torch.compiler.set_stance("default" if tokens == 22 else "fail_on_recompile"):
            outs = [function(whole) for function in (compiled, model)]
        torch.testing.assert_close(outs[0], model.expected(whole))
        torch.testing.assert_close(*(torch.autograd.grad(out, (whole, model.weight), whole.cos()) for out in outs))


@pytest.mark.parametrize("comm", ["p2p", "a2a"])
def test_one_graph_serves_every_length(pool, comm):
    pool.run(2, train_compiled, Case(comm=comm), "aot_eager")


def compile_a_case(case):
    cp = compare.context_of(case)
    cp.attention = in_one_graph(cp.attention)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare, "context_of", lambda _: cp)
        compare.assert_exact(case)


@pytest.mark.parametrize("case", [Case(), Case(3, 1, comm="a2a")], ids=["p2p", "a2a"])
def test_compiled_options_and_lengths_are_exact(pool, case):
    pool.run(2, compile_a_case, case.but(lengths=(17, 0, 9), layout="thd", window=(4, 2), **EVERYTHING))
    pool.run(2, test_sequences.attend_with_two_sides, case, 1, in_one_graph)
    pool.run(2, test_sequences.attend_beside_replicated_tokens, case, 5, in_one_graph)


def disagree_when_compiled():
    cp, x = unattn.ContextParallel(groups[2], "a2a"), X[:, : 2 + 2 * dist.get_rank(groups[2])]
    ops._agreements.clear()
    for function in (lambda x: cp.attention(x, x, x), cp.unshard):
        with pytest.raises(ValueError, match="every rank must make the same call"):
            in_one_graph(function)(x)


def test_compiled_calls_are_compared_too(pool):
    pool.run(2, disagree_when_compiled)


def copy_and_pickle(ranks):
    model = Model(unattn.ContextParallel(groups[ranks], "a2a"))
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.weight is not model.weight and list(clone.state_dict()) == ["weight"]
        torch.testing.assert_close(clone(X), model.expected(X))
    return pickle.dumps(model)


def load_another_groups(saved):
    with pytest.raises(ValueError, match=r"pickled with a group of the ranks \[\d, \d\]"):
        pickle.loads(saved[(dist.get_rank() + 2) % 4])(X)


def load_the_first_releases():
    cp = object.__new__(unattn.ContextParallel)
    cp.__setstate__({"_link": Link(None), "_mode": Mode(2, False)})
    torch.testing.assert_close(Model(cp)(X), Model(cp).expected(X))


def test_a_model_can_be_copied_and_pickled(pool):
    for ranks in (4, 2):
        saved = pool.run(4, copy_and_pickle, ranks)
    pool.run(4, load_another_groups, saved)
    pool.run(4, load_the_first_releases)
    without_ranks = pickle.loads(pickle.dumps(pickle.loads(saved[0])))
    assert torch.equal(without_ranks.weight, Model(None).weight)
    with pytest.raises(ValueError, match="init_process_group"):
        without_ranks(X)


def count_messages(mode, options):
    """The bytes of each message, for each batch of them."""
    cp, batches, start = compare.context_of(mode), [], dist.batch_isend_irecv
    x = cp.shard(X).requires_grad_()

    def counted(operations):
        batches.append([each.tensor.nbytes for each in operations if each.op is dist.isend])
        assert all(each.tensor.nbytes for each in operations)
        return start(operations)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "batch_isend_irecv", counted)
        cp.attention(x, x, x, seqlens=[22], **options).sum().backward()
    return batches


@pytest.mark.parametrize("options", [{"is_causal": True}, {"window_size": (1, 0)}], ids=["causal", "window"])
@pytest.mark.parametrize("comm", ["p2p", "all_gather", "a2a+p2p"])
def test_four_ranks_send_no_empty_message(pool, comm, options):
    by_rank = pool.run(4, count_messages, Case(comm=comm, ranks=4), options)
    assert all(by_rank)
    if comm == "p2p" and "is_causal" in options:  # three rounds: forward, backward, and the gradients' way home
        assert [[len(batch) for batch in batches] for batches in by_rank] == [[2] * 9] * 4
