"""Runs an append, and holds its torch.library op. A repeated call is found by its metadata and skips the checks."""

import collections
import warnings
from typing import Any

import torch
from torch import Tensor

from unattn import _torch
from unattn.device import allocate_contiguous
from unattn.errors import is_out_of_memory
from unattn.kernels.append import TENSORS, Append, append_in_torch
from unattn.kernels.triton.utility import runs_on
from unattn.ops.append_checks import check_host_values, validate
from unattn.ops.lengths import to_device
from unattn.ops.library import define

_CAPACITY = 256
_INDICES = ("lens", "offsets", "page_table")
_SCHEMA = (
    "(Tensor(a!) key_cache, Tensor(b!)? value_cache, Tensor key, Tensor? value, Tensor? query, Tensor lens, "
    "Tensor? offsets, Tensor? page_table, Tensor? cos, Tensor? sin, Tensor? k_descale, Tensor? v_descale, "
    "float k_factor, float v_factor, bool interleaved, int rotary_offset) -> Tensor"
)


class _Form:
    """How to run the valid calls that have this one's metadata."""

    def __init__(self, call: Append) -> None:
        validate(call)
        given = {index: x for index, x in enumerate(call[:TENSORS]) if isinstance(x, Tensor)}
        indices = {name: x for name in _INDICES if (x := getattr(call, name)) is not None}
        self.checks: list[tuple[int, Any]] = [(index, _torch.metadata_check(x)) for index, x in given.items()]
        self.device, self.launch = call.key.device, None
        self.has_host_values = any(x.is_cpu for x in indices.values())
        self.converted = [name for name, x in indices.items() if x.device != self.device or x.itemsize < 4]
        is_lazy = any(x.is_neg() or _torch.is_zero_tensor(x) for x in given.values())
        has_work = call.key.numel() > 0 and call.room > 0 and len(call.lens) > 0
        self.uses_kernel = runs_on(self.device) and has_work and not is_lazy

    def run(self, call: Append) -> Tensor | None:
        if self.has_host_values:
            check_host_values(call)
        if self.converted:
            call = call._replace(**{name: to_device(getattr(call, name), self.device) for name in self.converted})  # type: ignore[arg-type]
        if self.uses_kernel:
            query = call.query if call.rotates_query else None
            rotated = None if query is None else allocate_contiguous(self.device, query.shape, query.dtype)
            if self._try_kernel(call, rotated):
                return rotated
        with torch.no_grad():
            return append_in_torch(call)

    def _try_kernel(self, call: Append, rotated: Tensor | None) -> bool:
        if self.device.index is not None and self.device.index != _torch.current_gpu():
            with torch.cuda.device(self.device):  # Triton loads and launches on the current one
                return self._try_kernel(call, rotated)
        try:
            self.launch = self.launch or _bind(call)
            self.launch.run(call, rotated)
        except Exception as error:  # Triton may be absent, or find no C compiler
            if is_out_of_memory(error):
                raise
            self.uses_kernel = False
            if not isinstance(error, ImportError):
                warnings.warn(f"unattn does without its append kernel, and is slower for it: {error!r}", stacklevel=2)
            return False
        torch.autograd.graph.increment_version(call[:1] if call.value_cache is None else call[:2])  # type: ignore[arg-type]
        return True


_forms: collections.OrderedDict[tuple[Any, ...], _Form] = collections.OrderedDict()


def run_append(call: Append) -> Tensor | None:
    """Returns the rotated query, if there is one to rotate."""
    key_cache, value_cache, key = call[:3]
    if value_cache is not None and value_cache.data_ptr() == key_cache.data_ptr() and key_cache.numel():
        raise ValueError("value_cache must not overlap key_cache; for MLA, give None for value_cache and value")
    # A form's checks see the rest.
    name = (key_cache.shape, key.shape, key.stride(), key.dtype, call.interleaved, call.rotary_offset, *map(type, call))
    form = _forms.get(name)
    if form is None or not all([is_alike(call[index]) for index, is_alike in form.checks]):
        form = _forms[name] = _Form(call)
        if len(_forms) > _CAPACITY:
            _forms.popitem(last=False)
    return form.run(call)


def _bind(call: Append) -> Any:
    from unattn.kernels.triton.append import AppendLaunch

    return AppendLaunch(call)


def _run_op(*arguments: Any) -> Tensor:
    call = Append(*arguments)
    rotated = run_append(call)
    return call.key.new_empty(0) if rotated is None else rotated


def _fake(*arguments: Any) -> Tensor:
    call = Append(*arguments)
    return call.query.new_empty(call.query.shape) if call.rotates_query else call.key.new_empty(0)  # type: ignore[union-attr]


define("append_kv", _SCHEMA, _run_op, _fake)
