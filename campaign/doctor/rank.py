"""The command of the doctor's stage: a trainer that does the next phase of the examination in each attempt.

start      saves, and logs a step
kill       measures the devices and the network, and then the last rank kills itself
hang       the last rank stops, while the others wait for it in a collective
wait       until the doctor has updated the stage to `launch: nodes`, with one of its nodes as a spare
swap       the last process kills itself, so that the spare takes its node's place
hand over  leaves for the successor, or finishes if this is the successor

Every attempt first reads the checkpoint that it is given. It runs under the stage's Python, and only
`rank_torch.py` needs more than the standard library.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from campaign.doctor.reports import LOG_MARK, Phase, RankReport, read_reports, write_report
from campaign.node.trainer.protocol import NOT_FINISHED

WAIT_SECONDS = 120  # for the other ranks' files, and for the doctor's update
SHARD_BYTES = 1 << 20
VARIABLES = ("LOADEDMODULES", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


class DoctorRank:
    """One rank in one attempt. `layout` is `ranks` until the update, and then `nodes` or `spare`."""

    def __init__(self, folder: Path, layout: str) -> None:
        self.folder, self._layout = folder, layout
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        attempt = int(os.environ["CAMPAIGN_ATTEMPT"])
        self._earlier = [old for old in read_reports(folder, rank=0) if old["attempt"] < attempt]
        threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        self.report = RankReport(
            phase=self._next_phase(),
            attempt=attempt,
            job=os.environ["CAMPAIGN_JOB"],
            host=os.environ["CAMPAIGN_HOST"],
            rank=self.rank,
            environment=_environment(),
            cpus=sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
            node_cpus=os.cpu_count() or 1,
            threads=int(threads) if threads.isdecimal() else None,
        )

    def _next_phase(self) -> Phase:
        """The one after the last that began, whatever came of that."""
        phases: list[Phase] = [
            phase for phase in get_args(Phase) if phase != "swap" or self._layout == "spare"
        ]
        place = phases.index(self._earlier[-1]["phase"]) + 1 if self._earlier else 0
        return phases[min(place, len(phases) - 1)]

    def tell(self, facts: RankReport) -> None:
        self.report.update(facts)
        write_report(self.folder, self.report)
        if self.rank == 0 and (not facts or "reached" in facts):
            print(
                f"{LOG_MARK}{self.report['attempt']} {facts.get('reached', self.report['phase'])}", flush=True
            )

    def run(self) -> int:
        self.tell({})
        phase, step = self.report["phase"], self._resume() + 1
        if phase == "hand over":
            return self._hand_over()
        self._save(step)
        if phase in ("start", "wait"):
            if phase == "start":
                self._log_step(step)
            else:
                _wait_until(Path(os.environ["CAMPAIGN_STOP_FILE"]).exists)
            return NOT_FINISHED
        all_reduce = self._use_torch(phase)
        self._log_step(step)
        if self.rank == self.size - 1:
            self.tell({"fault_at": time.time()})
            if phase != "hang":
                os.kill(os.getpid(), signal.SIGKILL)
            elif not all_reduce:  # with no collective, nothing else would set it apart
                os.kill(os.getpid(), signal.SIGSTOP)
        elif all_reduce:
            all_reduce()
        time.sleep(10 * WAIT_SECONDS)
        return 1

    def _use_torch(self, phase: Phase) -> Callable[[], None] | None:
        """Returns a collective to wait in, if there can be one. What has failed is not tried again."""
        has_worked = any(old.get("reached") == "done" for old in self._earlier)
        if not (self.report["environment"]["torch"] if phase == "kill" else phase == "hang" and has_worked):
            return None
        self.tell({"reached": "import"})
        from campaign.doctor import rank_torch

        checkpoints = self.folder.parent / "checkpointer"
        all_reduce = (rank_torch.measure if phase == "kill" else rank_torch.reload)(self.tell, checkpoints)
        return all_reduce if self.size > 1 else None

    def _log_step(self, step: int) -> None:
        if self.rank == 0:
            print(f"step: {step} loss: 1.0", flush=True)

    def _save(self, step: int) -> None:
        """Each rank writes a shard, and the first marks the checkpoint complete once it sees them all."""
        folder = Path(os.environ["CAMPAIGN_CHECKPOINTS"], f"step-{step}")
        folder.mkdir(exist_ok=True)
        (folder / f"part-{self.rank}").write_bytes(_shard(step, self.rank))
        os.replace(folder / f"part-{self.rank}", folder / f"shard-{self.rank}")
        if self.rank == 0 and _wait_until(lambda: len(list(folder.glob("shard-*"))) >= self.size):
            (folder / ".complete").touch()
        if not _wait_until(lambda: ".complete" in os.listdir(folder)):
            raise TimeoutError(f"not every rank's shard showed in {folder} within {WAIT_SECONDS} s")
        self.tell({"saved": step})

    def _resume(self) -> int:
        """Reads a shard from the other end of the job, which another node has written if there is one."""
        if not os.environ["CAMPAIGN_RESUME"]:
            return 0
        folder = Path(os.environ["CAMPAIGN_RESUME"])
        step, shards = int(folder.name.rpartition("-")[2]), len(list(folder.glob("shard-*")))
        writer = (-1 - self.rank) % max(shards, 1)
        if (folder / f"shard-{writer}").read_bytes() != _shard(step, writer):
            raise ValueError(f"shard-{writer} of {folder} does not hold what was written")
        self.tell({"resumed": step})
        return step

    def _hand_over(self) -> int:
        if self.report["job"] == self._earlier[0]["job"]:
            return NOT_FINISHED
        Path(os.environ["CAMPAIGN_OUTPUT_PROOF"]).touch()
        return 0


def _environment() -> dict[str, str]:
    torch = importlib.util.find_spec("torch")
    return {
        "python": sys.executable,
        "prefix": sys.prefix,
        "version": platform.python_version(),
        "torch": (torch and torch.origin) or "",
        **{name: os.environ.get(name, "") for name in VARIABLES},
    }


def _shard(step: int, rank: int) -> bytes:
    return hashlib.shake_128(f"{step} {rank}".encode()).digest(SHARD_BYTES)


def _wait_until(condition: Callable[[], bool]) -> bool:
    give_up = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.1)
    return True


def main(folder: str, layout: str) -> int:
    rank = DoctorRank(Path(folder), layout)
    try:
        return rank.run()
    except Exception as error:
        rank.tell({"error": f"{type(error).__name__}: {error}".strip().splitlines()[0]})
        raise
