"""Tuning and its file. The times are scripted, so that no test depends on a clock."""

import contextlib
import json
import multiprocessing
import pathlib
import shutil
import warnings

import pytest
import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import check
from tests.harness.doubles import Double
from tests.harness.targets import DEVICE, DTYPE, built_in, problem_of, restart
from unattn.backends.math import Math
from unattn.device import Device
from unattn.dispatch import plan
from unattn.dispatch.autotune import file as tuning_file
from unattn.dispatch.autotune import timing
from unattn.problem import FEATURES

TIMES = {("forward", "second"): 1, ("forward", "first"): 2, ("backward", "math"): 1, ("backward", "second"): 2}
RELEASED = pathlib.Path(__file__).parents[1] / "stored" / "data" / "tuning-format-1.json"

pytestmark = pytest.mark.filterwarnings("error:unattn", "ignore:UNATTN_TUNING_FILE .* does not exist")


def run_out_of_memory(_):
    raise torch.OutOfMemoryError


def qkv(tokens=40, grad=False):
    return [torch.randn(2, tokens, 2, 8, requires_grad=grad) for _ in range(3)]


def chosen(*args, **options):
    explanation = unattn.explain(*args, **options)
    return explanation.backend, explanation.backward_backend, explanation.source


@pytest.fixture
def timed(file, monkeypatch):
    """The candidates that were timed for each call, among `first`, `second` and `math`."""
    held = []

    def scripted(calls, device):
        held.append(list(calls))
        return {name: TIMES.get(name, 9) for name in calls}

    monkeypatch.setattr(timing, "time_calls", scripted)
    with built_in([Double("first", features=FEATURES), Double("second", features=FEATURES), Math()]):
        yield held


def test_each_pass_gets_its_fastest_kernel_now_and_in_later_processes(timed):
    args = qkv(grad=True)
    assert chosen(*args) == ("first", "first", "rules")
    unattn.attention(*args)
    with unattn.tune():
        check(Case(q_lens=(40, 40), heads=2, dim=8, lse=False), "auto", "cpu")
        unattn.attention(*qkv(33, grad=True))  # of the same kind
    assert len(timed) == 1 and chosen(*args) == ("second", "math", "tuning file")
    restart()
    assert chosen(*args) == ("second", "math", "tuning file") and "from the tuning file" in str(unattn.explain(*args))
    assert chosen(*args, backend="first") == ("first", "first", "user")
    assert chosen(*qkv(65, grad=True))[2] == chosen(*qkv())[2] == chosen(*args, is_causal=True)[2] == "rules"


def test_a_repeated_call_is_timed_and_then_follows_the_result(timed):
    args, second = qkv(), unattn.backends.BUILT_IN[1]
    unattn.attention(*args), unattn.attention(*args)
    with unattn.tune():
        unattn.attention(*args)
    second.passes.clear()
    unattn.attention(*args)
    assert len(timed) == 1 and second.passes == ["forward"]


def test_nothing_else_is_timed(timed, file, monkeypatch):
    unattn.attention(*qkv())
    with unattn.tune():
        unattn.attention(*qkv(), backend="first"), unattn.attention(*qkv(), dropout_p=0.5), unattn.explain(*qkv())
        monkeypatch.setattr(plan, "is_capturing", lambda _: True)
        unattn.attention(*qkv())
    monkeypatch.setattr(plan, "is_capturing", lambda _: False)
    unattn.attention(*qkv())
    assert not timed and not file.exists()


@pytest.mark.parametrize("spoil", [lambda out: out * 1.01, lambda out: out[0, -1].zero_(), run_out_of_memory])
def test_a_wrong_kernel_is_discarded_however_fast(timed, spoil):
    second = unattn.backends.BUILT_IN[1]

    def forward(problem, inputs):
        out, *rest = Double.forward(second, problem, inputs)
        spoiled = spoil(out)
        return spoiled if spoiled.shape == out.shape else out, *rest

    second.forward = forward
    with unattn.tune(), pytest.warns(UserWarning, match="discarded second, which (is off in out|raised)"):
        unattn.attention(*qkv())
    assert chosen(*qkv()) == ("first", None, "tuning file")


@pytest.mark.parametrize("options", [{"fp8": unattn.Fp8()}, {"seqlens_KV": [40, 30]}], ids=["fp8", "empty cache"])
def test_a_kernel_that_ignores_the_scores_is_found_whatever_the_call_holds(timed, options):
    second, (query, key, value) = unattn.backends.BUILT_IN[1], (x.bfloat16() for x in qkv())
    second.forward = lambda problem, inputs: Double.forward(second, problem._replace(scale=0.0), inputs)
    with unattn.tune(), pytest.warns(UserWarning, match="discarded second"):
        unattn.attention(query, key * ("fp8" in options), value, **options)


def test_computed_float8_has_both_passes_timed(timed):
    with unattn.tune():
        unattn.attention(*(x.bfloat16() for x in qkv(grad=True)), fp8=unattn.Fp8()).sum().backward()
    assert [("backward", "first") in candidates for candidates in timed] == [False, True]


