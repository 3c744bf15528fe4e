"""Keeps runs of `unattn bench --json` in benchmarks/results, and writes the manual's tables and chart from them.

A group without a results file keeps the table that it has. The README's summary is read off the manual's tables.
"""

import argparse
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from unattn.bench.contenders import PEERS
from unattn.bench.report import Measurement, Row
from unattn.bench.workloads import Workload, load_workloads

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, CHART, README = map(Path, ("benchmarks/results", "docs/performance.md", "docs/speed.svg", "README.md"))
GROUPS = {  # and their headings in PAGE
    "standard": "Standard workloads",
    "masks": "Masks",
    "serving": "Serving",
    "latent": "Latent attention",
    "options": "Other options",
}
_PASSES = {"fwd": "forward", "train": "forward and backward"}
_PEER_NAMES = {
    "sdpa": "SDPA",
    "fa2": "FA2",
    "flash-attn": "flash-attn",
    "natten": "NATTEN",
    "cudnn": "cuDNN",
    "flex": "flex",
    "fa3": "FA3",
    "fa4": "FA4",
    "flex-fa4": "flex on FA4",
    "vllm-fa3": "vLLM's FA3",
    "fa3-cascade": "FA3 cascade",
    "flashmla": "FlashMLA",
}
Run = dict[str, Any]  # what `unattn bench --json` writes, and the "commit" that it measured
Table = list[list[str]]


def split_into_groups(runs: Sequence[Run], commit: str) -> dict[str, Run]:
    """Several runs may each hold a part of a group, if they were made alike."""
    groups, unused = {}, {row["workload"] for run in runs for row in run["rows"]}
    for group in GROUPS:
        names = [workload.name for workload in _workloads_of(group)]
        found = [(run, row) for name in names for run in runs for row in run["rows"] if row["workload"] == name]
        if not found:
            continue
        rows, unused = [_without_messages(row) for _, row in found], unused - set(names)
        if len({(run["device"], run["torch"], run["dtype"], *row["measurements"]) for run, row in found}) > 1:
            raise ValueError(f"the runs of {group} differ in their device, torch, dtype or contenders")
        if len({(row["workload"], row["which"]) for row in rows}) < len(rows):
            raise ValueError(f"a workload of {group} is in two runs")
        groups[group] = {"commit": commit} | found[0][0] | {"rows": rows}
        own = _own_contender(_rows_of(groups[group]))
        if failed := [row["workload"] for row in rows if not row["measurements"][own]["microseconds"]]:
            raise ValueError(f"{own} has no time for {failed}, so a mean would flatter it")
    if unused:
        raise ValueError(f"{sorted(unused)} are in none of the groups {list(GROUPS)}")
    return groups


def _without_messages(row: dict[str, Any]) -> dict[str, Any]:
    """A failure keeps only its type, since a peer's message can be long and hold paths."""
    measurements = row["measurements"].items()
    brief = {name: x | {"failed": x["failed"] and x["failed"].partition(":")[0]} for name, x in measurements}
    return row | {"measurements": brief}


def updated_pages(root: Path) -> dict[Path, str]:
    page = (root / PAGE).read_text()
    for group, run in stored_runs(root).items():
        page = _with_block(page, group, _describe_run(group, run))
    return {root / PAGE: page, root / README: _with_block((root / README).read_text(), "speed", _summary(page))}


def stored_runs(root: Path) -> dict[str, Run]:
    return {path.stem: json.loads(path.read_text()) for path in sorted((root / RESULTS).glob("*.json"))}


def publish(root: Path, groups: dict[str, Run]) -> None:
    for group, run in groups.items():
        (root / RESULTS).mkdir(parents=True, exist_ok=True)
        (root / RESULTS / f"{group}.json").write_text(json.dumps(run, indent=1) + "\n")
    for path, text in updated_pages(root).items():
        path.write_text(text)
    if run := groups.get("standard"):
        from unattn.bench.chart import draw_chart

        rows = _rows_of(run)
        draw_chart(rows, _own_contender(rows), f"{run['device']}, {run['dtype']}, commit {run['commit']}", root / CHART)


def _workloads_of(group: str) -> list[Workload]:
    return load_workloads(["*" if group == "standard" else group])


def _rows_of(run: Run) -> list[Row]:
    return [
        Row(row["workload"], row["which"], {name: Measurement(**each) for name, each in row["measurements"].items()})
        for row in run["rows"]
    ]


def _own_contender(rows: Sequence[Row]) -> str:
    for name in rows[0].measurements:
        if name not in PEERS:
            return name
    raise ValueError(f"unattn is not among the contenders of {rows[0].workload}")


