"""The function that diffusers' dispatcher calls."""

from typing import Any

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from unattn.errors import UnsupportedError
from unattn.frontend.attention import attention
from unattn.integrations.diffusers.parallel import attend_in_parallel
from unattn.integrations.layers import attend_with_options

NAME = "unattn"
OPTIONS = ("return_lse", "window_size", "softcap", "deterministic", "fp8")  # what attention_kwargs may add


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | BlockMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    deterministic: bool | None = None,
    fp8: Any = None,
    _parallel_config: Any = None,
    **others: Any,
) -> Any:
    """Takes and returns [B, S, H, D], and the LSE as [B, S, H]."""
    if refused := [name for name, setting in others.items() if setting is not None]:
        raise UnsupportedError(
            f"unattn cannot honour {', '.join(refused)} in attention_kwargs, which may hold {', '.join(OPTIONS)}; "
            "for other options, call unattn.attention"
        )
    batch = query.shape[0]
    if key.shape[0] == 1 and batch != 1:  # the native backend broadcasts
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    is_parallel = _parallel_config is not None and _parallel_config.context_parallel_config is not None
    block_mask = None
    if isinstance(attn_mask, BlockMask):
        attn_mask, block_mask = None, attn_mask
    elif isinstance(attn_mask, Tensor) and attn_mask.ndim == 2:
        rows, columns = attn_mask.shape
        if rows == batch and (columns == key.shape[1] or is_parallel):  # and reads [B, Skv] as padding
            attn_mask = attn_mask[:, None, None, :]

    if is_parallel:
        options = {"scale": scale, "softcap": softcap, "deterministic": deterministic}
        unparallel = {"dropout_p": dropout_p, "is_causal": is_causal, "window_size": window_size, "fp8": fp8}
        if block_mask is not None:
            raise UnsupportedError("diffusers' context parallelism cannot run this call: it does not take a BlockMask")
        return attend_in_parallel(query, key, value, attn_mask, return_lse, options, unparallel, _parallel_config)
    result = attend_with_options(
        attention, query, key, value, is_causal, "top_left", return_lse=return_lse, attn_mask=attn_mask,
        dropout_p=dropout_p, window_size=window_size, scale=scale, softcap=softcap, deterministic=deterministic,
        fp8=fp8, block_mask=block_mask,
    )  # fmt: skip
    return (result[0], result[1].squeeze(3), *result[2:]) if return_lse else result
