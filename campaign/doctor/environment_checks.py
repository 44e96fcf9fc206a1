"""Checks of what the ranks were given: their Python, the modules, CPUs and threads."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

from campaign.doctor.checks import Check, CheckResult, Examination
from campaign.doctor.reports import RankReport

_NO_AFFINITY = "this system does not tell which CPUs a process may use"


def environment_checks(seen: Examination) -> list[CheckResult]:
    return [_own_python(seen), _second_job(seen), _binding(seen), _threads(seen), _node_binding(seen)]


def _own_python(seen: Examination) -> CheckResult:
    check, wanted = Check("ranks run in your virtual environment"), seen.virtual_environment
    if wanted is None:
        return check.impossible("none is active, or the command or the site chooses the Python")
    if not seen.reports:
        return check.blocked()
    for report in seen.reports:
        if os.path.realpath(report["environment"]["prefix"]) != os.path.realpath(wanted):
            return check.failed(
                f"on {report['host']}, job {report['job']} ran {report['environment']['python']}, "
                f"which is not in {wanted}",
                "activate it last in the site's `setup`, or give its Python's full path in `command`",
            )
    return check.ok(wanted)


def _second_job(seen: Examination) -> CheckResult:
    check = Check("the second job has the first's modules and Python")
    first_ranks = {report["job"]: report for report in reversed(seen.reports) if report["rank"] == 0}
    if len(first_ranks) < 2:
        return check.blocked("no rank ran in a second job")
    first, second, *_ = sorted(first_ranks.values(), key=lambda report: report["attempt"])
    differences = {
        name: found for name in first["environment"] if (found := _difference(name, first, second))
    }
    if differences:
        return check.failed(
            f"they differ in {', '.join(differences)}",
            "give each of the site's `modules` a version, and have `setup` do the same in every job",
            [f"{name}: {found}" for name, found in differences.items()],
        )
    modules = len(list(filter(None, first["environment"]["LOADEDMODULES"].split(":"))))
    return check.ok(f"Python {first['environment']['version']}, {modules} modules")


def _difference(name: str, first: RankReport, second: RankReport) -> str | None:
    """The first entry that differs in more than the job's id, as a job's own temporary folder does."""
    before, after = (report["environment"][name].split(":") for report in (first, second))
    for old, new in zip_longest(before, after, fillvalue=""):
        if new not in (old, old.replace(first["job"], second["job"])):
            return f"{old or 'nothing'} in the first job, {new or 'nothing'} in the second"
    return None


def _by_host(ranks: Sequence[RankReport]) -> dict[str, list[RankReport]]:
    hosts = defaultdict(list)
    for rank in ranks:
        hosts[rank["host"]].append(rank)
    return hosts


def _cpus(ranks: Sequence[RankReport]) -> int:
    """How many these ranks of one host may use together."""
    return len({cpu for rank in ranks for cpu in rank["cpus"] or ()})


def _span(counts: Sequence[int]) -> str:
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def _binding(seen: Examination) -> CheckResult:
    check, ranks = Check("each rank has a CPU to itself"), seen.ranks("start")
    if not ranks:
        return check.blocked()
    if ranks[0]["cpus"] is None:
        return check.impossible(_NO_AFFINITY)
    for host, own in _by_host(ranks).items():
        if len(own) > own[0]["node_cpus"]:
            return check.impossible(f"{host} has {own[0]['node_cpus']} CPUs for {len(own)} ranks")
        for cpus in {frozenset(rank["cpus"] or ()) for rank in own}:
            if (confined := sum(cpus.issuperset(rank["cpus"] or ()) for rank in own)) > len(cpus):
                return check.failed(
                    f"{confined} ranks on {host} share {len(cpus)} of its {own[0]['node_cpus']} CPUs",
                    "set the site's `cpu_bind`, or ask for more CPUs in its `directives`",
                )
    return check.ok(f"{_span([_cpus([rank]) for rank in ranks])} of {ranks[0]['node_cpus']} CPUs a rank")


def _threads(seen: Examination) -> CheckResult:
    check, ranks = Check("ranks start no more threads than they have CPUs"), seen.ranks("start")
    if not ranks:
        return check.blocked()
    if ranks[0]["cpus"] is None:
        return check.impossible(_NO_AFFINITY)

    def threads(group: Sequence[RankReport]) -> int:
        return sum(rank["threads"] or _cpus([rank]) for rank in group)  # unset, OpenMP takes all that it may

    for host, own in _by_host(ranks).items():
        for group in (*([rank] for rank in own), own):
            if threads(group) > max(_cpus(group), len(group)):
                who = f"rank {group[0]['rank']}" if len(group) == 1 else f"the {len(group)} ranks"
                return check.failed(
                    f"{who} on {host} would run {threads(group)} threads on {_cpus(group)} CPUs, "
                    f"as OMP_NUM_THREADS is {group[0]['threads'] or 'not set'}",
                    "set OMP_NUM_THREADS in the site's or the stage's `env`",
                )
    return check.ok(f"{_span([threads([rank]) for rank in ranks])} a rank")


def _node_binding(seen: Examination) -> CheckResult:
    """torchrun's workers inherit the CPUs of the one process that `launch: nodes` starts."""
    check = Check("`launch: nodes` gives a node's process its CPUs")
    per_node = {attempt.number for attempt in seen.attempts if attempt.revision > seen.attempts[0].revision}
    processes = [report for report in seen.reports if report["attempt"] in per_node]
    ranks = _by_host(seen.ranks("start"))
    if not processes or not ranks:
        return check.blocked()
    if processes[0]["cpus"] is None:
        return check.impossible(_NO_AFFINITY)
    for process in processes:
        own = ranks.get(process["host"]) or next(iter(ranks.values()))
        if _cpus([process]) < _cpus(own):
            return check.failed(
                f"on {process['host']} it has {_cpus([process])}, where the node's ranks had {_cpus(own)}",
                "use `launch: ranks`, or turn the launcher's own binding off",
            )
    return check.ok(f"{_span([_cpus([process]) for process in processes])} CPUs")
