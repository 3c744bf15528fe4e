"""`unattn bench` and `unattn tune`, on a tiny shape. No test depends on a time."""

import json

import pytest
import torch

import unattn
from tests.harness.doubles import Double
from tests.harness.targets import built_in
from unattn.backends.math import Math
from unattn.bench.workloads import STANDARD_FILE, load_workloads, read_workload
from unattn.cli import main
from unattn.problem import FEATURES

SHAPE = ["--device", "cpu", "--seq", "24", "--heads", "2", "--dim", "8"]
BRIEFLY = ["--rounds", "1", "--calls", "1"]


def test_a_shape_as_a_table_json_and_a_chart(tmp_path, capsys):
    outputs = ["--json", str(tmp_path / "times.json"), "--chart", str(tmp_path / "speed.svg")]
    main(["bench", *SHAPE, "--seq-kv", "40", "--heads-kv", "1", "--causal", "--window", "7", "-1", *BRIEFLY, *outputs])
    rows = json.loads((tmp_path / "times.json").read_text())["rows"]
    assert [(row["which"], list(row["measurements"])) for row in rows] == [
        (which, ["unattn", "sdpa"]) for which in ("fwd", "train")
    ]
    assert all(
        each["microseconds"] > 0 and each["error"] < 1e-5 for row in rows for each in row["measurements"].values()
    )
    assert capsys.readouterr().out.count("mean speed") == 2
    assert "forward and backward" in (tmp_path / "speed.svg").read_text()


def test_a_users_workloads_as_an_editor_saves_them(tmp_path, capsys):
    workloads = [
        {"name": "packed", "lens_q": [5, 9], "lens_kv": [1, 30], "heads": 2, "dim": 8, "backward": False},
        {"seq_q": 1, "seq_kv": 9, "batch": 2, "key_lens": [9, 1], "heads": 2, "dim": 8, "sinks": True, "softcap": 3},
    ]
    (tmp_path / "mine.json").write_text(json.dumps(workloads), "utf-8-sig")
    main(["bench", "--device", "cpu", "--file", str(tmp_path / "mine.json"), "-c", "unattn:math", "sdpa", *BRIEFLY])
    progress = capsys.readouterr().err
    assert "packed fwd" in progress and "packed train" not in progress and "FAILED" not in progress
    assert "workload-2 train: unattn:math" in progress and "sdpa skipped (has no softcap or sinks)" in progress


def test_a_wrong_result_gets_no_time_and_fails_the_command(capsys):
    class Zeros(Double):
        def forward(self, problem, inputs):
            out, *rest = super().forward(problem, inputs)
            return torch.zeros_like(out), *rest

    with built_in([Zeros(features=FEATURES), Math()]), pytest.raises(SystemExit, match="1"):
        main(["bench", *SHAPE, "-p", "fwd", *BRIEFLY])
    assert "unattn FAILED (WrongResult: out has a relative error of 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, message",
    [
        (["--device", "cpu"], "take hours on a CPU"),
        (["--device", "cpu", "--seq", "8"], "needs heads, dim"),
        (["--device", "cpu", "-w", "lama"], "matches none of"),
        (["--device", "cpu", "--file", "absent.json"], "absent.json: [Errno 2]"),
        (["--device", "cpu", "--file", __file__], "test_bench.py: Extra data: line 1"),
        ([*SHAPE, "-w", "flux"], "not both"),
        ([*SHAPE, "--heads-kv", "3"], "heads_kv must divide 2"),
        ([*SHAPE, "--batch", "0"], "batch must be at least 1"),
        ([*SHAPE, "--lens", "3", "4"], "packed lengths imply"),
        ([*SHAPE, "--window", "-2", "0"], "window must be"),
        ([*SHAPE, "-c", "unattn:abacus"], "--contenders must be among"),
        ([*SHAPE, "-c", "fa3"], "needs a GPU"),
        ([*SHAPE, "--rounds", "0"], "--rounds must be at least 1"),
        ([*SHAPE, "--json", "absent/times.json"], "a file that can be written"),
        ([*SHAPE, "-c", "unattn:hopper"], "not usable here"),
        (["--device", "cpu", "-w", "decode-*", "-p", "train"], "none of these workloads has a backward"),
        (["--device", "cpu", "--file", str(STANDARD_FILE), "--json", str(STANDARD_FILE)], "would overwrite"),
        ([*SHAPE, "--chart", "speed.doc"], "must end in"),
        ([*SHAPE, "--chart", "speed.svg", "-c", "unattn"], "needs both"),
    ],
)
def test_a_bad_option_is_named_before_anything_runs(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *options])
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_a_patch_cannot_pass_our_stand_ins_off_as_peers(capsys):
    with unattn.patch():
        with pytest.raises(SystemExit, match="2"):
            main(["bench", *SHAPE, *BRIEFLY])
        assert "own stand-ins" in capsys.readouterr().err
        main(["bench", *SHAPE, *BRIEFLY, "-c", "unattn"])
    assert "[1/1]" in capsys.readouterr().err


def test_workloads_are_checked():
    assert len(load_workloads()) == 22
    for entry, message in (
        ({"head": 2}, "the fields are"),
        ({"heads": "2"}, "heads must be"),
        ({"key_lens": [9]}, "fit"),
    ):
        with pytest.raises(ValueError, match=message):
            read_workload({"name": "mine", "seq_q": 8, "heads": 2, "dim": 8} | entry)


def test_tune_saves_each_pass_and_says_where(file, tmp_path, capsys):
    main(["tune", *SHAPE])
    kinds = json.loads(file.read_text())["machines"][0]["calls"]
    assert [kind.split()[-1] for kind in kinds] == ["inference", "training"]
    assert f"The results are in {file}.\n" in capsys.readouterr().out
    main(["tune", *SHAPE, "-p", "fwd", "-o", str(tmp_path / "other.json")])
    assert "Set UNATTN_TUNING_FILE" in capsys.readouterr().out and (tmp_path / "other.json").exists()


def test_tune_fails_on_a_file_that_it_must_leave_alone(file, capsys):
    file.parent.mkdir(), file.write_text("notes")
    with pytest.raises(SystemExit, match="1"), pytest.warns(UserWarning, match="cannot be read"):
        main(["tune", *SHAPE])
    assert file.read_text() == "notes" and "Nothing more was saved" in capsys.readouterr().out
