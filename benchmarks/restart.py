"""Restart times, cost to step time and memory, beside the peers: `make bench`.

    [PEERS=FOLDER] python -m benchmarks.restart [NAME...]

ezpz and ft_launcher run if they are in FOLDER or on PATH. Names pick rows, and `steps` the cost to step time.
`slurm-cold` and `slurm-warm` run only when named, and need root. Exits 1 if a target is missed. Linux only.
"""

import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import time
from dataclasses import dataclass, field

from benchmarks.restart_launchers import BARE, ON_SLURM, Run, contestants, send

START_SECONDS = 120
RECOVERY_SECONDS = float(os.environ.get("RECOVERY_SECONDS", 20))
STEPS_BETWEEN_KILLS = 25
SLICES, SLICE_SECONDS = 10, 2


@dataclass
class Result:
    to_step: list[float] = field(default_factory=list)
    to_process: list[float] = field(default_factory=list)
    first_start: list[float] = field(default_factory=list)
    failures: int = 0
    largest: float = 0  # MB resident, of the largest process that is neither a rank nor a warm parent
    helpers: float = 0  # MB, proportional share, of all that is not a rank


def _both(stamps, event):
    """When the later rank first got there."""
    return max(next(stamp.time for stamp in own if stamp.event == event) for own in stamps)


def strike(contestant, env=()):
    result, chance = Result(), random.Random(0)
    for _ in range(contestant.runs):
        began = time.monotonic()
        with contextlib.closing(Run(contestant, env)) as run:
            if not (stamps := run.await_steps(STEPS_BETWEEN_KILLS, began, START_SECONDS)):
                sys.exit(f"{contestant.title} did not start:\n{(run.folder / 'output').read_text()[-3000:]}")
            result.first_start.append(_both(stamps, "step") - began)
            for _ in range(contestant.kills):
                victim = run.rank(1)
                time.sleep(chance.uniform(0, 0.25))  # anywhere in a step, and between any two saves
                killed = time.monotonic()
                victim.kill()
                if not (stamps := run.await_steps(STEPS_BETWEEN_KILLS, killed, RECOVERY_SECONDS)):
                    result.failures += 1
                    break
                first = {
                    s.rank: s.time for s in reversed(run.stamps) if s.event == "entry" and s.time > killed
                }
                result.to_process.append(max(first.values()) - killed)
                result.to_step.append(_both(stamps, "step") - killed)
            else:
                _weigh(run, result)
    return result


def _weigh(run, result):
    helpers = run.helpers()
    launchers = [p for p in helpers if not any(word.endswith("warm/parent.py") for word in p.cmdline())]
    result.largest = max(process.memory_info().rss for process in launchers) / 1e6
    result.helpers = sum(process.memory_full_info().pss for process in helpers) / 1e6


def step_cost(supervised):
    """Two runs take turns on the machine, so that its drift falls on both. Ratios, and helpers' CPU share."""
    with contextlib.ExitStack() as stack:
        runs = []
        for contestant in (BARE, supervised):
            began = time.monotonic()
            run = stack.enter_context(contextlib.closing(Run(contestant)))
            if not run.await_steps(STEPS_BETWEEN_KILLS, began, START_SECONDS):
                sys.exit(f"{contestant.title} did not start")
            runs.append((run, run.processes(), helpers := run.helpers()))
            stack.callback(send, runs[-1][1], signal.SIGCONT)
            send(runs[-1][1], signal.SIGSTOP)
        used = -sum(sum(process.cpu_times()[:2]) for process in helpers)
        means = [[_slice(run, everyone) for run, everyone, _ in runs] for _ in range(SLICES)]
        used += sum(sum(process.cpu_times()[:2]) for process in helpers)
    return [ours / bare for bare, ours in means], used / (SLICES * SLICE_SECONDS)