def _describe_run(group: str, run: Run) -> str:
    rows = _rows_of(run)
    effort = [f"--{name.replace('_', '-')} {value:g}" for name, value in run.get("effort", {}).items()]
    command = ["unattn bench", *([] if group == "standard" else ["-w", group]), *effort, "-c", *rows[0].measurements]
    caption = f"Measured on an {run['device']}, with torch {run['torch']}, at commit {run['commit']}."
    if (count := sum(len(each.passes_among(list(_PASSES))) for each in _workloads_of(group))) > len(rows):
        caption += f" The run covered {len(rows)} of the group's {count} rows."
    of_passes = [[row for row in rows if row.which == which] for which in _PASSES]
    tables = [_markdown(_table_of(each), "--:") for each in of_passes if each]
    return "\n".join([f"{caption}\n", f"```sh\n{' '.join(command)}\n```\n", *tables])


def _table_of(rows: Sequence[Row]) -> Table:
    """Our contenders are in backticks, which is how the summary tells them from the peers."""
    own = _own_contender(rows)
    names = [name for name in rows[0].measurements if any(_time(row.measurements[name]) for row in rows)]
    titles = [_PEER_NAMES[name] if name in PEERS else f"`{name.removeprefix('unattn:')}`" for name in names]
    lines = [
        [row.workload, *(_time(row.measurements[name]) for name in names), _mean([row.speed(own)])] for row in rows
    ]
    means = [_mean(row.speed(name) for row in rows) for name in names]
    overall = _mean(row.speed(own) for row in rows)
    return [[_PASSES[rows[0].which], *titles, "speed"], *lines, ["mean speed", *means, overall and f"**{overall}**"]]


def _time(measurement: Measurement) -> str:
    return f"{measurement.microseconds:.0f}" if measurement.microseconds else "failed" if measurement.failed else ""


def _mean(speeds: Iterable[float | None]) -> str:
    known = list(filter(None, speeds))
    return f"{statistics.geometric_mean(known):.2f}" if known else ""


def _summary(page: str) -> str:
    lines, untimed = [["workloads", "GPU", "peers", *_PASSES.values(), "slower than a peer"]], []
    for group, heading in GROUPS.items():
        block, link = _block(page, group)[0], f"[{heading}]({PAGE}#{heading.lower().replace(' ', '-')})"
        card, cells = re.search(r"\b[A-Z]\d00\b", block), _summarise(_tables_in(block))
        if cells:
            lines.append([link, card[0] if card else "", *cells])
        else:
            untimed.append(link)
    rest = f"\nThese groups have no published comparison with a peer: {', '.join(untimed)}.\n" if untimed else ""
    return _markdown(lines, "---") + rest


def _summarise(tables: Sequence[Table]) -> list[str]:
    means, speeds, peers = dict.fromkeys(_PASSES.values(), ""), [], []
    for (which, *titles, last), *lines in tables:
        rows = list(itertools.takewhile(lambda line: line[0] != "mean speed", lines))
        if last == "speed" and (compared := [(float(row[-1]), f"{row[0]}, {which}") for row in rows if row[-1]]):
            means[which] = f"{lines[len(rows)][-1]} (mean of {len(compared)})"
            speeds += compared
            peers += [title for title in titles if not title.startswith("`")]
    if not speeds:
        return []
    count, (worst, where) = sum(speed < 1 for speed, _ in speeds), min(speeds)
    losses = f"{count} of {len(speeds)}, at worst {worst:.2f} ({where})" if count else f"none of {len(speeds)}"
    return [", ".join(dict.fromkeys(peers)), *means.values(), losses]


def _tables_in(text: str) -> list[Table]:
    tables = [table.splitlines() for table in re.findall(r"(?m)(?:^\|.*\n)+", text)]
    return [[[cell.strip() for cell in line.split("|")[1:-1]] for line in [head, *body]] for head, _, *body in tables]


def _markdown(table: Table, alignment: str) -> str:
    head, *body = table
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---", *[alignment] * (len(head) - 1)], *body])


def _block(text: str, name: str) -> re.Match[str]:
    if match := re.search(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", text):
        return match
    raise ValueError(f"a page lacks the comments that mark its {name} table")


def _with_block(text: str, name: str, block: str) -> str:
    start, end = _block(text, name).span()
    return f"{text[:start]}\n{block}\n{text[end:]}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="each replaces the results of the groups that it has")
    parser.add_argument("--commit", help="the commit that those runs measured")
    arguments = parser.parse_args()
    if arguments.runs and not arguments.commit:
        parser.error("new runs need --commit")
    try:
        publish(ROOT, split_into_groups([json.loads(path.read_text()) for path in arguments.runs], arguments.commit))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