def test_a_timing_without_a_winner_is_not_saved(timed, file):
    with unattn.tune(), pytest.warns(UserWarning, match="discarded"):
        for _ in range(2):
            unattn.attention(*qkv(), attn_mask=torch.full((40, 40), torch.nan))
    assert len(timed) == 1 and not file.exists()


def test_blocks_nest_and_a_deleted_file_is_made_again(timed, file, tmp_path):
    with unattn.tune():
        with unattn.tune(tmp_path / "inner.json"):
            unattn.attention(*qkv())
        unattn.attention(*qkv())
    file.unlink()
    with unattn.tune():
        unattn.attention(*qkv())
    assert len(timed) == 3 and file.exists()


def test_tuning_inside_compiled_code_leaves_the_inputs_and_the_rng_alone(timed):
    args = qkv(grad=True)
    compiled, copies = torch.compile(unattn.attention, backend="aot_eager", fullgraph=True), [x.clone() for x in args]
    expected, state = compiled(*args), torch.get_rng_state()
    with unattn.tune():
        out = compiled(*args)
        out.sum().backward()
    assert len(timed) == 1 and torch.equal(out, expected) and torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, args, copies))


@pytest.mark.parametrize(
    "options",
    [
        {"q_form": "packed", "q_lens": (30, 0, 9), "causal": True, "lse_grad": True, "sinks": True},
        {"kv_form": "paged", "kv_lens": (70, 3), "fp8": "kv", "descale": "heads", "heads_kv": 2},
        {"kv_form": "padded", "kv_lens": (1, 1), "mask": "float", "mask_grad": True},
    ],
)
def test_the_real_backends_are_all_found_right(file, options):
    case = Case(dtype=DTYPE, **options)
    with unattn.tune():
        check(case, "auto", DEVICE)
    (timings,) = json.loads(file.read_text())["machines"][0]["calls"].values()
    assert list(timings) == ["forward", "backward"][: 1 + case.has_gradients]
    assert all(times and min(times.values()) > 0 for times in timings.values())


def test_a_winner_that_is_switched_off_or_gone_yields_to_the_next(timed):
    with unattn.tune():
        unattn.attention(*qkv())
    unattn.backends.BUILT_IN[1].torch_switch = "flash"
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert chosen(*qkv()) == ("first", None, "tuning file")
    del unattn.backends.BUILT_IN[1]
    assert chosen(*qkv()) == ("first", None, "tuning file")


def add_a_backend(is_ours=True, **limits):
    """As an upgrade does. The rules put it first."""
    backend = Double("new", **{"features": FEATURES, "_is_ours_for": lambda device: is_ours} | limits)
    unattn.backends.BUILT_IN.insert(0, backend)
    restart()
    return backend


def test_an_entry_that_never_timed_a_backend_of_ours_yields_with_one_warning(timed, file):
    with unattn.tune():
        unattn.attention(*qkv(grad=True)), unattn.attention(*qkv(99))
    saved, new = file.read_text(), add_a_backend()
    with pytest.warns(UserWarning, match="has no time for new, which now takes .* tuning again renews it") as caught:
        assert chosen(*qkv(grad=True)) == ("new", "new", "rules") and chosen(*qkv(99)) == ("new", None, "rules")
        new.passes.clear()
        unattn.attention(*qkv(99))
        assert new.passes == ["forward"] and file.read_text() == saved
        with unattn.tune():
            unattn.attention(*qkv(grad=True))
    assert len(caught) == 1 and ("forward", "new") in timed[-1]
    restart()
    assert chosen(*qkv(grad=True)) == ("second", "math", "tuning file")


@pytest.mark.parametrize("new", [{"is_ours": False}, {"max_head_dim": 4}], ids=["not ours", "cannot take the call"])
def test_an_entry_holds_beside_any_other_new_backend(timed, new):
    with unattn.tune():
        unattn.attention(*qkv())
    add_a_backend(**new)
    assert chosen(*qkv()) == ("second", None, "tuning file")


def test_a_backend_of_ours_that_was_discarded_counts_as_timed(timed):
    add_a_backend(forward=lambda problem, inputs: run_out_of_memory(None))
    with unattn.tune(), pytest.warns(UserWarning, match="new"):
        unattn.attention(*qkv())
    restart()
    assert chosen(*qkv()) == ("second", None, "tuning file")


def test_a_batch_invariant_call_is_neither_timed_nor_swayed_by_the_file(timed):
    for backend in unattn.backends.BUILT_IN[:2]:
        backend.features = (*FEATURES, "batch_invariant")
    with unattn.tune():
        unattn.attention(*qkv()), unattn.attention(*qkv(), batch_invariant=True)
    assert len(timed) == 1 and chosen(*qkv(), batch_invariant=True) == ("first", None, "rules")


def test_a_named_file_is_used_from_then_on(timed, file, tmp_path):
    link = tmp_path / "link.json"
    link.symlink_to(tmp_path / "mine.json"), link.touch(), link.chmod(0o666)
    with unattn.tune(str(link)):
        unattn.attention(*qkv())
    assert chosen(*qkv())[2] == "tuning file" and link.is_symlink() and not file.exists()
    assert link.stat().st_mode & 0o777 == 0o666 and [x.name for x in tmp_path.glob("*.lock")] == ["mine.json.lock"]
    for bad, error in ((tmp_path, ValueError), (3, TypeError)):
        with pytest.raises(error, match="file must"), unattn.tune(bad):
            pass


