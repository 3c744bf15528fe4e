"""Validates a page table and `shared_prefix`, as far as the host can read them."""

from unattn.arguments.table import Options
from unattn.ops.lengths import Sequences
from unattn.problem import UNBOUNDED
from unattn.rounding import ceil_div


def check_pages(q: Sequences, kv: Sequences, options: Options) -> None:
    prefix, pages, page_size = options.shared_prefix or 0, kv.side.batch, kv.side.tokens
    for index, length in enumerate(kv.host_lens or ()):
        if 0 < length < prefix:
            raise ValueError(
                f"shared_prefix must be at most the length of every sequence that is not empty, got {prefix}, "
                f"but sequence {index} has {length} keys"
            )
    if kv.host_lens is None or kv.host_table is None:
        return
    q_lens, prefix_pages = q.known_lens or [1] * kv.number, ceil_div(prefix, page_size)
    shared: dict[int, int] = {}
    for index, (row, q_len, kv_len) in enumerate(zip(kv.host_table, q_lens, kv.host_lens, strict=True)):
        keys = _keys_seen(q_len, kv_len, options)
        first, end = (keys.start // page_size, ceil_div(keys.stop, page_size)) if keys else (0, 0)
        used = row[first:end]
        if used and not 0 <= min(used) <= max(used) < pages:
            raise ValueError(f"page_table[{index}] must name pages 0 to {pages - 1}, got {min(used)} to {max(used)}")
        for entry in range(first, min(end, prefix_pages)):
            if shared.setdefault(entry, row[entry]) != row[entry]:
                raise ValueError(
                    f"shared_prefix={prefix} promises the same first pages for every sequence, but "
                    f"page_table[{index}, {entry}] is {row[entry]} where an earlier row has {shared[entry]}"
                )


def _keys_seen(q_len: int, kv_len: int, options: Options) -> range:
    """By any query of a sequence."""
    if options.alignment == "top_left":
        return range(kv_len if options.right == UNBOUNDED else min(kv_len, q_len and q_len + options.right))
    if options.left == UNBOUNDED:
        return range(kv_len)
    return range(max(kv_len - q_len - options.left, 0) if q_len else kv_len, kv_len)
