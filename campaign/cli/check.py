"""`campaign check`: validates a campaign file and prints the jobs that it would submit."""

from typing import Annotated, Any

import typer

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say


def check(
    file: options.File,
    profile: options.Profile = None,
    overrides: options.Set = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
    timer: Annotated[
        bool, typer.Option("--timer", help="Print only the crontab or scrontab entry that repairs it.")
    ] = False,
    row: Annotated[
        str | None,
        typer.Option(metavar="STAGE[:N]", help="Print only a row of a recipe's data, with its loss mask."),
    ] = None,
) -> None:
    """Validate a campaign file, and show its DAG, node-hours and job scripts. Needs no cluster."""
    from campaign.base.durations import format_duration
    from campaign.report.costs import budget_refusals
    from campaign.report.data_preview import preview_data, show_row
    from campaign.report.preview import preview
    from campaign.report.timer import repair_timer
    from campaign.spec.load import load_plan
    from campaign.spec.requests import grace_problem

    plan = load_plan(file, profile, overrides or ())
    if row:
        lines = "\n".join(show_row(plan, row)).split("\n")
        if as_json:
            print_json({"lines": lines})
        else:
            say("\n".join(lines))
        return
    refusals = [f"{name}: {why}" for name, stage in plan.stages.items() if (why := grace_problem(stage))]
    refusals += budget_refusals(plan)
    if refusals:
        raise BadInput("\n".join(refusals))
    directory = directory or plan.folder / "runs" / plan.name
    report = preview(plan, directory)
    report["timer"] = repair_timer(plan, [str(file.absolute()), "--dir", str(directory.resolve())])
    for name, notes in ({} if timer else preview_data(plan)).items():
        report["stages"][name]["data"] = notes
    if as_json:
        print_json(report["timer"] if timer else report)
        return
    if timer:
        if problem := report["timer"]["problem"]:
            say(f"warning: {problem}", as_json=True)
        print(report["timer"]["entry"])
        return
    stages = report["stages"]
    noun = "stage" if len(stages) == 1 else "stages"
    say(f"{plan.name} is valid: {len(stages)} {noun} on {report['site']}.\n")
    width = max(map(len, stages))
    for name, stage in stages.items():
        spares = f" + {stage['spares']} spare" if stage["spares"] else ""
        queue = f" in {stage['queue']}" if stage["queue"] else ""
        shape = f"{stage['nodes']}{spares} x {format_duration(stage['walltime_s'])}{queue}"
        say(f"{name:<{width}}  {shape}: {_node_hours(stage['node_hours'], 5)} a job")
        needs = [f"{key} <- {source}" for key, source in stage["inputs"].items()]
        gives = [f"{key} -> {kind}" for key, kind in stage["outputs"].items()]
        apart = [f"in its own working folder, as {stage['own_folder']}"] if stage["own_folder"] else []
        for line in (
            *(f"{key} = {value}" for key, value in stage["settings"].items()),
            *(f"after {parent}" for parent in stage["after"]),
            *needs,
            *stage["data"],
            *gives,
            *apart,
        ):
            say(f"{'':<{width}}    {line}")
    say(f"\nOne job of each stage takes up to {_node_hours(report['node_hours'], 6)}.")
    if report["budget"]:
        say(f"The campaign's budget is {_node_hours(report['budget'], 12)}.")
    printed = set()
    for name, stage in stages.items():  # of variants, those that differ in more than their names
        sweep, _, label = name.partition("@")
        if (form := (sweep, stage["script"].replace(label, ""))) not in printed:
            printed.add(form)
            print(f"\n---- the first job of {name} ----\n{stage['script']}", end="")
    if report["timer"]["needed"]:
        _print_timer(report["timer"])
    for warning in report["warnings"]:
        say(f"\nwarning: {warning}")


def _node_hours(amount: float, digits: int) -> str:
    number = f"{amount:,.{digits}g}"
    return "1 node-hour" if number == "1" else f"{number} node-hours"


def _print_timer(timer: dict[str, Any]) -> None:
    say(f"\n---- a timer is needed: {'; '.join(timer['needed'])} ----")
    say(f"Add this with `{timer['table']} -e`, as `check` prints it on the site's login node:")
    say(timer["entry"])
    if timer["problem"]:
        say(f"\nwarning: {timer['problem']}")
