"""Exported programs, op schemas and `Fp8` state of format 1, saved with torch 2.11."""

from pathlib import Path

import pytest
import torch

import unattn
from tests.harness.running import assert_same

DATA = Path(__file__).with_name("data")
RESULTS = torch.load(DATA / "results.pt") | torch.load(DATA / "results-0.2.pt")
PROGRAMS = sorted(path.stem for path in DATA.glob("*.pt2"))
SCHEMAS = [torch._C.parse_schema(line) for line in (DATA / "schemas.txt").read_text().splitlines()]

pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.11", reason="torch reads no program that a later torch saved"),
    pytest.mark.filterwarnings("ignore:The given buffer is not writable"),
]


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program_gives_what_it_gave(name):
    program = torch.export.load(DATA / f"{name}.pt2")
    got, saved = as_list(program.module()(*program.example_inputs[0])), as_list(RESULTS[name])
    if name == "fp8-advance":
        assert got[0].tolist() == saved[0].tolist() == [125]
    else:
        assert_same(got, saved)


def test_every_op_has_a_saved_program():
    programs = [torch.export.load(DATA / f"{name}.pt2") for name in PROGRAMS]
    used = {str(node.target) for program in programs for node in program.graph.nodes}
    assert {f"{schema.name.replace('::', '.')}.default" for schema in SCHEMAS} <= used


@pytest.mark.parametrize("saved", SCHEMAS, ids=lambda schema: schema.name)
def test_a_schema_only_gains_arguments_with_defaults_at_its_end(saved):
    def described(arguments):
        return [(each.name, str(each.real_type)) for each in arguments]

    now = getattr(torch.ops.unattn, saved.name.partition("::")[2]).default._schema
    kept = len(saved.arguments)
    assert described(now.arguments[:kept]) == described(saved.arguments)
    assert described(now.returns) == described(saved.returns)
    assert all(each.has_default_value() for each in now.arguments[kept:])


@pytest.mark.parametrize("how", ["pickled", "state_dict"])
def test_fp8_scales_by_its_saved_history(how):
    if how == "pickled":
        fp8 = torch.load(DATA / "fp8-module.pt", weights_only=False)
    else:
        fp8 = unattn.Fp8("delayed", backward=True)
        fp8.load_state_dict(torch.load(DATA / "fp8-state.pt"))
    args, saved = RESULTS["fp8-module"]
    assert type(fp8) is unattn.Fp8 and fp8.history[:2].all() and fp8.gradient_history[:2].all()
    assert_same([unattn.attention(*args, fp8=fp8)], [saved])


def test_a_pickled_fp8_loads_where_only_its_class_is_allowed():
    with torch.serialization.safe_globals([unattn.Fp8, set]):
        assert torch.load(DATA / "fp8-module.pt", weights_only=True).history[:2].all()
