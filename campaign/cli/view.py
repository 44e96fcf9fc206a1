"""Formats a campaign's status as lines or as a table, for a terminal."""

import os
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

from campaign.base.disk import Record
from campaign.base.durations import format_duration
from campaign.cli.printing import plain

if TYPE_CHECKING:
    from rich.table import Table

_COLOURS = {
    "done": "green",
    "running": "cyan",
    "failed": "bold red",
    "stalled": "bold red",
    "stopped": "yellow",
}


def about(seconds: float) -> str:
    return format_duration(round(seconds) if seconds < 600 else round(seconds / 60) * 60)


def progress_text(stage: Record) -> str:
    parts = []
    if stage["step"] is not None:
        parts.append(f"step {stage['step']}" + (f"/{stage['total_steps']}" if stage["total_steps"] else ""))
    if stage["loss"] is not None:
        parts.append(f"loss {stage['loss']:.4g}")
    if rate := stage["steps_per_s"]:
        parts.append(f"{rate:.3g} steps/s" if rate >= 1 else f"{1 / rate:.3g} s/step")
    if stage["eta_s"]:
        parts.append(f"{about(stage['eta_s'])} left")
    if stage.get("phase"):
        parts.append(f"in {stage['phase']}")
    if parts and stage["state"] == "running" and (source := stage.get("source")):
        parts.append(f"from {'its log' if source == 'log' else source}")
    return ", ".join(parts)


def attempt_line(attempt: Record) -> str:
    return f"attempt {attempt['number']} ({attempt['scope']}, {attempt['action']}): {attempt['reason']}"


def stage_table(status: Record) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for name, stage in status["stages"].items():
        known = stage["total_steps"] and stage["step"] is not None
        bar = ProgressBar(stage["total_steps"], stage["step"], width=14) if known else ""
        words = progress_text(stage) or plain(stage["reason"])
        table.add_row(Text(name), Text(stage["state"], _COLOURS.get(stage["state"], "dim")), bar, Text(words))
    return table


def _details(stage: Record) -> list[str]:
    lines = [progress_text(stage), stage["reason"]]
    if stage["state"] == "done":
        return lines + [f"{name}: {_nearby(path)}" for name, path in stage["outputs"].items()]
    if checkpoint := stage["checkpoint"]:
        lines.append(f"checkpoint at step {checkpoint['step']}, {about(checkpoint['age_s'])} old")
    jobs = [
        f"job {job['id']} {job['state']}"
        + (f" ({job['reason']})" if job["state"] == "queued" and job["reason"] else "")
        for job in stage["jobs"]
        if job["state"] != "ended"
    ]
    spares = len(stage["spares"])
    if spares:
        jobs.append("1 spare" if spares == 1 else f"{spares} spares")
    lines.append(", ".join(jobs))
    incidents = [attempt for attempt in stage["attempts"] if attempt["scope"] != "none"]
    if incidents and incidents[-1]["reason"] not in stage["reason"]:  # or it would be printed twice
        lines.append(f"last incident: {attempt_line(incidents[-1])}")
    return lines


def _nearby(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative


def status_lines(status: Record, width: int) -> list[tuple[str, str | None]]:
    """Each line with the colour of its state, if it starts with one."""
    overall = status["state"]
    lines: list[tuple[str, str | None]] = [
        (f"{status['name']}: {'STALLED' if overall == 'stalled' else overall}", overall)
    ]
    notes = {
        "stalled": "Work remains and no job will do it. To mend that: campaign run FILE --repair",
        "unknown": "The scheduler does not answer, so the jobs may well be running.",
    }
    if overall in notes:
        lines.append((notes[overall], overall))
    column = min(24, max(map(len, status["stages"]), default=0))
    for name, stage in status["stages"].items():
        head = f"  {name:<{column}}  {stage['state']:<7}  "
        for detail in list(filter(None, _details(stage))) or [""]:
            room = max(30, width - len(head))
            for part in textwrap.wrap(
                plain(detail), room, break_long_words=False, break_on_hyphens=False
            ) or [""]:
                lines.append(((head + part).rstrip(), stage["state"] if head.strip() else None))
                head = " " * len(head)
    footer = [f"excluded: {', '.join(status['excluded'])}"] if status["excluded"] else []
    footer += [f"warning: {warning}" for warning in status["warnings"]]
    return lines + [(part, None) for line in footer for part in textwrap.wrap(plain(line), width)]


def print_status(status: Record) -> None:
    lines = status_lines(status, shutil.get_terminal_size().columns)
    if not sys.stdout.isatty():
        print("\n".join(text for text, _ in lines))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for text, state in lines:
        line = Text(text)
        line.highlight_regex(rf"(?i)(?<= ){state}(?=  |$)", _COLOURS.get(state or "", "dim"))
        console.print(line)
