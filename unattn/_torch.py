"""Every private symbol of torch that unattn uses, so that a new release of torch has one file to be checked against."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C
_aten = torch.ops.aten

# The kernels behind SDPA, which unlike it return the LSE.
flash_forward, flash_backward = _aten._flash_attention_forward.default, _aten._flash_attention_backward.default
efficient_forward = _aten._efficient_attention_forward.default
efficient_backward = _aten._efficient_attention_backward.default
cudnn_forward = torch._scaled_dot_product_cudnn_attention
cudnn_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
cpu_forward = torch._scaled_dot_product_flash_attention_for_cpu
cpu_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default

sdpa = _C._nn.scaled_dot_product_attention  # torch's own, whatever has replaced it in torch.nn.functional

# Their public forms cost a microsecond or more on every call. Builds without a GPU lack the first two.
current_gpu: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
is_stream_capturing: Callable[[], bool] = _C._cuda_isCurrentStreamCapturing
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda  # (shape, strides, dtype)
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_flash_enabled: Callable[[], bool] = _C._get_flash_sdp_enabled
is_mem_efficient_enabled: Callable[[], bool] = _C._get_mem_efficient_sdp_enabled
is_cudnn_enabled: Callable[[], bool] = _C._get_cudnn_sdp_enabled

is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor  # it has no memory
share_storage: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
is_view: Callable[[Tensor], bool] = Tensor._is_view
float32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter  # (library, operation)
without_autocast = _C._DisableAutocast
below_autograd = _C._AutoDispatchBelowAutograd
not_compiled: Any = torch._disable_dynamo  # torch.compiler.disable would import all of Dynamo
spin_gpu: Callable[[int], None] = torch.cuda._sleep  # for that many cycles
assert_on_device: Callable[[Tensor, str], None] = torch._assert_async

OP_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)

_VMAP_LEVELS = 64
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_TRANSFORM_KEYS = (
    "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchGradWrapper", "FuncTorchVmapMode",
    "FuncTorchBatched", "ADInplaceOrView", "ZeroTensor",
)  # fmt: skip


def is_traced() -> bool:
    """Whether something is recording or transforming calls, and must see each as one op."""
    return (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or _C._is_tracing()
    )


def is_transformed() -> bool:
    """Whether the call is inside one of torch.func's transforms."""
    return _C._are_functorch_transforms_active()


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read its values from its memory."""
    is_wrapped = type(tensor) not in (Tensor, torch.nn.Parameter) or not _C._has_storage(tensor)
    return not (is_wrapped or tensor.is_neg() or is_zero_tensor(tensor))


def mapped_like(tensor: Tensor, others: Sequence[Tensor] | None) -> Tensor:
    """Under each vmap that maps one of `others`. An op's vmap rule is not called for an optional list alone."""
    for other in others or ():
        if _C._functorch.is_functorch_wrapped_tensor(other):
            tensor = tensor + other.new_zeros((), dtype=tensor.dtype)
    return tensor


def is_mapped_by_autograd(tensor: object) -> bool:
    """Whether it is under the older vmap, which `is_grads_batched=True` and `vectorize=True` use."""
    return isinstance(tensor, Tensor) and _C._functorch.is_legacy_batchedtensor(tensor)


@contextlib.contextmanager
def outside_autograds_vmap(arguments: Sequence[Any]) -> Iterator[tuple[int, Any, Any, Callable[[Tensor], Tensor]]]:
    """Of one such vmap: its size, the arguments' mapped axes, the arguments without it, and what maps a result."""

    def size_at(level: int, x: object) -> int:  # a tensor that lacks the level is expanded to the size that is given
        return len(torch._remove_batch_dim(x, level, 0, 0)) if is_mapped_by_autograd(x) else 0  # type: ignore[arg-type]

    sizes = ((level, size_at(level, x)) for level in range(1, _VMAP_LEVELS) for x in tree_leaves(arguments))
    level, size = next((each for each in sizes if each[1]), (1, 0))
    axes = tree_map(lambda x: 0 if size_at(level, x) else None, arguments)
    unmapped = tree_map(lambda x: torch._remove_batch_dim(x, level, size, 0) if size_at(level, x) else x, arguments)
    with _C._SetExcludeDispatchKeyGuard(_C._parse_dispatch_key("VmapMode"), True):  # it forbids a check's random inputs
        yield size, axes, unmapped, lambda x: torch._add_batch_dim(x, 0, level)


