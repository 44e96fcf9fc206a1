"""The page: HTML and inline SVG, with no script. Every value is escaped on its way in."""

import re
from collections import Counter

import jinja2

from campaign.base.disk import Record
from campaign.report.goodput import PARTS
from campaign.report.page import words
from campaign.report.page.chart import loss_chart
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
    drawn = {name: stage for name, stage in stages.items() if not stage["run_of"]}
    parents: dict[str, list[str]] = {
        name: [] if stage["state"] == "removed" else stage["parents"] for name, stage in drawn.items()
    }
    page = environment.get_template("page.html").render(
        report=summary,
        dag=dag(parents),
        runs=Counter(stage["run_of"] for stage in stages.values()),
        timeline=timeline(stages),
        charts={name: chart for name, stage in stages.items() if (chart := loss_chart(stage))},
        incidents=_incidents(stages),
        anchors={made["key"]: f"artifact-{index}" for index, made in enumerate(summary["artifacts"])},
    )
    return _UNPRINTABLE.sub("\ufffd", _COLOURS.sub("", page))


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