@pytest.mark.parametrize(
    "content, message",
    [
        (b'{"format": 1, "mach', "cannot be read"),
        (b"\xff\x00\xfe", "cannot be read"),
        (b'{"format": 2, "machines": {}}', "from a newer unattn"),
        (b"[]", "not a tuning file"),
        (b'{"format": 1, "machines": [{"device": "cpu", "versions": {}, "calls": {"x": {"forward": 3}}}]}', "not a"),
    ],
)
def test_a_bad_file_gets_one_warning_and_is_left_intact(timed, file, content, message):
    file.parent.mkdir(), file.write_bytes(content)
    with pytest.warns(UserWarning, match=message) as caught:
        assert chosen(*qkv())[2] == "rules"
        with unattn.tune():
            unattn.attention(*qkv()), unattn.attention(*qkv(99))
    assert len(caught) == 1 and file.read_bytes() == content and chosen(*qkv())[0] == "second"


def test_a_stale_file_gets_one_warning_and_keeps_its_results(timed, file):
    with unattn.tune():
        unattn.attention(*qkv())
    document = json.loads(file.read_text()) | {"note": "kept"}
    document["machines"][0]["versions"]["torch"] = "2.0"
    file.write_text(json.dumps(document))
    restart()
    with pytest.warns(UserWarning, match=r"stale for cpu \(torch 2.0, now") as caught:
        assert chosen(*qkv())[2] == chosen(*qkv(9))[2] == "rules" and json.loads(file.read_text()) == document
        with unattn.tune():
            unattn.attention(*qkv())
    after = json.loads(file.read_text())
    assert len(caught) == 1 and after["note"] == "kept" and after["machines"][:-1] == document["machines"]


@pytest.mark.parametrize("bar", [lambda file: file.touch(0o444), lambda file: file.with_suffix(".json.lock").mkdir()])
def test_a_file_that_cannot_be_written_gets_one_warning(timed, file, bar):
    file.parent.mkdir(), bar(file)
    with unattn.tune(), pytest.warns(UserWarning, match="cannot be written") as caught:
        unattn.attention(*qkv()), unattn.attention(*qkv(99))
    assert len(caught) == 1 and chosen(*qkv())[0] == "second"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", None])
def test_a_file_as_editors_save_it(timed, file, encoding):
    file.parent.mkdir(), file.touch()
    with unattn.tune():
        unattn.attention(*qkv())
    file.write_text(file.read_text(), encoding, newline="\r\n")
    restart()
    assert chosen(*qkv())[0] == "second"


def save_as_a_rank(path, problems, rank):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for problem in problems:
            tuning_file.TuningFile(path).add(problem, Device("cpu"), {"forward": {"math": float(rank)}})


def test_ranks_share_a_file_and_agree(file):
    problems = [problem_of(*qkv(2**power)) for power in range(9)]
    with contextlib.closing(multiprocessing.get_context("spawn").Pool(2)) as pool:
        pool.starmap(save_as_a_rank, [(file, problems[:7], 0), (file, problems[:1:-1], 1)])
    late = tuning_file.TuningFile(file)
    late.add(problems[0], Device("cpu"), {"forward": {"math": 9.0}})
    writers = [late.find(problem, Device("cpu"))["forward"]["math"] for problem in problems]
    assert writers[:2] == [0, 0] and writers[7:] == [1, 1] and len(list(file.parent.glob(".*"))) == 0


def test_a_released_file_still_applies(file, monkeypatch):
    monkeypatch.setattr(tuning_file, "_versions", lambda: {"torch": "2.13.0"})
    file.parent.mkdir(), shutil.copy(RELEASED, file)
    query, cache = torch.randn(3, 1, 8, 64), torch.randn(40, 16, 2, 64)
    table, mask = torch.arange(21).view(3, 7), torch.ones(2, 1, 1, 40, dtype=torch.bool)
    assert chosen(*qkv(grad=True), is_causal=True) == ("math", "sdpa", "tuning file")
    assert chosen(*qkv(), attn_mask=mask, window_size=(5, 0))[0] == "math"
    assert chosen(*(x[:1] for x in qkv()), seqlens_Q=[9, 20, 11])[0] == "math"
    assert chosen(query, cache, cache, seqlens_KV=[100, 3, 9], page_table=table)[2] == "tuning file"


@pytest.mark.parametrize("right, typed", [('"math"', '"Math"'), ('"forward"', '"fwd"')])
def test_a_name_that_was_mistyped_in_the_file_gets_a_warning(timed, file, right, typed):
    with unattn.tune():
        unattn.attention(*qkv())
    file.write_text(file.read_text().replace(right, typed))
    restart()
    with pytest.warns(UserWarning, match=f"names the .*{typed[1:-1]}.*ignored"):
        unattn.attention(*qkv())
