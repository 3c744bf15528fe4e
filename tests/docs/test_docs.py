"""The examples run, the links lead somewhere, and the generated pages are current."""

import copy
import pathlib
import re
import runpy

import pytest

from tests.docs import reference_page, support_table
from tests.harness.targets import built_in
from unattn.backends import BUILT_IN
from unattn.kernels.triton import tiling

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_of(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tiling, "TABLE", copy.deepcopy(tiling.TABLE))  # Triton's page shows how to edit it
    if page.stem == "triton":
        pytest.importorskip("triton", reason="needs Triton")
    names = {}
    with built_in(BUILT_IN[:]):
        for example in examples_of(page):
            exec(compile(example, page.name, "exec"), names)
    assert {"unattn", "check", "tiling"} & names.keys()


def test_the_quickstart_says_which_backend_ran(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"), run_name="__main__")
    assert re.search(r"(?m)^(?!math)\w+ +runs forward", capsys.readouterr().out)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / path if path else page
            assert linked.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("index", ["README.md", "mkdocs.yml"])
def test_every_page_is_listed(index):
    listed = re.findall(r"[\w-]+\.md", (ROOT / index).read_text())
    assert [page.name for page in PAGES[1:] if page.name not in listed] == []


@pytest.mark.parametrize("writer", [support_table, reference_page], ids=["support_table", "reference_page"])
def test_a_generated_page_is_current(writer):
    is_current = writer.PAGE.read_text() == writer.updated_page()
    assert is_current, f"run python -m {writer.__name__}"


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"(?m)^python3 .* -m pytest.*", (ROOT / "README.md").read_text())
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
