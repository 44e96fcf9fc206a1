"""What the doctor's ranks tell the command: a file for each rank and attempt, rewritten as the rank goes on.

The ranks import this under the stage's Python, so it uses the standard library only.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Literal, TypedDict

# What an attempt does. They come in this order.
Phase = Literal["start", "kill", "hang", "wait", "swap", "hand over"]
# The parts of the phase `kill` that need torch, in order.
TorchPart = Literal["import", "setup", "product", "all-reduce", "checkpointer", "done"]

# Rank 0 prints this and the attempt's number before each thing that it does, to divide the job's log.
LOG_MARK = "doctor: attempt "


class RankReport(TypedDict, total=False):
    phase: Phase
    attempt: int
    job: str
    host: str
    rank: int
    environment: dict[str, str]  # what has to be the same in every job
    cpus: list[int] | None  # that it may run on; None where the system does not tell
    node_cpus: int
    threads: int | None  # OMP_NUM_THREADS
    saved: int  # the step
    resumed: int  # the step, which was read back and found right
    fault_at: float  # when it killed or hung itself
    error: str

    reached: TorchPart  # the last part that it began
    torch: str  # the version
    backend: str | None
    device: str  # its type
    device_name: str
    device_identity: str  # the same for two ranks of a host that share a device
    device_count: int
    flops: float
    wrong_on: str
    bandwidth: float
    payload: int  # bytes that it gave to the all-reduces
    tcp_bytes: int | None  # that its TCP connections carried meanwhile; None where the system does not tell
    rdma: list[str]  # the node's InfiniBand, RoCE or Slingshot devices
    no_checkpointer: str  # why this Python cannot import it
    checkpointer_seconds: float  # of a save
    checkpointer_loaded: bool  # and the weights were those saved


def write_report(folder: Path, report: RankReport) -> None:
    path = folder / f"{report['attempt']}-{report['rank']}.json"
    path.with_suffix(".part").write_text(json.dumps(report))
    os.replace(path.with_suffix(".part"), path)


def read_reports(folder: Path, rank: int | None = None) -> list[RankReport]:
    """Those of one rank or of all, by attempt and then by rank."""
    paths = folder.glob(f"*-{'*' if rank is None else rank}.json")
    reports: list[RankReport] = [json.loads(path.read_text()) for path in paths]
    return sorted(reports, key=lambda report: (report["attempt"], report["rank"]))
