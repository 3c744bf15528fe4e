"""What a sharded call is given, and the matrix of models, layouts and modes."""

import dataclasses
import itertools

import torch

COMMS = ("p2p", "all_gather", "a2a", "a2a+p2p")
LAYOUTS = ("bshd", "sbhd", "thd")


@dataclasses.dataclass(frozen=True)
class Case:
    heads: int = 4
    heads_kv: int = 2
    dim: int = 8
    dim_v: int = 8
    causal: bool = False
    window: tuple | None = None
    mask: str = ""  # its axes among "bhqk", with 1 for each that broadcasts
    bool_mask: bool = False
    sinks: str = ""  # "zero" or "learned"
    alibi: bool = False
    softcap: float | None = None
    scale: float | None = None
    lse: bool = False
    max_logit: bool = False

    layout: str = "bshd"
    batch: int = 2  # unless packed
    lengths: tuple = (24,)
    comm: str = "p2p"
    ranks: int = 2
    a2a_size: int = 2
    backend: str = "auto"
    dtype: torch.dtype = torch.float64
    device: str = "cpu"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def rows(self):
        return 1 if self.layout == "thd" or len(self.lengths) != 1 else self.batch

    def __str__(self):
        shown = ("window", "mask", "sinks")
        flags = [
            name for name in ("causal", "bool_mask", "alibi", "softcap", "lse", "max_logit") if getattr(self, name)
        ]
        flags += [f"{name}={getattr(self, name)}".replace(" ", "") for name in shown if getattr(self, name)]
        return "-".join([f"{self.heads}/{self.heads_kv}x{self.dim}/{self.dim_v}", *flags])


def _models():
    plain, grouped = Case(12, 12, 128, 128), Case(12, 2, 128, 128)
    for causal in (False, True):
        for model, window in itertools.product((plain, grouped, plain.but(dim=192)), (None, (512, 512))):
            yield model.but(causal=causal, window=window)
        for model in (plain, grouped, plain.but(dim_v=64)):
            yield model.but(causal=causal, mask="1hqk")
        yield plain.but(causal=causal, max_logit=True)
    yield Case(16, 16, 128, 128)
    yield plain.but(dim_v=64, causal=True)
    for sinks in ("", "zero", "learned"):
        yield Case(64, 8, 64, 64, causal=True, sinks=sinks)


MODELS = list(_models())


def cell(model, layout, comm, is_small):
    """Packed sequences differ in length. With a mask both are aligned, which spares a GPU a second set of kernels."""
    lengths = (4096, 2048 if model.mask else 3001) if layout == "thd" else (4096,)
    case = model.but(layout=layout, comm=comm, ranks=4 if comm == "a2a+p2p" else 2, lengths=lengths)
    if not is_small:
        return case
    lengths = tuple(length // 128 for length in lengths)
    return case.but(dim=case.dim // 16, dim_v=case.dim_v // 16, window=case.window and (5, 5), lengths=lengths)
