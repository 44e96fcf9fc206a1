"""The variants of a sweep, or the runs of a stage on every Nth checkpoint, as one small table."""

from collections import Counter
from collections.abc import Callable

from campaign.base.disk import Record
from campaign.cli.printing import plain
from campaign.spec.problems import spelled

MOST_ROWS, MOST_SCORES = 12, 3

_FIRST_SHOWN = ("failed", "running", "stopped", "done", "queued")


def members(stage: Record) -> list[str]:
    return [*stage.get("variants", ()), *stage.get("runs", ())]


def top_stages(status: Record) -> dict[str, Record]:
    """Those that are in no other's table."""
    inside = {name for stage in status["stages"].values() for name in members(stage)}
    return {name: stage for name, stage in status["stages"].items() if name not in inside}


def tally(status: Record, stage: Record) -> str:
    """Such as `3 variants: 2 done, 1 running`."""
    counts = Counter(status["stages"][name]["state"] for name in members(stage) if name in status["stages"])
    noun = ("variant" if "variants" in stage else "run") + "s" * (counts.total() != 1)
    return f"{counts.total()} {noun}: {', '.join(f'{count} {state}' for state, count in counts.items())}"


def shown_members(status: Record, stage: Record) -> list[str]:
    """In their order. Of too many: the chosen, then by `_FIRST_SHOWN`, and the latest first."""
    stages, chosen = status["stages"], _chosen(status)
    names = [name for name in members(stage) if name in stages]

    def urgency(name: str) -> tuple[bool, int]:
        state = stages[name]["state"]
        return name not in chosen, _FIRST_SHOWN.index(state) if state in _FIRST_SHOWN else len(_FIRST_SHOWN)

    kept = set(sorted(names, key=urgency, reverse=True)[-MOST_ROWS:])
    return [name for name in names if name in kept]


def _chosen(status: Record) -> set[str]:
    choices = (each for stage in status["stages"].values() for each in stage.get("choices", {}).values())
    return {name for each in choices for name in (each["winner"], each["scorer"])}


def table_lines(status: Record, stage: Record, progress: Callable[[Record], str], width: int) -> list[str]:
    """A row for each, under a heading if there are scores. `progress` words how far one is."""
    rows, chosen = {name: status["stages"][name] for name in shown_members(status, stage)}, _chosen(status)
    wanted = stage.get("ranked_by", [])
    scores = {name: _scores(row, wanted) for name, row in rows.items()}
    had = [key for each in scores.values() for key in each]
    columns = list(dict.fromkeys([*(key for key in wanted if key in had), *had]))[:MOST_SCORES]
    cells = [["", "", *map(plain, columns), ""]] if columns else []
    for name, row in rows.items():
        numbers = [_number(scores[name], key) for key in columns]
        if members(row):
            note = tally(status, row)
        elif row["state"] in ("running", "done"):
            note = ", ".join(filter(None, ["chosen" * (name in chosen), progress(row)]))
        else:
            note = row["reason"] or progress(row)
        cells.append([name, row["state"], *numbers, " ".join(plain(note).split())])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for *fixed, note in cells:
        start = "    " + "".join(f"{cell:<{size}}  " for cell, size in zip(fixed, widths, strict=False))
        room = max(30, width - len(start))
        lines.append((start + (note if len(note) <= room else note[: room - 3] + "...")).rstrip())
    if hidden := len(members(stage)) - len(rows):
        lines.append(f"    and {hidden} more, which --json lists")
    return lines


def _scores(row: Record, wanted: list[str]) -> Record:
    """Those of its outputs, and the `wanted` ones as `best` spells them, also if it has reported them."""
    scores = dict(row.get("scores", {}))
    for key in wanted:
        if name := spelled(key, scores):
            scores[key] = scores.pop(name)
        elif name := spelled(key, row["metrics"]):
            scores[key] = row["metrics"][name]
    return scores


def _number(scores: Record, key: str) -> str:
    return "" if key not in scores else "nan" if scores[key] is None else f"{scores[key]:.5g}"


def choice_lines(stage: Record) -> list[str]:
    lines = []
    for key, choice in stage.get("choices", {}).items():
        values = {each["stage"]: each["value"] for each in choice["candidates"] if each["value"] is not None}
        best = values[choice["winner"]]
        tied = list(values.values()).count(best)
        lines.append(
            f"{key} from {choice['winner']}: the {choice['goal']} {choice['metric']} of {len(values)}, "
            f"{best:.5g}" + (f", and the first of {tied} that tie" if tied > 1 else "")
        )
    return lines