def _slice(run, everyone):
    """The mean time of a step, pauses included."""
    began = time.monotonic()
    send(everyone, signal.SIGCONT)
    time.sleep(SLICE_SECONDS)
    send(everyone, signal.SIGSTOP)
    run.read()
    times = [stamp.time for stamp in run.stamps if stamp[:2] == ("step", 0) and stamp.time > began]
    return statistics.mean(later - earlier for earlier, later in itertools.pairwise(times[1:]))


def spread(values, form="{:.3f}"):
    if not values:
        return "-"
    middle, low, high = (
        form.format(value) for value in (statistics.median(values), min(values), max(values))
    )
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def row(title, result):
    kills = f"{len(result.to_step)}" + f", and {result.failures} not in {RECOVERY_SECONDS:.0f} s" * bool(
        result.failures
    )
    memory = [f"{size:.0f}" if size else "-" for size in (result.largest, result.helpers)]
    times = [spread(result.to_step), spread(result.to_process), spread(result.first_start, "{:.1f}")]
    return f"| {' | '.join([title, kills, *times, *memory])} |"


def verdicts(results, titles, ratios):
    """Rows of measure, value, limit and form."""
    peers = [results[name] for name in ("torchrun", "torchrun-best") if name in results]
    for name, result in results.items():
        if not titles[name].startswith("campaign") or name in ON_SLURM:
            continue
        measure, words, limit = (
            ("to_step", "next step", 0.1) if "warm" in name else ("to_process", "new process", 2)
        )
        if theirs := [statistics.median(getattr(peer, measure)) for peer in peers if peer.to_step]:
            ours = float("inf") if result.failures else statistics.median(getattr(result, measure))
            yield (
                f"{titles[name]}: kill to {words}, over torchrun's best",
                ours / min(theirs),
                limit,
                "{:.3g}",
            )
        yield f"{titles[name]}: supervisor's memory", result.largest, 100, "{:.0f} MB"
    if ratios:
        changes = [ratio - 1 for ratio in ratios]
        yield f"cost to step time: {spread(changes, '{:+.1%}')}", statistics.median(changes), 0.01, "{:.1%}"


def main(names):
    known = contestants()
    if unknown := set(names) - {*known, *ON_SLURM, "steps"}:
        sys.exit(
            f"Unknown or not installed: {', '.join(unknown)}. There are {', '.join([*known, *ON_SLURM])}."
        )
    names, known, results = names or [*known, "steps"], known | ON_SLURM, {}
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Seconds: median (least to most).\n")
    print(
        "| Launcher | Recoveries | Kill to next step | Kill to new process | First start "
        "| Launcher, MB | All helpers, MB |"
    )
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in (name for name in names if name != "steps"):
        with contextlib.ExitStack() as stack:
            env = {}
            if name in ON_SLURM:
                from tests.support.cluster import slurm_cluster

                env = stack.enter_context(slurm_cluster(nodes=2)).env | {"GLOO_SOCKET_IFNAME": "eth0"}
                env["PATH"] = f"{os.path.dirname(sys.executable)}:{env['PATH']}"
            results[name] = strike(known[name], env)
        print(row(known[name].title, results[name]), flush=True)
    ratios, share = step_cost(known["warm"]) if "steps" in names else ([], 0)
    print("\n| Measure | Measured | Target | |\n|---|---|---|---|")
    missed = False
    for measure, value, limit, form in verdicts(
        results, {name: known[name].title for name in results}, ratios
    ):
        missed |= value > limit
        verdict = "MISSED" if value > limit else "met"
        print(f"| {measure} | {form.format(value)} | at most {form.format(limit)} | {verdict} |")
    if ratios:
        print(f"\nThe supervisor, agent, shims and parent together used {share:.1%} of one core.")
    if absent := [peer for peer, name in (("ezpz", "ezpz"), ("ft_launcher", "ft")) if name not in known]:
        print(
            f"\nNot installed, and so not run: {', '.join(absent)}. PEERS names the folder that holds them."
        )
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
