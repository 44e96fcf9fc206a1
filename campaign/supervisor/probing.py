"""What the job asks of a node's health check, and what it gets back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from campaign.node.probe import ProbeFaultKind


@dataclass(frozen=True)
class ProbeSpec:
    """What each node is to check, besides a known sum."""

    paths: Sequence[Path]  # that it must be able to reach
    cwd: Path
    devices: int = 0  # that it must show at least
    argv: Sequence[str] | None = None  # the stage's own probe, which runs in `cwd`
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ProbeFault:
    """The first thing that a probe found wrong with a node."""

    kind: ProbeFaultKind
    why: str  # a clause for the user, such as "it shows 3 of its 4 devices"
    status: int | None = None  # the exit status of the stage's own probe, for the kind USER_PROBE
