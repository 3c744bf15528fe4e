"""The report that `unattn check` and `unattn bench` write."""

import json
import platform

import pytest
import torch

from tests.api.test_bench import BRIEFLY, SHAPE
from tests.harness.doubles import Double
from tests.harness.targets import built_in
from unattn.backends.math import Math
from unattn.cli import check, main
from unattn.problem import FEATURES

CHECK = ["check", "--device", "cpu", "--backend"]


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_DTYPES", ())  # which leaves two float8 calls
    return tmp_path / "report.json"


def test_both_commands_fill_one_file(report):
    main([*CHECK, "math", "--report", str(report)])
    main(["bench", *SHAPE, *BRIEFLY, "--causal", "--report", str(report)])
    saved = json.loads(report.read_text())
    assert saved["machine"]["torch"] == torch.__version__ and "math" in saved["machine"]["backends"]
    (checked,), (forward, _) = saved["check"], saved["bench"]
    assert checked.startswith("math, float8_e4m3fn x 128: ok, out ")
    assert forward.startswith("1 x 24 over 24, 2/2 heads of 8/8, causal, float32, fwd: unattn[sdpa] ")

    report.write_text(json.dumps(saved | {"machine": saved["machine"] | {"torch": "2.9.0"}}))
    main([*CHECK, "math", "--report", str(report)])
    assert "bench" not in json.loads(report.read_text())


def test_failures_are_named_without_their_messages(report, tmp_path):
    secret = f"{tmp_path}/my project/kernel.so on {platform.node()}.example"

    class Broken(Double):
        def forward(self, problem, inputs):
            raise OSError(secret)

    (tmp_path / "mine.json").write_text(json.dumps([{"name": secret, "seq_q": 8, "heads": 2, "dim": 8}]))
    bench = ["bench", "--device", "cpu", "--file", str(tmp_path / "mine.json"), *BRIEFLY]
    with built_in([Broken(features=FEATURES), Math()]):
        for command in ([*CHECK, "double"], bench):
            with pytest.raises(SystemExit, match="1"):
                main([*command, "--report", str(report)])
    text = report.read_text()
    assert "crashed" in text and "raised OSError" in text and "unattn FAILED (OSError)" in text
    assert not any(part in text for part in (str(tmp_path), "my project", ".example")) and len(text) < 2000


@pytest.mark.parametrize("contents", ["notes", "[]", '{"kind": "other"}'])
def test_another_file_is_not_overwritten(report, contents, capsys):
    report.write_text(contents)
    for path, message in ((report, "is not a report"), (report.parent, "can be written")):
        with pytest.raises(SystemExit, match="2"):
            main([*CHECK, "math", "--report", str(path)])
        assert message in capsys.readouterr().err and report.read_text() == contents
