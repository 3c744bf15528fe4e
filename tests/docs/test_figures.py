"""The published speeds follow from the stored results. The runs that are made up here only test that arithmetic."""

import dataclasses
import shutil

import pytest

from benchmarks import publish
from unattn.bench.report import Measurement, Row


def test_the_readme_and_the_manual_agree_with_the_results():
    stale = [path.name for path, text in publish.updated_pages(publish.ROOT).items() if path.read_text() != text]
    assert not stale, "run python -m benchmarks.publish"
    if run := publish.stored_runs(publish.ROOT).get("standard"):
        assert run["commit"] in (publish.ROOT / publish.CHART).read_text()


def run_of(*rows, device="NVIDIA H100 (sm90)"):
    def row(workload, which, *times):
        measurements = dict(zip(("unattn", "fa3", "sdpa"), map(Measurement, times), strict=True))
        return dataclasses.asdict(Row(workload, which, measurements))

    return {"device": device, "torch": "2.11.0", "dtype": "bfloat16", "rows": [row(*each) for each in rows]}


def test_new_runs_rewrite_their_groups_and_the_summary(tmp_path):
    (tmp_path / "docs").mkdir()
    for path in (publish.PAGE, publish.README):
        shutil.copy(publish.ROOT / path, tmp_path / path)
    first = run_of(("flux", "fwd", 100, 400, 800), ("swin", "train", 10, None, 30))
    second = run_of(("llama-8k", "fwd", 200, 300, 100), ("flux", "train", 100, 150, None))
    publish.publish(tmp_path, publish.split_into_groups([first, second], "abc1234"))

    page, readme = (tmp_path / publish.PAGE).read_text(), (tmp_path / publish.README).read_text()
    assert "| llama-8k | 200 | 300 | 100 | 0.50 |\n| flux | 100 | 400 | 800 | 4.00 |\n" in page
    assert "at commit abc1234. The run covered 3 of the group's 41 rows." in page
    assert "| H100 | FA3, SDPA | **1.41** (mean of 2) | **1.50** (mean of 1) | 1 of 3, " in readme
    assert "at worst 0.50 (llama-8k, forward) |" in readme
    assert "| H100 | SDPA |  | **3.00** (mean of 1) | none of 1 |" in readme
    assert set(publish.stored_runs(tmp_path)) == {"standard", "options"}
    assert "abc1234" in (tmp_path / publish.CHART).read_text()

    (tmp_path / publish.PAGE).write_text(page.replace("| 800 | 4.00 |", "| 800 | 4.10 |"))
    assert publish.updated_pages(tmp_path)[tmp_path / publish.PAGE] == page


@pytest.mark.parametrize(
    "other, message",
    [
        (run_of(("flux", "fwd", 1, 2, 3)), "in two runs"),
        (run_of(("bias", "fwd", 1, 2, 3), device="NVIDIA H200 (sm90)"), "differ in their device"),
        (run_of(("bias", "fwd", None, 2, 3)), r"no time for \['bias'\]"),
        (run_of(("mine", "fwd", 1, 2, 3)), "in none of the groups"),
    ],
)
def test_runs_that_would_mislead_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        publish.split_into_groups([run_of(("flux", "fwd", 1, 2, 3)), other], "abc1234")
