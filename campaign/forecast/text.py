"""A forecast in words."""

import textwrap
from collections.abc import Iterator, Sequence

from campaign.base.disk import Record
from campaign.base.durations import format_duration

WIDTH = 100
_RESULTS = ("goodput", "jobs", "elapsed", "node-hours")
_KINDS = {
    "own": "saves at its own interval only",
    "ordered": "saves when the job asks",
    "mirror": "also keeps a snapshot in the nodes' memory",
    "replicas": "also saves after a failure",
}


def describe(report: Record) -> str:
    return "\n".join(_lines(report))


def _lines(report: Record) -> Iterator[str]:
    stages, job = report["stages"], report["job"]
    yield f"This is a simulation of the recovery policy (seed {report['seed']}), not a measurement.\n"
    yield (
        f"{report['stage']}: {report['nodes']:,} + {job['spares']} spare nodes on {report['site']}, "
        f"{_roughly(report['work_s'])} of training in jobs of {format_duration(job['walltime_s'])}"
    )
    lost = ", ".join(f"{share:.1%} {name}" for name, share in report["lost"].items())
    yield f"  trainer   {report['trainer']['kind']} ({report['trainer']['source']})"
    yield f"  MTBF      {_roughly(report['mtbf_s'])}"
    plain, own = (format_duration(each["interval_s"]) for each in (report, report["trainer"]))
    yield f"  interval  {plain} between saves" + ("" if own == plain else f"; {own} with this trainer")
    yield f"  spares    {report['spares']} advised"
    yield f"  goodput   {report['goodput']:.1%} of the time in jobs; lost: {lost}"
    if report["jobs"]:
        yield f"  jobs      {report['jobs']:,}, over {_roughly(report['elapsed_s'])} with the queue waits"
    if report["shapes"]:
        yield "\nThis job shape, and others that the site allows:"
        rows = [(*_shape(shape["job"]), *_results(shape)) for shape in report["shapes"]]
        yield from _table(("queue", "walltime", "spares", *_RESULTS), rows)
    yield "\nThe same job with each kind of --trainer:"
    rows = [(f"{kind}: {_KINDS[kind]}", f"{goodput:.1%}") for kind, goodput in report["trainers"].items()]
    yield from _table(("trainer", "goodput"), rows)
    if len(stages) > 1:
        yield "\nEach stage:"
        rows = [
            (name, stage["trainer"]["kind"], *_advice(stage), *_results(stage))
            for name, stage in stages.items()
        ]
        yield from _table(
            ("stage", "trainer", "nodes", "MTBF", "interval", "advised spares", *_RESULTS), rows
        )
    for name, stage in stages.items():
        for warning in stage["warnings"]:
            yield "\n" + textwrap.fill(f"warning: {name}: {warning}", WIDTH, subsequent_indent="  ")
    yield "\nAssumptions:"
    for assumption in report["assumptions"]:
        yield textwrap.fill(assumption, WIDTH, initial_indent="  - ", subsequent_indent="    ")


def _shape(job: Record) -> tuple[str, ...]:
    return job["queue"] or "any", format_duration(job["walltime_s"]), str(job["spares"])


def _advice(stage: Record) -> tuple[str, ...]:
    interval = format_duration(stage["trainer"]["interval_s"])
    return f"{stage['nodes']:,}", _roughly(stage["mtbf_s"]), interval, str(stage["spares"])


def _results(result: Record) -> tuple[str, ...]:
    if not result["jobs"]:
        return "0.0%", "-", "never", "-"
    node_hours = f"{result['node_hours']:,.{0 if result['node_hours'] >= 10 else 2}f}"
    return f"{result['goodput']:.1%}", f"{result['jobs']:,}", _roughly(result["elapsed_s"]), node_hours


def _roughly(seconds: float) -> str:
    for least, size, unit in ((2 * 86400, 86400, "d"), (3600, 3600, "h"), (60, 60, "m")):
        if seconds >= least:
            return f"{seconds / size:,.1f}".removesuffix(".0") + unit
    return format_duration(seconds)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *rest in (header, *rows):
        yield "  ".join(["", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
