"""The page: HTML and inline SVG, with no script. Every value is escaped on its way in."""

import re
from collections import Counter

import jinja2

from campaign.base.disk import Record
from campaign.report.goodput import PARTS
from campaign.report.page import words
from campaign.report.page.chart import families, family_charts, stage_charts
from campaign.report.page.dag import dag
from campaign.report.page.timeline import timeline

MOST_ROWS = 200  # of one table; the JSON has them all

# Terminal colours; then controls, text direction overrides and bytes that were not UTF-8.
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(summary: Record) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "clock": words.clock,
        "counted": words.count,
        "duration": words.duration,
        "hosts": words.hosts,
        "hours": words.hours,
        "percentages": words.percentages,
        "shorten": words.shorten,
        "size": words.size,
        "thousands": "{:,}".format,
    }
    environment.globals |= {"PARTS": PARTS, "MOST_ROWS": MOST_ROWS}
    stages = summary["stages"]
    page = environment.get_template("page.html").render(
        report=summary,
        dag=dag(_box_parents(stages)),
        runs=Counter(stage["run_of"] for stage in stages.values()),
        timeline=timeline(stages),
        charts={name: chart for name, stage in stages.items() if (chart := stage_charts(stage))},
        compared={
            family: group
            for family, names in families(stages).items()
            if (group := family_charts({name: stages[name] for name in names}))
        },
        incidents=_incidents(stages),
        anchors={made["key"]: f"artifact-{index}" for index, made in enumerate(summary["artifacts"])},
    )
    return _UNPRINTABLE.sub("\ufffd", _COLOURS.sub("", page))


def _box_parents(stages: Record) -> dict[str, list[str]]:
    """A sweep's variants, and the runs on every Nth checkpoint, are drawn as the box of their stage."""
    box_of = {name: stage["run_of"] or name for name, stage in stages.items()}
    parents: dict[str, set[str]] = {box: set() for box in box_of.values()}
    for name, stage in stages.items():
        if stage["state"] != "removed":
            parents[box_of[name]].update(box_of.get(parent, parent) for parent in stage["parents"])
    return {box: sorted(named - {box}) for box, named in parents.items()}


def _incidents(stages: Record) -> list[Record]:
    """A row for each crash, with what was done about it, and for each rollback."""
    rows = []
    for name, stage in stages.items():
        attempts = {attempt["number"]: attempt for attempt in stage["attempts"]}
        rows += [
            {**incident, "stage": name, "attempt": attempts.get(incident.get("attempt"))}
            for incident in stage["incidents"]
            if incident["kind"] != "swap"
        ]
    return sorted(rows, key=lambda row: row["time"])