def script_as(function: Callable[..., Any], op: str) -> None:
    """Makes TorchScript compile a call of `function` to that op, and leave its source unread."""
    torch.jit._builtins._register_builtin(function, op)


def ragged_axis(jagged: Any) -> int:
    return jagged._ragged_idx


def known_bounds(jagged: Any) -> tuple[int | None, int | None]:
    """The shortest and longest of a nested tensor's lengths, where it has them without waiting for the GPU."""
    return jagged._maybe_min_seqlen, jagged._maybe_max_seqlen


def metadata_check(tensor: Tensor, any_sizes: bool = False) -> Callable[[Tensor], bool]:
    """Tells whether another tensor is like this one, in a fifth of the time that reading its attributes would take.

    It compares type, dtype, device, layout, requires_grad, lazy negation and the like, rank, sizes and strides.
    """
    sizes = [[None] * tensor.ndim] if any_sizes else None
    return _C._dynamo.guards.TensorGuards(tensor, dynamic_dims_sizes=sizes, dynamic_dims_strides=sizes).check


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` without the search for torch.func's wrappers, for calls that are known to have none."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def apply_in_op(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` for an op's autograd kernel, which torch.func runs once for each transform."""
    # From torch 2.14, even the plain `apply` of a Function hands the call to torch.func, unlike its base class's.
    methods = {name: each for name, each in vars(function).items() if isinstance(each, staticmethod)}
    single_level: Any = type(function.__name__, (_SingleLevelFunction,), methods)
    apply = plain_apply(function)

    def apply_at_this_level(*arguments: Any) -> Any:
        if not _C._are_functorch_transforms_active():
            return apply(*arguments)
        with enable_single_level_autograd_function():
            return single_level.apply(*arguments)

    return apply_at_this_level


def below_this_autograd() -> Callable[..., Any]:
    """Gives what calls an op past its autograd kernel. Outer transforms then see the grad modes that hold now."""
    modes = _C._are_functorch_transforms_active() and (torch.is_grad_enabled(), _C._is_fwd_grad_enabled())

    def call(op: Callable[..., Any], *arguments: Any) -> Any:
        with below_autograd():
            if not modes:
                return op(*arguments)
            with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
                return op(*arguments)

    return call


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def apart_from_caller() -> Iterator[None]:
    """Sets aside autograd, autocast, the default device, and whatever is tracing or faking tensors."""
    with (
        _disable_current_modes(),
        _C.DisableTorchFunction(),
        _C._DisableFuncTorch(),
        without_autocast(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def own_transforms() -> Iterator[None]:
    """Lets a kernel use torch.func, which a dispatch mode switches off for it, and which refuses saved-tensor hooks."""
    with contextlib.ExitStack() as restore:
        for key in map(_C._parse_dispatch_key, _TRANSFORM_KEYS):
            if _C._dispatch_tls_is_dispatch_key_excluded(key):
                restore.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        while hooks := _C._autograd._top_saved_tensors_default_hooks(True):
            _C._autograd._pop_saved_tensors_default_hooks()
            restore.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def is_in_custom_forward() -> bool:
    """Tells the forward of an autograd.Function from a no_grad block."""
    return not _C._is_fwd_grad_enabled()


def is_dynamo_watching() -> bool:
    """Whether it would try to compile the next function that is called, as after a graph break."""
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


def is_dynamo_propagating() -> bool:
    """Whether it is running one node of its graph on fake tensors, to learn the result's shape."""
    return torch._dynamo.utils.get_current_node() is not None


def running_flop_formulas() -> list[dict[Any, Any]]:
    """The table of each `FlopCounterMode` that is counting now."""
    if not _C._len_torch_dispatch_stack():
        return []
    modes = map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    counters = [getattr(mode, "counter", None) for mode in modes]
    return [counter.flop_registry for counter in counters if hasattr(counter, "flop_registry")]  # type: ignore[union-attr]


def group_named(name: str) -> Any:
    """The process group with that `group_name`. Raises RuntimeError if there is none."""
    return _C._distributed_c10d._resolve_process_group(name)


def op_defaults(op: Any) -> dict[str, Any]:
    """Each parameter of an op, with its default or None."""
    return {argument.name: argument.default_value for argument in op.default._schema.arguments}
