"""The mask workloads of `unattn bench`, scaled down."""

import json

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from unattn.bench import peer_masks
from unattn.bench.contenders import PEERS, CannotRun, make_call, make_forward
from unattn.bench.patterns import KINDS
from unattn.bench.reference import WrongResult, check, make_reference
from unattn.bench.workloads import load_workloads, make_case, read_workload
from unattn.cli import main

SMALL = {
    "causal": {},
    "prefix-lm": {"shortest": 5, "longest": 40},
    "streaming": {"recent": 20, "first": 3},
    "frames": {"frame": 25},
    "block-diffusion": {"block": 4},
    "documents": {"documents": 3},
    "sparse": {"block": 16, "one_in": 3},
    "left-padded": {"longest": 50},
    "keys": {"one_in": 4},
    "relative-table": {"reach": 6},
}


def entry(kind, **changes):
    shape = {"name": kind, "batch": 3, "seq_q": 70, "heads": 4, "heads_kv": 2, "dim": 8}
    return shape | {"causal": kind == "left-padded", "mask": {"kind": kind, **SMALL[kind]}} | changes


def case_of(kind, **changes):
    return make_case(read_workload(entry(kind, **changes)), "cpu", torch.float32)


def test_masks_are_chosen_only_by_asking():
    masks = load_workloads(["masks"])
    assert len(masks) == 9 and {each.mask["kind"] for each in masks} == KINDS.keys() - {"causal", "keys"}
    assert not any(each.mask for each in load_workloads(["*", "s*"]))
    assert [each.name for each in load_workloads(["sparse-*", "flux"])] == ["sparse-128", "sparse-64", "flux"]


def test_every_kind_agrees_with_the_reference(tmp_path):
    mixed = entry("relative-table", name="mixed", causal=True, window=[9, -1])
    (tmp_path / "mine.json").write_text(json.dumps([*map(entry, KINDS), mixed]))
    files = ["--file", str(tmp_path / "mine.json"), "--json", str(tmp_path / "times.json")]
    main(["bench", "--device", "cpu", *files, "--rounds", "1", "--calls", "1"])
    rows = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert len(rows) == 2 * (len(KINDS) + 1)
    for row in rows:
        assert all(row["measurements"][name]["error"] < 1e-5 for name in ("unattn", "sdpa")), row


def test_block_diffusion_is_as_its_paper_draws_it():
    case = case_of("block-diffusion", seq_q=6, mask={"kind": "block-diffusion", "block": 1})
    rows = peer_masks.dense_mask(case, case.pattern.visibility)[0, 0].int().tolist()
    assert ["".join(map(str, row)) for row in rows] == ["100000", "010100", "001110", "000100", "000110", "000111"]


def test_a_wrong_gradient_of_the_table_is_caught():
    case = case_of("relative-table")
    *results, table_grad = make_call(make_forward("unattn", case), case, train=True)()
    with pytest.raises(WrongResult, match="dbias"):
        check([*results, 0.9 * table_grad], make_reference(case, gradients=True))


@pytest.mark.parametrize("kind", ["documents", "sparse", "left-padded", "frames"])
def test_flex_gets_the_blocks_that_torch_would_find(kind):
    case = case_of(kind)
    visibility = peer_masks.visibility_of(case)
    ours = peer_masks.block_mask(case, visibility, 16)
    theirs = create_block_mask(visibility, *ours.shape, device="cpu", BLOCK_SIZE=16)
    torch.testing.assert_close(ours.as_tuple()[:-1], theirs.as_tuple()[:-1])


@pytest.mark.parametrize("peer", ["fa2", "cudnn", "fa3"])
def test_a_peer_without_masks_skips_them(peer):
    with pytest.raises(CannotRun, match="has no mask"):
        PEERS[peer](case_of("frames"))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"mask": "frames"}, "mask must be an object"),
        ({"mask": {}}, "kind must be one of"),
        ({"mask": {"kind": ["frames"]}}, "kind must be one of"),
        ({"mask": {"kind": "frames", "block": 3}}, r"are \['frame'\], got 'block'"),
        ({"mask": {"kind": "frames", "frame": 0}}, "frame must be an integer, at least 1"),
        ({"mask": {"kind": "left-padded"}}, "longest < 70"),
        ({"seq_kv": 9}, "to be equal"),
        ({"key_lens": [1, 2, 3]}, "mask excludes"),
        ({"bias": True, "mask": {"kind": "relative-table"}}, "this mask excludes bias"),
    ],
)
def test_a_bad_mask_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        read_workload(entry("frames", **changes))


def test_tune_passes_over_functions(file, tmp_path, capsys):
    (tmp_path / "mine.json").write_text(json.dumps(list(map(entry, KINDS))))
    main(["tune", "--device", "cpu", "--file", str(tmp_path / "mine.json")])
    printed = capsys.readouterr().out
    assert printed.count("are not tuned") == len(KINDS) - 1 and "left-padded train: " in printed
