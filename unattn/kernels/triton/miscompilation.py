"""Recognises code that the ptxas inside Triton 3.6 and 3.7 is known to get wrong on Hopper.

Triton may put two MMA operands of different widths in the same shared memory, one after the other. It then builds both
of their WGMMA descriptors by adding constants to one register. ptxas 12.8 can lose that register for the second, and
the MMA reads whatever its uniform registers held: garbage, or an illegal address.
"""

import collections
import re

_SUM = re.compile(r"(?:add\.s64|or\.b64)\s+(%rd\d+), (%rd\d+), (-?\d+);")
_WGMMA = re.compile(r"wgmma\.mma_async[^;]*;")
_REGISTER = re.compile(r"%rd\d+")


def may_be_miscompiled(ptx: str) -> bool:
    descriptors = {register for instruction in _WGMMA.findall(ptx) for register in _REGISTER.findall(instruction)}
    high_words = collections.defaultdict(set)  # which hold the swizzle and the stride
    for result, base, constant in _SUM.findall(ptx):
        if result in descriptors:
            high_words[base].add(int(constant) >> 32)
    return any(len(each) > 1 for each in high_words.values())
