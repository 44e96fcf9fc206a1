"""`campaign check`: validates a campaign file and prints the jobs that it would submit."""

from campaign.base.errors import BadInput
from campaign.cli import options
from campaign.cli.printing import print_json, say


def check(
    file: options.File,
    profile: options.Profile = None,
    overrides: options.Set = None,
    directory: options.Dir = None,
    as_json: options.Json = False,
) -> None:
    """Validate a campaign file, and show its DAG, node-hours and job scripts. Needs no cluster."""
    from campaign.base.durations import format_duration
    from campaign.report.preview import preview
    from campaign.spec.load import load_plan
    from campaign.spec.requests import grace_problem

    plan = load_plan(file, profile, overrides or ())
    refusals = [f"{name}: {why}" for name, stage in plan.stages.items() if (why := grace_problem(stage))]
    if refusals:
        raise BadInput("\n".join(refusals))
    report = preview(plan, directory or plan.folder / "runs" / plan.name)
    if as_json:
        print_json(report)
        return
    stages = report["stages"]
    noun = "stage" if len(stages) == 1 else "stages"
    say(f"{plan.name} is valid: {len(stages)} {noun} on {report['site']}.\n")
    width = max(map(len, stages))
    for name, stage in stages.items():
        spares = f" + {stage['spares']} spare" if stage["spares"] else ""
        queue = f" in {stage['queue']}" if stage["queue"] else ""
        shape = f"{stage['nodes']}{spares} x {format_duration(stage['walltime_s'])}{queue}"
        say(f"{name:<{width}}  {shape}: {stage['node_hours']:,.5g} node-hours a job")
        needs = [f"{key} <- {source}" for key, source in stage["inputs"].items()]
        gives = [f"{key} -> {kind}" for key, kind in stage["outputs"].items()]
        apart = [f"in its own working folder, as {stage['own_folder']}"] if stage["own_folder"] else []
        for line in (*(f"after {parent}" for parent in stage["after"]), *needs, *gives, *apart):
            say(f"{'':<{width}}    {line}")
    say(f"\nOne job of each stage takes up to {report['node_hours']:,.6g} node-hours.")
    for name, stage in stages.items():
        print(f"\n---- the first job of {name} ----\n{stage['script']}", end="")
    for warning in report["warnings"]:
        say(f"\nwarning: {warning}")
