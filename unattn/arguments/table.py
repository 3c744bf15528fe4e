"""One declaration for each argument of `attention`.

From these follow the features that backends name, the options and tensors of the ops, the key of the call cache, the
sample calls that check a kernel, and what context parallelism takes. tests/api/test_arguments.py ties them together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from unattn.arguments import scalars
from unattn.arguments.scalars import UNBOUNDED


class Options(NamedTuple):
    """A call's arguments other than tensors, in types that an op's schema can carry.

    Saved programs hold these by position, so a new field goes last, with a default. One that `Problem` has too is
    passed on to it.
    """

    scale: float | None
    left: int
    right: int
    alignment: str  # "top_left", "bottom_right", "dont_care", "unnamed", or "equal" where the sides share their lengths
    softcap: float
    dropout_p: float
    max_seqlen_q: int | None
    max_seqlen_kv: int | None
    return_lse: bool
    return_max_logit: bool
    backward: bool
    mask_grad: bool
    deterministic: bool
    compiled: bool
    backend: str
    backend_kwargs: str  # Python's text for a tuple of pairs, or empty
    switched_off: str  # those of torch's enable_*_sdp flags that are False, separated by spaces
    neighborhood: tuple[int, ...] = ()  # the fields of each Axis, end to end
    tape: str = ""  # the score and mask functions, as mods/trace.py records them
    block_shape: tuple[int, ...] = ()  # the rows and columns of a block_mask's blocks, then a BlockMask's lengths
    capture_grads: int = 0  # a bit for each captured tensor that gets a gradient
    shared_prefix: int | None = None
    batch_invariant: bool = False


class Feature(NamedTuple):
    """Something that a call may ask beyond plain dense attention. A backend names each one that it takes."""

    name: str
    words: str  # for a refusal
    is_used: Callable[[Any], object]  # by a Problem
    sample: dict[str, Any]  # what a sample call changes in order to use it; see dispatch/checks/samples.py
    is_for_backward: bool = False  # it asks nothing of the forward pass
    is_for_forward: bool = False  # it asks nothing of the backward pass


class Field(NamedTuple):
    """A tensor of `Inputs`, or its tuple of them."""

    name: str
    # A letter for each axis: b batch, n sequences, t tokens, h query heads, g KV heads, q and k positions, d other.
    axes: str
    is_differentiable: bool = False


class Argument(NamedTuple):
    name: str
    read: Callable[[str, Any], Any] | None = None  # checks a scalar, and gives the option of its name or of `option`
    option: str = ""
    fields: tuple[Field, ...] = ()
    features: tuple[Feature, ...] = ()
    unsharded: str | None = "it has no sharded form"  # why context parallelism refuses it, or None if it takes it


def _form(name: str, words: str) -> Feature:
    sample = {"kv_form": name} if name == "paged" else {"q_form": name, "kv_form": name}
    return Feature(name, words, lambda problem: name in (problem.q.form, problem.kv.form), sample)


def _alignment(name: str, words: str, bottom_right: bool) -> Feature:
    def is_used(problem: Any) -> bool:
        matters = problem.left != UNBOUNDED or problem.right != UNBOUNDED or problem.alibi
        return matters and not problem.equal_lengths and problem.bottom_right == bottom_right

    return Feature(name, words, is_used, {"right": 0, "equal_lengths": False, "bottom_right": bottom_right})


def _is_windowed(problem: Any) -> bool:
    return problem.left != UNBOUNDED or problem.right > 0


_GLOBAL_LENGTHS = "give the global lengths as seqlens, or as seqlens_Q and seqlens_KV"
_CAPTURES = Field("captures", "", True)

# A new one goes last, because the ops take new arguments in this order.
# fmt: off
ARGUMENTS = (
    Argument("query", fields=(Field("query", "bthd", True),), unsharded=None),
    Argument("key", fields=(Field("key", "btgd", True),), unsharded=None, features=(
        Feature("gqa", "fewer KV heads than query heads", lambda p: p.heads != p.heads_kv, {"heads_kv": 2}),
        Feature("fp8", "float8 inputs", lambda p: p.key_dtype.itemsize == 1, {"is_float8": True}),
    )),
    Argument("value", fields=(Field("value", "btgd", True),), unsharded=None, features=(
        Feature("dim_v", "a value head dim that differs from the query's", lambda p: p.dim != p.dim_v, {"dim_v": 32}),
    )),
    Argument("is_causal", scalars.read_flag, unsharded=None, features=(
        Feature("causal", "is_causal", lambda p: p.is_causal, {"right": 0}),
    )),
    Argument("causal_type", scalars.read_alignment, "alignment", unsharded=None, features=(
        _alignment("top_left", "top-left alignment of unequal lengths", False),
        _alignment("bottom_right", "bottom-right alignment of unequal lengths", True),
    )),
    Argument("seqlens_Q", fields=(Field("q_lens", "n"),), unsharded=None, features=(
        _form("padded", "padded sequences"),
        _form("gapped", "packed sequences with gaps"),
    )),
    Argument("seqlens_KV", fields=(Field("kv_lens", "n"),), unsharded=None),
    Argument("return_lse", scalars.read_flag, unsharded=None, features=(
        Feature("lse_grad", "the gradient of the LSE", lambda p: p.lse_grad, {"lse_grad": True}, True),
    )),
    Argument("backend", scalars.read_backend, unsharded=None),
    Argument("scale", scalars.read_scale, unsharded=None, features=(
        Feature("nonpositive_scale", "a zero or negative scale", lambda p: p.scale <= 0, {"scale": -0.1}),
    )),
    Argument("layout", scalars.read_layout, unsharded=None),
    Argument("cumulative_seqlen_Q", fields=(Field("q_offsets", "n"),), unsharded=_GLOBAL_LENGTHS, features=(
        _form("packed", "packed sequences"),
    )),
    Argument("cumulative_seqlen_KV", fields=(Field("kv_offsets", "n"),), unsharded=_GLOBAL_LENGTHS),
    Argument("max_seqlen_Q", scalars.read_bound, "max_seqlen_q", unsharded=_GLOBAL_LENGTHS),
    Argument("max_seqlen_KV", scalars.read_bound, "max_seqlen_kv", unsharded=_GLOBAL_LENGTHS),
    Argument("page_table", fields=(Field("page_table", "nd"),), unsharded="a paged cache cannot be sharded by position",
        features=(_form("paged", "a paged cache"),),
    ),
    Argument("window_size", scalars.read_window, unsharded=None, features=(
        Feature("window", "window_size", _is_windowed, {"left": 40, "right": 9}),
    )),
    Argument("attn_mask", fields=(Field("mask", "nhqk", True),), unsharded=None, features=(
        Feature("mask", "attn_mask", lambda p: p.mask is not None, {"mask": "bool"}),
        Feature("mask_grad", "the gradient of attn_mask", lambda p: p.mask_grad, {"mask": "float", "mask_grad": True},
            True),
    )),
    Argument("alibi_slopes", fields=(Field("alibi", "nh"),), unsharded=None, features=(
        Feature("alibi", "alibi_slopes", lambda p: p.alibi, {"alibi": True}),
    )),
    Argument("softcap", scalars.read_softcap, unsharded=None, features=(
        Feature("softcap", "softcap", lambda p: p.softcap > 0, {"softcap": 1.0}),
    )),
    Argument("sinks", fields=(Field("sinks", "h", True),), unsharded=None, features=(
        Feature("sinks", "sinks", lambda p: p.sinks, {"sinks": True}),
    )),
    Argument("dropout_p", scalars.read_probability, fields=(Field("seed", "d"),),
        unsharded="a kernel draws by position within its own call, so the shards could not repeat one device's draw",
        features=(Feature("dropout", "dropout", lambda p: p.dropout_p > 0, {"dropout_p": 0.25}),),
    ),
    Argument("descale", fields=(Field("q_descale", "ng"), Field("k_descale", "ng"), Field("v_descale", "ng")),
        unsharded=None,
    ),
    Argument("fp8", unsharded=None),
    Argument("return_max_logit", scalars.read_flag, unsharded=None, features=(
        Feature("max_logit", "return_max_logit", lambda p: p.max_logit, {"max_logit": True}),
    )),
    Argument("deterministic", scalars.read_optional_flag, unsharded=None, features=(
        Feature("deterministic", "deterministic gradients", lambda p: p.deterministic and p.backward,
            {"deterministic": True}, True),
    )),
    Argument("backend_kwargs", scalars.read_keywords, unsharded=None),
    # frontend/functions.py reads these four together, into two options and the captures.
    Argument("score_mod", scalars.read_as_is, "tape", (_CAPTURES,), unsharded=None, features=(
        Feature("score_mod", "score_mod", lambda p: p.mods and p.mods.score, {"score_mod": True}),
        Feature("capture_grad", "the gradient of a captured tensor", lambda p: p.mods and p.mods.differentiated,
            {"score_mod": True, "capture_grad": True}, True),
    )),
    Argument("mask_mod", unsharded=None, features=(
        Feature("mask_mod", "mask_mod or block_mask", lambda p: p.mods and p.mods.mask, {"mask_mod": True}),
    )),
    Argument("block_mask", unsharded=None),
    Argument("block_size", scalars.read_as_is, "block_shape", unsharded=None),
    Argument("out", unsharded="the result is assembled from several calls; copy it"),
    Argument("shared_prefix", scalars.read_bound, unsharded="it describes a paged cache"),
    Argument("batch_invariant", scalars.read_optional_flag, unsharded="the bits depend on how the keys are sharded",
        features=(Feature("batch_invariant", "batch_invariant", lambda p: p.batch_invariant,
            {"batch_invariant": True}, is_for_forward=True),),
    ),
    Argument("key_indices", fields=(Field("key_indices", "btgd"),),
        unsharded="a query's keys may lie on any rank; gather key and value with cp.unshard, and call unattn.attention",
        features=(Feature("key_indices", "key_indices", lambda p: p.key_indices, {"key_indices": True}),),
    ),
)
# fmt: on

_NEIGHBORHOOD = Feature("neighborhood", "neighborhood attention", lambda p: bool(p.neighborhood), {"grid": True})

ALL_FEATURES = {each.name: each for each in (*(x for argument in ARGUMENTS for x in argument.features), _NEIGHBORHOOD)}
FIELDS = {each.name: each for argument in ARGUMENTS for each in argument.fields}
SCALARS = tuple(argument for argument in ARGUMENTS if argument.read)
