"""Checks the values of the lengths, and says how they are sharded. A compiled call does this when it runs."""

from typing import Any

from torch import Tensor

from unattn.distributed.arguments import ROWS_AND_COLUMNS, ShardedCall, count_lengths
from unattn.distributed.sharding import Sharding
from unattn.errors import UnsupportedError
from unattn.ops.mods import check_blocks
from unattn.problem import UNBOUNDED, Form, Side


def read_shardings(call: ShardedCall, ranks: int) -> tuple[Sharding, Sharding]:
    """Those of the queries and of the keys. They are equal in self-attention."""
    shards, options = call.shards, call.options
    queries = _read_side(call, "query", shards.query.shape[1], shards.q_lens, ranks)
    is_shared = shards.q_lens is shards.kv_lens and shards.query.shape[1] == shards.key.shape[1]
    keys = queries if is_shared else _read_side(call, "key", shards.key.shape[1], shards.kv_lens, ranks)
    if queries != keys and shards.alibi is not None:
        raise UnsupportedError(
            "context parallelism takes alibi_slopes only in self-attention, where each block of scores lies on the "
            "diagonal or to one side of it"
        )
    has_band = options.left != UNBOUNDED or options.right != UNBOUNDED
    if has_band and queries.lengths != keys.lengths and options.alignment not in ("top_left", "bottom_right"):
        raise ValueError(
            "causal_type must be CausalType.TopLeft or CausalType.BottomRight where lengths differ, "
            f"as {list(queries.lengths)} and {list(keys.lengths)} do"
        )
    if shards.mask is not None and shards.mask.ndim:
        columns, longest = shards.mask.shape[-1], keys.longest
        may_be_wider = len(keys.sequences) != 1 or not (call.is_exact or shards.kv_lens is None)
        if columns not in (1, longest) and not (may_be_wider and columns > longest):
            batch, tokens, heads, _ = shards.query.shape
            raise ValueError(
                f"attn_mask must broadcast to [B, H, Sq, Skv] = {(batch, heads, tokens, longest)}, "
                f"got shape {tuple(shards.mask.shape)}; {ROWS_AND_COLUMNS}"
            )
    if options.block_shape:
        leading = (
            shards.query.shape[0] if len(queries.sequences) == 1 else len(queries.sequences),
            shards.query.shape[2],
        )
        form: Form = "dense" if len(queries.sequences) == 1 else "packed"
        sides = (Side(form, leading[0], each.longest, each.longest) for each in (queries, keys))
        check_blocks(tuple(shards.captures[0].shape), options.block_shape, leading, *sides)
    return queries, keys


def sharding_of_whole(tokens: int, seqlens: Any, ranks: int, is_contiguous: bool) -> Sharding:
    lengths = (tokens,) if seqlens is None else _values(seqlens)
    if sum(lengths) != tokens:
        raise ValueError(f"seqlens must sum to the {tokens} tokens of x, got {sum(lengths)}")
    return Sharding(lengths, ranks, is_contiguous=is_contiguous)


def sharding_of_shard(name: str, tokens: int, seqlens: Any, ranks: int, is_contiguous: bool) -> Sharding:
    if seqlens is None and tokens % 2 and not is_contiguous:
        raise ValueError(f"{name} must be a shard, which has an even number of tokens, got {tokens}")
    sharding = Sharding((tokens * ranks,) if seqlens is None else _values(seqlens), ranks, is_contiguous=is_contiguous)
    if sharding.shard_tokens != tokens:
        raise ValueError(
            f"{name} must have the {sharding.shard_tokens} tokens that shard gives each of {ranks} ranks for these "
            f"seqlens, got {tokens}; seqlens holds the lengths of whole sequences"
        )
    return sharding


def _read_side(call: ShardedCall, name: str, tokens: int, lengths: Any, ranks: int) -> Sharding:
    if call.replicated:
        name = f"{name}, past its replicated tokens,"
        sharded = sharding_of_shard(name, tokens - call.replicated, lengths, ranks, call.is_contiguous)
        return sharded._replace(lengths=(call.replicated, *sharded.lengths), is_one_sequence=True)
    entries = count_lengths(call.shards.q_lens, call.shards.kv_lens)
    if call.is_exact or (entries != 1 and call.shards.query.shape[0] == 1):
        return sharding_of_shard(name, tokens, lengths, ranks, call.is_contiguous)
    full = sharding_of_shard(name, tokens, None, ranks, call.is_contiguous)
    (room,) = full.lengths
    sharding = full._replace(lengths=(room,) * entries if lengths is None else _values(lengths))
    if sharding.longest > room:
        raise ValueError(
            f"the lengths of {name} must be at most the {room} tokens that {ranks} such shards hold, "
            f"got {sharding.longest}"
        )
    return sharding if sharding.shard_tokens == entries * tokens else sharding._replace(fixed_chunk=full.chunk(room))


def _values(seqlens: Tensor | list[int]) -> tuple[int, ...]:
    lengths = tuple(seqlens.tolist() if isinstance(seqlens, Tensor) else seqlens)
    if any([length < 0 for length in lengths]):
        raise ValueError(f"seqlens must not be negative, got {min(lengths)}")
    return lengths
