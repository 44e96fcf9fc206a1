"""Aurora's size on one machine: python -m benchmarks.beats [NODES]

A real `campaign launch` supervises 10,624 nodes of 12 ranks. Its `mpiexec` is benchmarks/beats_replay.py,
which speaks for their agents over loopback. The run is healthy, then one rank wedges, and then one node
falls silent. Needs a descriptor for each node. Exits 1 if a target is missed.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from campaign.journal.layout import RunDir
from campaign.journal.state import State
from tests.support.waiting import wait_for

RANKS_PER_NODE, SPARES = 12, 2
HEALTHY_SECONDS = 60


def start(folder, hosts):
    (folder / "hosts").write_text("\n".join(hosts))
    replay = shlex.join([sys.executable, "-m", "benchmarks.beats_replay", str(folder)])
    for name, line in (("mpiexec", f'exec {replay} "$@"'), ("qstat", "exit 1")):
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    (folder / "site.yaml").write_text("scheduler: pbs\nlauncher: pals\n")
    env = {
        "PBS_JOBID": "1.bench",
        "PBS_NODEFILE": str(folder / "hosts"),
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    flags = f"--auto-retry -ppn {RANKS_PER_NODE} --spare-nodes {SPARES} --site site.yaml --dir run"
    with open(folder / "output", "wb") as output:
        return subprocess.Popen(
            [sys.executable, "-m", "campaign", "launch", *flags.split(), "--", "trainer"],
            cwd=folder,
            env=os.environ | env,
            stdout=output,
            stderr=output,
        )


def attempts(folder):
    return State(RunDir(folder / "run")).history.stage("launch").attempts


def strike(folder, attempt, fault, host):
    """The supervisor's CPU seconds from its first question about the ranks to its verdict, and the blame."""
    (folder / "fault.new").write_text(json.dumps({"attempt": attempt, "fault": fault, "host": host}))
    (folder / "fault.new").rename(folder / "fault")
    struck = time.time()
    wait_for(lambda: (folder / f"training-{attempt + 1}").exists(), "the relaunch", 300)
    ended, relaunched = attempts(folder)[attempt - 1 : attempt + 1]
    asked, decided = (float((folder / f"{event}-{attempt}").read_text()) for event in ("asked", "decided"))
    right = ended.blame == (host,) and host not in relaunched.hosts
    print(
        f"{fault}: {decided - asked:.2f} s of CPU to name {', '.join(ended.blame) or 'nobody'}, "
        f"which is {'right' if right else 'WRONG'}; relaunched after {relaunched.started - struck:.0f} s"
    )
    return right and decided - asked <= 1


def measure(folder, hosts, supervisor):
    began = time.monotonic()
    wait_for(lambda: (folder / "training-1").exists(), "the launch", 300)
    print(f"{len(hosts) - SPARES:,} nodes reached, probed and launched in {time.monotonic() - began:.0f} s")
    supervisor.cpu_percent()
    time.sleep(HEALTHY_SECONDS)
    share, undisturbed = supervisor.cpu_percent() / 100, attempts(folder)[0].ended is None
    print(
        f"healthy: {share:.2f} of a core, {supervisor.memory_info().rss / 1e6:.0f} MB, "
        f"{'no' if undisturbed else 'A FALSE'} alarm in {HEALTHY_SECONDS} s"
    )
    met = [share < 0.5, undisturbed, strike(folder, 1, "wedge", hosts[len(hosts) // 3])]
    met.append(strike(folder, 2, "silence", hosts[len(hosts) // 2]))
    peak = Path(f"/proc/{supervisor.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    print(f"peak memory: {int(peak) * 1024 / 1e6:.0f} MB")
    return all(met)


def main(nodes):
    hosts = [f"x{4000 + n // 64}c{n // 8 % 8}s{n % 8}b0n0" for n in range(nodes + SPARES)]
    with tempfile.TemporaryDirectory() as name:
        supervisor = psutil.Process(start(Path(name), hosts).pid)
        try:
            return not measure(Path(name), hosts, supervisor)
        finally:
            lines = Path(name, "output").read_text().splitlines()
            print(*(line[:200] for line in lines if "step:" not in line), sep="\n")
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [supervisor, *supervisor.children(recursive=True)]:
                    process.kill()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 10_624))
