"""Importing, settings read at start-up, entry points, the command, and the direction of imports."""

import ast
import graphlib
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

import unattn
from unattn.cli import main

PACKAGE = pathlib.Path(unattn.__file__).parent
# Lowest first. A level may import itself and those before it.
LEVELS = [
    {"_torch", "env", "errors", "arguments", "problem", "device", "files", "layouts", "tokens", "rounding", "timing"}
    | {"architectures", "mods", "overlap", "shadowing", "version"},
    {"kernels"},
    {"backends"},
    {"dispatch"},
    {"ops"},
    {"fp8"},
    {"frontend"},
    {"bench", "compat", "integrations", "distributed"},
    {"cli"},
    {"__init__", "__main__"},
]
VENDORS = ("triton", "flash_attn", "flash_attn_3", "natten", "cudnn", "aiter", "transformers", "diffusers")

START_UP = """
import json, sys, warnings, torch
before = set(sys.modules)
import unattn
report = {"imported": sorted(set(sys.modules) - before), "cuda": torch.cuda.is_initialized()}
x = torch.ones(1, 2, 1, 8)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    report["named"] = unattn.explain(x, x, x).backend
with unattn.use_backend("auto"):
    report["auto"] = unattn.explain(x, x, x).backend
    report["out"] = unattn.attention(x, x, x, backend="sdpa").sum().item()
report["warnings"] = [str(warning.message) for warning in caught]
report["supported"] = unattn.supported_backends()
print(json.dumps(report))
"""
PLUGIN = """
import torch, unattn
class Plugin(unattn.Backend):
    name, dtypes = "plugin", [torch.float32]
    def forward(self, problem, inputs): ...
"""


def python(*args, path=(), **environment):
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*path, PACKAGE.parent]))
    done = subprocess.run([sys.executable, *args], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def start_up(tmp_path_factory):
    """What a new process reports, with a good plugin, a broken one, and a Triton that fails to import."""
    site = tmp_path_factory.mktemp("site")
    files = {
        "plugin.py": PLUGIN,
        "broken.py": "raise SystemExit('no driver')",
        "triton/__init__.py": "raise ImportError('wrong ABI')",
        "plugin-1.0.dist-info/METADATA": "Name: plugin\nVersion: 1.0\n",
        "plugin-1.0.dist-info/entry_points.txt": "[unattn.backends]\nbroken = broken:Kernel\nplugin = plugin:Plugin\n",
    }
    for name, text in files.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    return json.loads(python("-c", START_UP, path=[site], UNATTN_BACKEND="math"))


def test_a_new_process(start_up):
    heavy = [name for name in start_up["imported"] if name.startswith((*VENDORS, "torch._dynamo", "plugin"))]
    assert heavy == [] and not start_up["cuda"]
    assert not {f"unattn.compat.{name}" for name in unattn.compat.__all__} & set(start_up["imported"])
    assert (start_up["named"], start_up["auto"], start_up["out"]) == ("math", "plugin", 16)
    assert "triton" not in start_up["supported"]
    assert [text for text in start_up["warnings"] if "'broken'" in text and "no driver" in text]


def test_the_public_names():
    assert all(hasattr(unattn, name) for name in unattn.__all__)
    assert all(getattr(unattn, name).__doc__ for name in unattn.__all__)
    assert all(getattr(unattn.compat, name).__doc__ for name in unattn.compat.__all__)


def level_of(name):
    return next(index for index, names in enumerate(LEVELS) if name in names)


def imports_of(path):
    imported = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in imported if name.startswith("unattn.")]


def test_imports_flow_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = level_of(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        assert [name for name in imports_of(path) if level_of(name.split(".")[1]) > own] == [], path


def test_no_modules_import_each_other():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # raises CycleError, which names the cycle
    assert order.index("unattn.problem") < order.index("unattn.frontend.attention")


@pytest.mark.parametrize(
    "home, pattern",
    [
        ("_torch.py", r"torch(\.\w+)*\._(?!_)|from torch[\w.]* import _|forward_ad\._"),
        ("env.py", r"environ\.get|getenv|environ\[.*\](?! =)"),
    ],
)
def test_private_torch_symbols_and_environment_variables_each_have_one_home(home, pattern):
    assert [path.name for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())] == [home]


def test_info_lists_every_backend_and_why_it_is_unusable(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    main(["info", "--device", "cpu"])
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert rows["device:"] == "device: cpu"
    assert "usable" in rows["math"] and "runs on cuda devices, not cpu" in rows["cudnn"]


@pytest.mark.parametrize("argv", [[], ["dance"], ["info", "--device", "abacus"], ["info", "--device", "cuda:99"]])
def test_a_bad_command_line_gets_the_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "usage: unattn" in capsys.readouterr().err


def test_python_dash_m():
    assert "device: " in python("-m", "unattn", "info")
