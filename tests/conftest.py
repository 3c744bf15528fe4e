"""Options, and the parameters that depend on them."""

import collections
import getpass
import importlib
import os
import pathlib
import random
import tempfile
from importlib.util import find_spec

import filelock
import pytest
import torch

from tests.harness.targets import DEVICE, ON_GPU, restart, targets
from unattn.dispatch.checks.first_use import FirstUse

LARGE_AT_ONCE, FEW_CASES = 3, 4
SLOW_FOLDERS = ("tests/distributed/", "tests/integrations/", "tests/kernels/")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="test only this backend or kernel (repeatable)")
    parser.addoption("--require-packages", action="store_true", help="fail where a missing package would skip tests")
    parser.addoption("--download", action="store_true", help="run the tests that fetch models and their code")
    parser.addoption("--sample-slow", action="store_true", help="run a fixed third of a slow test's many cases")
    parser.addoption("--sweep", type=int, default=40, help="how many random cases to run on each backend")
    parser.addoption("--sweep-from", type=int, default=0, help="the number of the first random case")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "download: fetches a model or its code, so runs only with --download")
    config.addinivalue_line("markers", "slow: left out of the README's quick run")
    config.addinivalue_line("markers", "torchscript: calls torch.jit.trace or torch.jit.script")
    config.addinivalue_line("markers", "unsampled: --sample-slow keeps all its cases")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # or the models' convolutions would magnify the last bits
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool of its own
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["UNATTN_TUNING_FILE"] = os.path.join(folder.name, "tuning.json")  # not the developer's own
    pathlib.Path(os.environ["UNATTN_TUNING_FILE"]).touch()
    if config.getoption("require_packages") and "PYTEST_XDIST_WORKER" not in os.environ:
        _require_packages()
    names = config.getoption("backend") or []
    if unknown := [name for name in names if not targets([name])]:
        raise pytest.UsageError(f"--backend must be one of {list(map(str, targets()))} on {DEVICE}, got {unknown}")


def _require_packages():
    if missing := [
        name
        for name in ("triton", "transformers", "diffusers", "natten", "onnxruntime", "onnxscript")
        if not find_spec(name)
    ]:
        raise pytest.UsageError(f"--require-packages: {missing} must be installed")
    importlib.import_module("unattn.kernels.cuda.compiler").nvrtc_version()


def pytest_generate_tests(metafunc):
    """Runs a test that takes `target`, or `backend`, once for each kernel. Others parametrise `target` themselves."""
    if metafunc.definition.get_closest_marker("gpu") and not ON_GPU:
        return
    if "target" in metafunc.fixturenames and not hasattr(metafunc.module, "pytest_generate_tests"):
        metafunc.parametrize("target", targets(metafunc.config.getoption("backend")), ids=str)


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    for item in items:
        downloads = item.get_closest_marker("download")
        if downloads or item.nodeid.startswith(SLOW_FOLDERS):
            item.add_marker(pytest.mark.slow)
        if downloads and not config.getoption("download"):
            item.add_marker(pytest.mark.skip(reason="needs --download"))
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "trace"):
            item.add_marker(pytest.mark.skip(reason="this torch has no TorchScript"))
    if config.getoption("sample_slow"):
        _sample_slow(config, items)


def _sample_slow(config, items):
    cases_of_test, dropped = collections.defaultdict(list), set()
    for item in items:
        if item.nodeid.startswith(SLOW_FOLDERS) and not any(map(item.get_closest_marker, ("download", "unsampled"))):
            cases_of_test[item.nodeid.partition("[")[0]].append(item)
    for test, cases in cases_of_test.items():
        if len(cases) > FEW_CASES:
            dropped.update(random.Random(test).sample(cases, 2 * len(cases) // 3))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def backend(target):
    """The name to pass to `attention`, which means the target's kernel alone."""
    with target.alone():
        yield target.name


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The default tuning file, which does not exist yet."""
    path = tmp_path / "shared" / "tuning.json"
    monkeypatch.setenv("UNATTN_TUNING_FILE", str(path))
    restart()
    yield path
    restart()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache directory."""
    monkeypatch.setenv("UNATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def unchecked(monkeypatch):
    """No first-use check, which on a GPU would call a double too."""
    monkeypatch.setattr(FirstUse, "objection", lambda *_: None)


@pytest.fixture
def room():
    """Waits until few other workers run a test that takes several GB of the GPU."""
    if torch.cuda.get_device_properties(DEVICE).total_memory < 15e9:
        pytest.skip("needs a GPU with 16 GB")
    slot = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % LARGE_AT_ONCE
    with filelock.FileLock(os.path.join(tempfile.gettempdir(), f"unattn-tests-{getpass.getuser()}-{slot}.lock")):
        yield
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _verdicts_of_its_own(request):
    """Two doubles of one name may differ. On a GPU, the other tests share the kernels that they compile."""
    if not ON_GPU or "machine" in request.fixturenames:
        request.getfixturevalue("cache")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leave_room_for_other_workers():
    yield
    if ON_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
