"""The manual's shell commands, in blocks and in the text, pass the real parsers. Most need a GPU to go further."""

import argparse
import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch

from tests.docs.test_docs import PAGES, ROOT
from tests.harness.targets import Target
from unattn.backends import BUILT_IN
from unattn.bench.contenders import PEERS
from unattn.cli import main, options

# Whatever precedes the program is a variable, a wrapper or a path.
COMMAND = re.compile(r"(?:^|[ /])((?:unattn \w|pytest\b|python -m benchmarks|python \S+\.py).*)")


def commands_of(program):
    found = set()
    for text in (page.read_text() for page in PAGES):
        blocks = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text)).replace("\\\n", "")
        spans = re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", text))
        found |= {*re.split(r"\n|&&", blocks), *(span.replace("\n", " ") for span in spans)}
    commands = sorted({match[1].strip() for match in map(COMMAND.search, found) if match})
    commands = [command for command in commands if command.startswith(program)]
    assert commands, program
    return commands


def words_of(command):
    """With a{b,c} expanded, a synopsis's [optional parts] given, and no redirection."""
    command = re.sub(r"(\S*)\{(\S*)\}", lambda m: " ".join(m[1] + each for each in m[2].split(",")), command)
    return shlex.split(re.sub(r"[\[\]]| > \S+", "", command), comments=True)


class Parsed(Exception):
    pass


@pytest.fixture
def parse(monkeypatch):
    """Runs a module as a program until it has parsed its arguments, and returns them."""
    parse_args = argparse.ArgumentParser.parse_args

    def stop(*args):
        raise Parsed(parse_args(*args))

    def run(module, *words):
        monkeypatch.setattr(sys, "argv", [module, *words])
        with pytest.raises(Parsed) as raised:
            runpy.run_path(str(ROOT / f"{module.replace('.', '/')}.py"), run_name="__main__")
        return raised.value.args[0]

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    return run


@pytest.mark.parametrize("command", commands_of("unattn info"))
def test_a_cheap_command_runs(command, capsys):
    main(words_of(command)[1:])
    assert "math" in capsys.readouterr().out


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with the workload files that the manual has its reader make."""
    folder = tmp_path_factory.mktemp("saved")
    (example,) = re.findall(r"(?ms)^```json\n(\[.*?)^```", (ROOT / "docs" / "tuning.md").read_text())
    (folder / "mine.json").write_text(example)
    (draw,) = commands_of("python -m benchmarks.rules draw")
    (folder / draw.split()[-1]).write_bytes(subprocess.check_output([sys.executable, *words_of(draw)[1:]], cwd=ROOT))
    return folder


@pytest.mark.parametrize("command", commands_of("unattn"))
def test_an_unattn_command_names_real_workloads_and_contenders(command, parse, saved):
    arguments = parse("unattn.__main__", *words_of(command)[1:])
    known = {"unattn", *PEERS, *(f"unattn:{backend.name}" for backend in BUILT_IN)}
    assert set(getattr(arguments, "contenders", None) or ()) <= known
    if arguments.command not in ("bench", "tune"):
        return
    if arguments.file:
        arguments.file = (saved if (saved / arguments.file).exists() else ROOT) / arguments.file
    assert options.read_workloads(arguments, torch.device("cuda"))


@pytest.mark.parametrize("command", commands_of("python"))
def test_a_script_takes_its_arguments(command, parse):
    _, first, *rest = words_of(command)
    if first == "-m":
        try:
            assert isinstance(parse(*rest), argparse.Namespace)
        except ModuleNotFoundError as error:
            if error.name not in ("transformers", "diffusers", "psutil"):
                raise
            pytest.skip(f"needs {error.name}")
    else:
        assert (ROOT / first).is_file()


@pytest.mark.parametrize("command", commands_of("pytest"))
def test_a_pytest_command_names_real_files_options_and_backends(command, pytestconfig):
    arguments = pytestconfig._parser.parse(words_of(command)[1:])
    plugins = [f"{name.replace('.', '/')}.py" for name in arguments.plugins]
    assert [path for path in arguments.file_or_dir + plugins if not (ROOT / path).exists()] == []
    known = {name for kernel in BUILT_IN for name in (kernel.name, str(Target(kernel.name, kernel)))}
    assert set(arguments.backend or ()) <= {*known, "auto", "plain"}  # the last is the manual's own example
