"""The choice for a call, for people to read."""

import dataclasses
import functools
import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from unattn.arguments.table import Options
from unattn.device import describe_device
from unattn.dispatch.masks.picture import MaskPicture
from unattn.dispatch.masks.survey import TileShares, share_of_tiles
from unattn.dispatch.masks.visibility import TILE, Visibility
from unattn.dispatch.order import in_order
from unattn.dispatch.registry import all_backends
from unattn.dispatch.selection import Request, Selection, select
from unattn.mods.listing import list_mods
from unattn.mods.mods import mods_of
from unattn.problem import FLOAT8, Inputs, Problem


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    backend: str | None  # None if the call would raise UnsupportedError
    backward_backend: str | None  # None too if the call needs no gradient
    rewrites: list[str]
    refusals: dict[str, list[str]]
    source: str  # of the choice: "rules", "tuning file" or "user"
    fp8_products: bool  # whether the forward kernel multiplies in float8
    _call: str
    _verdicts: dict[str, str]
    _fp8_notes: list[str]
    _listing: Sequence[str] = ()
    _visibility: Visibility | None = dataclasses.field(default=None, compare=False)

    @property
    def skipped_share(self) -> float | None:
        """Of the 128 x 128 tiles, those in which no key is visible. None if the mask's values cannot be read."""
        return None if self._tiles is None else self._tiles.hidden

    def mask(self, sequence: int = 0, head: int = 0) -> MaskPicture:
        """Which keys each query of that sequence and head sees, to print or to save as an image."""
        assert self._visibility is not None
        return MaskPicture(self._visibility, sequence, head)

    @functools.cached_property
    def _tiles(self) -> TileShares | None:
        """It reads tensors, which a caller who only wants the backend should not wait for."""
        return share_of_tiles(self._visibility) if self._visibility and self._visibility.is_readable else None

    def __repr__(self) -> str:
        table = Table("backend", "verdict", box=None, pad_edge=False)
        for name, verdict in self._verdicts.items():
            table.add_row(Text(name), Text(verdict))
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(table)
        rewrites = [f"rewrite: {rewrite}" for rewrite in self.rewrites]
        notes = [f"fp8: {note}" for note in self._fp8_notes]
        source = f"the choice comes from the {self.source}"
        lines = [self._call, *map(str.rstrip, text.getvalue().splitlines()), source, *rewrites, *notes, *self._listing]
        if (self._listing or (self._visibility and self._visibility.problem.mask)) and self._tiles:
            hidden, full = self._tiles
            lines.append(f"tiles of {TILE} x {TILE}: {hidden:.1%} are hidden and can be skipped, {full:.1%} are full")
        return "\n".join(lines)


def explain_problem(
    problem: Problem, request: Request, stored: Problem | None = None, roundings: Sequence[str] = ()
) -> Explanation:
    """For computed float8, `stored` is what the forward pass runs instead, and `roundings` says what is quantised."""
    device = describe_device(problem.device)
    selection = select(stored or problem, device, request)
    if stored and problem.backward:
        selection = _join(selection, select(problem, device, request))
    routes = {"forward": selection.forward, "backward": selection.backward}
    chosen = {which: route.backend.name for which, route in routes.items() if route}
    rewrites = [rewrite.description for route in routes.values() if route for rewrite, _ in route.rewrites]

    def verdict(name: str) -> str:
        # A name is not refused while another of its kernels can stand in for one that failed.
        failed = [f"its {x.kernel} kernel {why}" for x, why in selection.failed_checks.items() if x.name == name]
        refusals = selection.refusals.get(name, failed)
        if passes := [which for which in chosen if chosen[which] == name]:
            return "\n".join([f"runs {' and '.join(passes)}", *refusals])
        if refusals:
            return "\n".join(refusals)
        later = "comes later in the order of preference" if selection.source == "rules" else "did not win in tuning"
        return f"could run it, but {selection.drawbacks.get(name, later)}"

    ranked = in_order(all_backends(), device)
    names = [backend.name for backend in ranked if request.backend in ("auto", backend.name)]
    forward = selection.forward
    fp8_products = bool(forward and forward.backend.fp8_products and _is_all_float8(forward.problem))
    notes = list(roundings)
    if forward and (roundings or "fp8" in problem.features):
        notes.append(f"the forward pass runs on {'float8 products' if fp8_products else '16-bit products or wider'}")
        notes += ["the backward pass runs on 16-bit products or wider"] if selection.backward else []
    return Explanation(
        chosen.get("forward"),
        chosen.get("backward"),
        list(dict.fromkeys(rewrites)),
        selection.refusals,
        selection.source,
        fp8_products,
        str(problem),
        {name: verdict(name) for name in names},
        notes,
    )


def with_masks(explanation: Explanation, problem: Problem, inputs: Inputs, options: Options) -> Explanation:
    """Adds what was traced and what is hidden. `inputs` are as the caller gave them."""
    listing = []
    if options.tape:
        traced = mods_of(options.tape, problem.lse_dtype)
        listing = list_mods(traced, problem.mods, inputs.captures or (), bool(options.block_shape))
    return dataclasses.replace(explanation, _listing=listing, _visibility=Visibility(problem, inputs))


def _is_all_float8(problem: Problem) -> bool:
    return not problem.is_empty and all(x in FLOAT8 for x in (problem.dtype, problem.key_dtype, problem.value_dtype))


def _join(forward: Selection, backward: Selection) -> Selection:
    """The forward pass of one and the backward pass of the other."""
    can_run = forward.forward and backward.backward
    refusals = {
        name: list(dict.fromkeys(forward.refusals.get(name, []) + backward.refusals.get(name, [])))
        for name in forward.refusals | backward.refusals
    }
    return forward._replace(
        forward=forward.forward if can_run else None,
        backward=backward.backward if can_run else None,
        refusals=refusals,
        failed_checks=forward.failed_checks | backward.failed_checks,
    )
