"""Every model in every layout and mode, against the oracle."""

import itertools

import pytest
import torch
import torch.distributed as dist

from tests.distributed.cases import COMMS, LAYOUTS, MODELS, cell
from tests.distributed.compare import assert_exact, draw, on_one_device, relative_errors

FLOAT32_NOISE = 1e-6  # of the reference, for results such as max_logit that 16-bit rounding does not touch


@pytest.mark.parametrize("comm", COMMS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS, ids=str)
def test_a_cell_is_exact_in_float64(pool, model, layout, comm):
    case = cell(model, layout, comm, is_small=True)
    pool.run(case.ranks, assert_exact, case)


def compile_a_share(cases):
    """Kernels are cached on disk, so the workers split the compiling, slowest first, rather than all repeat it."""
    distinct = {(case.mask, case.dim, case.dim_v, case.max_logit): case for case in cases}
    for index, kind in enumerate(sorted(distinct, reverse=True)):
        if min(index, dist.get_world_size() - 1) == dist.get_rank():
            on_one_device(distinct[kind], draw(distinct[kind]))


def measure(cases):
    """The two pairs of workers take different cases at once."""
    for_pairs, for_all = ([case for case in cases if case.ranks == ranks] for ranks in (2, 4))
    measured = []
    for case in for_pairs[dist.get_rank() // 2 :: 2] + for_all:
        errors = relative_errors(case)
        measured += [(case, name, *pair) for name, pair in errors.items()]
        if dist.get_rank() % case.ranks == 0:
            figures = " ".join(f"{name} {sharded:.1e}/{alone:.1e}" for name, (sharded, alone) in errors.items())
            print(f"{case} {case.layout} {case.comm} on {case.ranks}: {figures}", flush=True)
    return measured


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_errs_about_as_much_as_one_device(pool, device):
    """Each model once, the layouts and modes taking turns. On a GPU, at full size, with the workers sharing it."""
    turns = zip(MODELS, itertools.cycle(LAYOUTS), itertools.cycle(COMMS))
    cases = [cell(*turn, is_small=device == "cpu").but(dtype=torch.bfloat16, device=device) for turn in turns]
    # Only with more than two ranks is a total merged into again and again.
    cases += [case.but(ranks=4) for case in cases if case.comm == "p2p" and not case.mask][:3]
    pool.run(4, compile_a_share, cases)
    measured = list(itertools.chain(*pool.run(4, measure, cases)))
    assert {case for case, *_ in measured} == set(cases)
    print(f"largest ratio: {max(sharded / max(alone, FLOAT32_NOISE) for *_, sharded, alone in measured):.2f}")
    most = 2.5 if device == "cpu" else 2  # on one device, `math` rounds its results only once
    assert [row for row in measured if not row[2] <= most * max(row[3], FLOAT32_NOISE)] == []
