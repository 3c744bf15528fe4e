"""Makes dispatch take the CPU for a GPU, with doubles installed where the real probes will find them."""

import contextlib
import importlib.machinery
import importlib.metadata
import pathlib
import sys
import tempfile
import types

import pytest
import torch

from tests.harness import targets
from tests.vendors import cute_double, flash_doubles, natten_double
from tests.vendors.cudnn_double import cudnn_module
from unattn.backends import BUILT_IN
from unattn.backends.math import Math
from unattn.backends.sdpa import flash
from unattn.backends.vendors import aiter, base, cudnn_graph, flash2, flash4, flash4_masks, natten
from unattn.device import Device
from unattn.dispatch import explanation, plan, registry

GPUS = {
    "A100": Device("cuda", "nvidia", "sm80", "A100", 108),
    "L40": Device("cuda", "nvidia", "sm89", "L40", 142),
    "H100": Device("cuda", "nvidia", "sm90", "H100", 132),
    "B200": Device("cuda", "nvidia", "sm100", "B200", 148),
    "RTX 5090": Device("cuda", "nvidia", "sm120", "RTX 5090", 170),
    "MI300X": Device("cuda", "amd", "gfx942", "MI300X", 304),
    "MI355X": Device("cuda", "amd", "gfx950", "MI355X", 256),
}
_SHIPPED = BUILT_IN[:]
_CACHES = (
    registry.why_unusable, base._try_once, flash2._interface, flash4._interface, aiter._mha, natten._natten,
    cudnn_graph._cudnn, cudnn_graph._handle, cudnn_graph._graph, cudnn_graph._first_size,
    flash._pads_packed_lse, flash4_masks._translate,
)  # fmt: skip


class Machine:
    def __init__(self, device, patch, stack):
        self.device, self._patch, self._stack = device, patch, stack
        self.site = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch.syspath_prepend(self.site)

    def use(self, *kinds):
        """Makes fresh instances of these classes, then `math`, the built-in backends."""
        backends = [kind() for kind in kinds]
        self._stack.enter_context(targets.built_in([*backends, Math()]))
        return backends[0]

    def use_named(self, *names):
        return self.use(*(type(backend) for backend in _SHIPPED if backend.name in names))

    def add_module(self, name, **contents):
        parent = name.rpartition(".")[0]
        if parent and parent not in sys.modules:
            self.add_module(parent)
        module = types.ModuleType(name)
        vars(module).update(contents, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))
        self._patch.setitem(sys.modules, name, module)

    def add_distribution(self, name, version):
        folder = self.site / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        importlib.metadata.MetadataPathFinder().invalidate_caches()

    def flash2(self, version="2.8.3.post2", **quirks):
        double = flash_doubles.Flash2Style(self.device.vendor == "amd", **quirks)
        self.add_module("flash_attn", __version__=version)
        self.add_module("flash_attn.flash_attn_interface", **double.functions(f"flash-attn {version}", True))
        return double

    def flash3(self, **quirks):
        double = flash_doubles.Flash3(**quirks)
        self.add_module("flash_attn_3._C")
        self._patch.setattr(torch.ops, "flash_attn_3", double.ops())
        return double

    def flash4(self, version="4.0.0b43"):
        double = flash_doubles.Flash4()
        self.add_distribution("flash-attn-4", version)
        self.add_module("flash_attn.cute.interface", **double.functions())
        self.add_module("flash_attn.cute.utils", scalar_to_ssa=lambda value, _: [value])
        self.add_module("cutlass", **cute_double.cutlass_module())
        self.add_module("unattn.kernels.triton.block_lists", list_blocks=cute_double.list_blocks)
        return double

    def aiter(self, version="0.1.99", **quirks):
        double = flash_doubles.Aiter(**quirks)
        self.add_distribution("amd-aiter", version)
        self.add_module("aiter", flash_attn_func=None)
        self.add_module("aiter.ops.mha", **double.functions(flash_doubles.AITER_VERSIONS[version]))
        return double

    def natten(self):
        pytest.importorskip("natten", reason="needs NATTEN's Python code: pip install --no-build-isolation natten")
        return natten_double.install(self._patch, self.device.capability)

    def cudnn(self):
        plans = []
        self.add_distribution("nvidia-cudnn-frontend", "1.18.0")
        self.add_module("cudnn", **cudnn_module(plans))
        self._patch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        self._patch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=0))
        return plans

    def sdpa(self, **quirks):
        double = flash_doubles.TorchFlash(self.device.vendor == "amd", **quirks)
        double.register(self._stack.enter_context(torch.library._scoped_library("aten", "IMPL")))
        self._patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        return double


@contextlib.contextmanager
def pretend(gpu):
    if targets.ON_GPU:
        pytest.skip("stands in for a GPU")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for module in (plan, explanation, registry, targets):
            patch.setattr(module, "describe_device", lambda _=None: GPUS[gpu])
        patch.setattr(torch.backends.cudnn, "version", lambda: None)  # a CUDA build's would make torch's op usable
        for cache in _CACHES:
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        yield Machine(GPUS[gpu], patch, stack)
