"""The measured Hopper rules: how they are fitted, and how `auto` follows them."""

import pytest
import torch

import unattn
from benchmarks import rules as sweep
from tests.harness.doubles import Double
from tests.harness.targets import built_in
from unattn.backends.cudnn import Cudnn
from unattn.bench.workloads import read_workload
from unattn.device import Device
from unattn.dispatch import registry, rules
from unattn.dispatch.selection import Request, select
from unattn.problem import Problem, Side

H100, A100 = Device("cuda", "nvidia", "sm90"), Device("cuda", "nvidia", "sm80")
KIND = ["backward", "none", "to 128", "over 8192", "large"]


def dense(batch, tokens, dim=128, **changes):
    side, dtypes = Side("dense", batch, tokens, tokens), [torch.bfloat16] * 3
    problem = Problem(torch.device("cuda"), *dtypes, batch, side, side, 12, 12, dim, dim, 0.1, backward=True)
    return problem._replace(**changes)


@pytest.fixture
def table(monkeypatch):
    """In place of the shipped one, which changes with each sweep."""
    short = rules.Kind("forward", "none", "to 64", "to 128", "large")
    monkeypatch.setattr(rules, "_hopper_rules", lambda: {rules.Kind(*KIND): ["flash3"], short: ["cudnn"]})


@pytest.fixture
def choose(monkeypatch, table):
    """With doubles that take any call, and torch's cuDNN op."""
    monkeypatch.setattr("unattn.dispatch.checks.first_use.FirstUse.objection", lambda *_: None)
    monkeypatch.setattr("unattn.backends.cudnn._cudnn_version", lambda: 91900)

    def choose(problem, device=H100):
        selection = select(problem, device, Request())
        return selection.forward.backend.name, selection.backward.backend.name

    with built_in([Double("hopper"), Double("flash3"), Cudnn()]):
        yield choose
    registry.why_unusable.cache_clear()


def test_each_pass_follows_its_own_rule(choose):
    assert choose(dense(1, 32768)) == ("hopper", "flash3")
    assert choose(dense(32, 1024)) == ("hopper", "hopper")


def test_long_packed_sequences_follow_the_rule_of_dense_ones():
    def mask_of(sequences):
        row = Side("packed", 1, 32768, 32768)
        return rules.kind_of(dense(1, 32768, sequences=sequences, q=row, kv=row, right=0), backward=True).mask

    assert (mask_of(2), mask_of(8)) == ("causal", "packed")


@pytest.mark.parametrize("dims, band", [((192, 128), "to 160"), ((192, 192), "to 192"), ((256, 64), "to 256")])
def test_a_narrow_value_lowers_the_band_of_head_dims(dims, band):
    assert rules.kind_of(dense(1, 4096, dims[0], dim_v=dims[1]), backward=True).head_dim == band


@pytest.mark.parametrize("changes", [{"deterministic": True}, {"softcap": 30.0}, {"kv": Side("dense", 1, 512, 512)}])
def test_a_call_that_was_not_measured_has_no_rule(changes):
    assert list(rules.kind_of(dense(1, 32768), backward=True)) == KIND
    assert rules.kind_of(dense(1, 32768, **changes), backward=True) is None


def test_other_architectures_keep_their_order(table):
    backends = [Double("hopper"), Double("flash3")]
    assert rules.leaders(dense(1, 32768), H100, True, backends) == backends[1:]
    assert rules.leaders(dense(1, 32768), A100, True, backends) == []


def test_changing_lengths_get_cudnn_for_only_a_few(choose):
    chosen = [choose(dense(256, tokens, dim=64))[0] for tokens in (*range(100, 110), 100, 109)]
    assert chosen == ["cudnn"] * 4 + ["hopper"] * 6 + ["cudnn", "hopper"]


def test_a_registered_backend_still_comes_first(choose):
    unattn.register_backend(Double("mine"))
    assert choose(dense(1, 32768)) == ("mine", "mine")


def test_the_table_names_real_backends():
    names = {name for names in rules._hopper_rules().values() for name in names}
    assert names and names <= {backend.name for backend in registry.all_backends()}


@pytest.mark.parametrize(
    "times, named",
    [
        ([{"flash3": 900, "flash4": 895}] * 2, "flash3 flash4"),  # which must also pay for compiling
        ([{"flash3": 995}] * 2, None),
        ([{"flash3": 500}, {"flash3": 1100}], None),
        ([{"flash3": 500}, {}], None),
        ([{"hopper": 20, "flash4": 10}] * 2, None),  # its host time would show
    ],
)
def test_a_rule_needs_a_real_gain_on_its_kind(times, named):
    _, *rows = sweep.fit([{"kind": KIND, "microseconds": {"hopper": 1000} | each} for each in times]).splitlines()
    assert [row.split(",")[5].strip() for row in rows] == ([named] if named else [])


def test_the_sweeps_and_the_drawn_shapes_are_valid():
    assert len({workload.name for workload in sweep.grid()}) == 324
    rng = sweep.random.Random(0)
    drawn = [read_workload({"name": "drawn"} | sweep.random_shape(rng)) for _ in range(200)]
    assert {bool(workload.lens_q) for workload in drawn} == {False, True}
