"""How long the commands take that people wait for: python benchmarks/startup.py [REPEATS]

Each figure is a median over new processes, with the files in the page cache. A long journal is a real run's
with one event repeated: a checkpoint is committed and the last one pruned, in files of 1,000 events.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CAMPAIGN = (sys.executable, "-m", "campaign")
EVENTS_PER_JOB = 1_000
# An installed package has its bytecode, so the first run is left to write it.
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

SAVE = 'mkdir "$CAMPAIGN_CHECKPOINTS/step-1" && touch "$CAMPAIGN_CHECKPOINTS/step-1/.complete"'


def once(folder, command):
    """Wall seconds, CPU seconds and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, env=ENV, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited {process.returncode}")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(label, folder, command, repeats, target=""):
    runs = [once(folder, command) for _ in range(repeats)]
    wall, cpu, memory = map(statistics.median, zip(*runs, strict=True))
    print(f"{label:<30}{wall:>8.2f}{cpu:>8.2f}{memory:>9.0f}   {target}", flush=True)


def write_campaign(file, stages, command):
    """Each stage reads the one before it."""
    lines = ["name: bench", "stages:"]
    for number in range(stages):
        lines += [f"  s{number}:", f"    command: {command}", "    outputs: {out: file}"]
        lines += [f"    inputs: {{before: s{number - 1}.out}}"] * (number > 0)
    file.write_text("\n".join(lines) + "\n")


def lengthen(journal, total):
    """Add to the journal until it has that many events."""
    have, last, saved = 0, 0, {"step": 0}
    for file in journal.glob("*.jsonl"):
        with file.open() as lines:
            for event in map(json.loads, lines):
                have, last = have + 1, max(last, event["n"])
                if (event["event"], event["stage"]) == ("checkpoint", "s0") and event["step"] > saved["step"]:
                    saved = event
    pruned = {key: value for key, value in saved.items() if key != "path"}
    pruned |= {"event": "checkpoint-lost", "reason": "it was pruned"}
    for first in range(0, total - have, EVENTS_PER_JOB):
        with (journal / f"job-{last + first:08d}.jsonl").open("w") as file:
            for index in range(first, min(first + EVENTS_PER_JOB, total - have)):
                step = saved["step"] + index // 2 + 1
                event = (
                    pruned | {"step": step - 1}
                    if index % 2
                    else saved | {"step": step, "path": f"step-{step}"}
                )
                print(json.dumps(event | {"n": last + index + 1}), file=file)
    return step


def main(repeats):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_campaign(folder / "small.yaml", 3, f'{SAVE} && touch "$CAMPAIGN_OUTPUT_OUT"')
        write_campaign(folder / "large.yaml", 1_000, 'python step.py --out "$CAMPAIGN_OUTPUT_OUT"')
        status, check = (*CAMPAIGN, "status"), (*CAMPAIGN, "check", "large.yaml")
        for command in ((*CAMPAIGN, "run", "small.yaml"), status, check):
            once(folder, command)

        print(f"{'':<30}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}   target")
        measure("python -c pass", folder, (sys.executable, "-c", "pass"), repeats)
        measure("status, 3 stages", folder, status, repeats, "0.5 s")
        measure("check, 1,000 stages", folder, check, repeats, "3 s")
        for events, target in ((100_000, "1 s"), (1_000_000, "linear")):
            step = lengthen(folder / "runs/bench/journal", events)
            seen = json.loads(subprocess.check_output((*status, "--json"), cwd=folder, env=ENV))
            assert seen["stages"]["s0"]["checkpoint"]["step"] == step, "status did not read to the end"
            measure(f"status, {events:,} events", folder, status, repeats, target)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
