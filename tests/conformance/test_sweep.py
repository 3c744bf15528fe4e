"""Seeded random cases: `pytest tests/conformance/test_sweep.py --sweep 1000 --backend hopper -n 12`."""

import functools

import pytest

from tests.harness.checker import check
from tests.harness.sweep import draw, variants
from tests.harness.targets import DEVICE, DTYPE, TILE, targets

ATTEMPTS = 100


@functools.cache
def pool_of(target):
    return [variant for variant in variants(DTYPE) if target.takes(variant.but(grad=False))]


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    numbers = range(option("sweep_from"), option("sweep_from") + option("sweep"))
    parameters = []
    for target in targets(option("backend")):
        pool = pool_of(target)
        # Neighbours go to one worker, so they should share a compiled kernel.
        for _, number in sorted((pool[number % len(pool)].variant, number) for number in numbers):
            parameters.append(pytest.param(target, number, id=f"{target}-{number}"))
    metafunc.parametrize("target, number", parameters)


def test_random_case(target, backend, number):
    pool = pool_of(target)
    seeds = range(number * ATTEMPTS, (number + 1) * ATTEMPTS)
    case = next(filter(target.takes, (draw(seed, pool[number % len(pool)], TILE) for seed in seeds)), None)
    if case is None:
        pytest.skip(f"{target} refuses all {ATTEMPTS} draws")
    check(case, backend, DEVICE)
