"""Formats a campaign's status as lines or as a table, for a terminal."""

import os
import shutil
import sys
import textwrap
import time
from typing import TYPE_CHECKING

from campaign.base.disk import Record
from campaign.base.durations import format_duration
from campaign.cli.printing import plain
from campaign.cli.tables import choice_lines, members, shown_members, table_lines, tally, top_stages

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
        parts.append("as read from its log" if source == "log" else f"as its trainer ({source}) reports")
    return ", ".join(parts)


def spent_text(node_hours: Record) -> str:
    from campaign.policy.budget import format_node_hours

    spent, budget = node_hours["spent"], node_hours["budget"]
    return format_node_hours(spent) + (f" of {format_node_hours(budget)}" if budget else "")


def _cost_line(status: Record) -> str:
    from campaign.policy.budget import format_node_hours

    rest, unknown = status["to_finish"]["node_hours"], status["to_finish"]["unknown"]
    parts = [f"node-hours: {spent_text(status['node_hours'])} spent"]
    if rest:
        parts.append(f"about {format_node_hours(rest)} more to finish")
    if unknown:
        named = ", ".join(unknown[:3]) + (f" and {len(unknown) - 3} more" if len(unknown) > 3 else "")
        parts.append(f"the cost of finishing {named} is not known yet")
    return "; ".join(parts)


def _disk_line(disk: Record) -> str:
    from rich.filesize import decimal

    seconds = disk["full_in_s"]
    outlook = "pruning keeps up"
    if seconds is not None:
        days = seconds / 86400
        when = f"{days:.0f} days" if days > 3 else about(seconds)
        outlook = "enough for over a year" if days > 365 else f"full in about {when} at this rate"
    return f"disk: {decimal(disk['free_bytes'])} free at {_nearby(disk['path'])}; {outlook}"


def _job_text(job: Record, times: Record) -> str:
    text = f"job {job['id']} {job['state']}"
    waited, start = times.get("queued_s"), times.get("expected_start")
    if job["state"] != "queued":
        return text + (f" after {about(waited)} in the queue" if waited and waited >= 60 else "")
    text += f" ({job['reason']})" if job["reason"] else ""
    text += f" for {about(waited)}" if waited and waited >= 1 else ""
    if start and start > time.time():
        text += f" and expected to start in {about(start - time.time())}"
    return text


def attempt_line(attempt: Record) -> str:
    return f"attempt {attempt['number']} ({attempt['scope']}, {attempt['action']}): {attempt['reason']}"


def attention_lines(status: Record) -> list[str]:
    return [plain(f"ATTENTION {each['stage']}: {each['reason']}") for each in status.get("attention", ())]


def stage_table(status: Record) -> "Table":
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    names = [each for name, top in top_stages(status).items() for each in (name, *shown_members(status, top))]
    for name, stage in ((name, status["stages"][name]) for name in names):
        known = stage["total_steps"] and stage["step"] is not None
        bar = ProgressBar(stage["total_steps"], stage["step"], width=14) if known else ""
        words = tally(status, stage) if members(stage) else progress_text(stage) or plain(stage["reason"])
        table.add_row(Text(name), Text(stage["state"], _COLOURS.get(stage["state"], "dim")), bar, Text(words))
    return table


def _details(stage: Record) -> list[str]:
    lines = [progress_text(stage), stage["reason"], *choice_lines(stage)]
    if stage["state"] == "done":
        return lines + [f"{name}: {_nearby(path)}" for name, path in stage["outputs"].items()]
    if checkpoint := stage["checkpoint"]:
        lines.append(f"checkpoint at step {checkpoint['step']}, {about(checkpoint['age_s'])} old")
    if stage.get("node_hours", {}).get("budget"):
        lines.append(f"{spent_text(stage['node_hours'])} node-hours spent")
    times = stage.get("job_times", {})
    jobs = [_job_text(job, times.get(job["id"], {})) for job in stage["jobs"] if job["state"] != "ended"]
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
    attention = attention_lines(status)
    if overall in notes and not (attention and overall == "stalled"):
        lines.append((notes[overall], overall))
    tops = top_stages(status)
    for line, each in zip(attention, status.get("attention", ()), strict=True):
        if overall != "failed" or each["stage"] not in tops:  # else the stage's own line says it
            parts = textwrap.wrap(
                line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
            lines += [(part, None) for part in parts]
    column = min(24, max(map(len, tops), default=0))
    for name, stage in tops.items():
        head = f"  {name:<{column}}  {stage['state']:<7}  "
        is_said = overall != "failed" and {"stage": name, "reason": stage["reason"]} in status.get(
            "attention", ()
        )
        details = [
            detail for detail in _details(stage) if detail and not (is_said and detail == stage["reason"])
        ]
        if members(stage):  # whose rows say more than the reason, unless all stands still
            is_held_up = stage["state"] not in ("done", "running", "queued")
            details = [tally(status, stage), *(d for d in details if is_held_up or d != stage["reason"])]
        for detail in details or [""]:
            room = max(30, width - len(head))
            for part in textwrap.wrap(
                plain(detail), room, break_long_words=False, break_on_hyphens=False
            ) or [""]:
                lines.append(((head + part).rstrip(), stage["state"] if head.strip() else None))
                head = " " * len(head)
        if members(stage):
            lines += [(line, None) for line in table_lines(status, stage, progress_text, width)]
    footer = [f"excluded: {', '.join(status['excluded'])}"] if status["excluded"] else []
    if "node_hours" in status:  # a remote site may run an earlier release
        footer += [_cost_line(status), *map(_disk_line, status["disks"])]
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
