"""What ran where, as `unattn run` prints it."""

from unattn import env
from unattn.compat.patching import counting


def describe_calls(tally: counting.Tally, process: str = "") -> str:
    """A line for each kind of call, commonest first, with the reasons under any that ran on `math`."""
    total, place = tally.by_kind.total(), f" on rank {env.rank()}" if env.rank() else ""
    lines = [f"unattn: {total} attention call{'' if total == 1 else 's'}{place}{process and f' in {process}'}"]
    digits, letters = len(str(total)), max(map(len, tally.by_backend), default=0)
    indent = "\n" + " " * (digits + letters + 8)
    for kind, count in tally.by_kind.most_common():
        text = indent.join([*kind.description.splitlines(), *counting.reasons.get(kind, ())])
        lines.append(f"  {count:>{digits}}  {kind.backend:<{letters}}  {text}")
    return "\n".join(lines) + "\n"
