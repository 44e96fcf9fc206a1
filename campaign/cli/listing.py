"""`campaign list`: prints all of this user's campaigns, one to a line."""

from typing import Annotated, Any

import typer

from campaign.cli import options
from campaign.cli.printing import plain, print_json


def list_campaigns(
    forget: Annotated[
        bool, typer.Option("--forget-missing", help="Take those whose run directory is gone off the list.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List all of your campaigns, with their state, step and node-hours."""
    from campaign.report import campaigns

    report = campaigns.list_campaigns(forget)
    if as_json:
        print_json(report)
        return
    rows = report["campaigns"]
    table = [["NAME", "STATE", "STAGE", "STEP", "NODE-HOURS", "DIR"], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    print(lines[0] if rows else "No campaigns. One joins this list with `campaign run` or `campaign status`.")
    for row, line in zip(rows, lines[1:], strict=True):
        print(line)
        notes = [
            row["reason"],
            *(f"ATTENTION {each['stage']}: {each['reason']}" for each in row["attention"]),
        ]
        for note in filter(None, notes):
            print(f"  {plain(note)}")
    for warning in report["warnings"]:
        print(f"warning: {plain(warning)}")


def _cells(row: dict[str, Any]) -> list[str]:
    from campaign.cli.view import spent_text

    step = "/".join(str(each) for each in (row["step"], row["total_steps"]) if each is not None)
    cells = [
        row["name"],
        row["state"],
        row["stage"],
        None if row["step"] is None else step,
        None if row["node_hours"]["spent"] is None else spent_text(row["node_hours"]),
        row["dir"],
    ]
    return [plain(cell or "-") for cell in cells]
