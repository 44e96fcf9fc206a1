"""A stage as jobs see it: defaults, profile, site and recipe applied, and every input resolved.

This is a stored format. Times are in seconds.
"""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from pathlib import Path
from typing import Any, Literal

from campaign.spec.model import Model
from campaign.spec.site import Site

START_FROM = "start_from"  # the input whose weights an adapter loads before the first step

MOST_GRACE_SHARE = 0.8  # of the walltime, with the job's closing work; the rest is for training


def closing_seconds(grace: float) -> float:
    """What a job keeps between the end of the grace period and its deadline, to commit and hand over."""
    return min(30, grace / 5)


class Input(Model):
    """`output` of a stage; its `checkpoint` at a step; `every` Nth checkpoint; a `path`; a `hub` model."""

    kind: Literal["output", "checkpoint", "every", "path", "hub", "globus"]
    type: str | None = None
    stage: str | None = None
    output: str | None = None
    step: int | None = None  # for `every`, the period
    location: str | None = None  # an absolute path, ORG/MODEL[@REVISION], or COLLECTION/PATH


class Output(Model):
    """One artifact that a stage commits."""

    type: str
    name: str  # of the committed file or folder
    place: str | None = None  # `from`: where the script writes it, as `places.py` describes


class Checkpoints(Model):
    """Where the trainer saves, in whose layout, and which checkpoints are kept."""

    path: str | None = None  # absolute; by default inside the run directory
    layout: str = "auto"  # or a name in the entry point group campaign.frameworks
    pattern: str | None = None  # see checkpoint_pattern.py
    marker: str | None = None
    every: float | Literal["auto"] = "auto"
    ordered: bool = True  # whether an adapter saves when the job asks; not for a `launch` without `--dir`
    keep: int | None = None
    keep_every: int | None = None


class WatchdogSettings(Model):
    """None takes the default for `startup` and `idle`, and learns `step`. Zero turns a limit off."""

    startup: float | None = None
    step: float | None = None
    idle: float | None = None  # without any output, where there is no progress signal at all
    node: float = 15  # without a heartbeat


class Limits(Model):
    """Budgets. Each counts since the last progress."""

    repeats: int = 3  # attempts that end with a software error, or at one step
    attempts: int = 10  # failed attempts of any kind
    jobs: int = 3
    walltimes: int = 2  # jobs that ran to their deadline


class GuardSettings(Model):
    """What the loss guard rolls back. Heights are shares of the loss before the rise."""

    enabled: bool = True
    kind: Literal["auto", "loss", "policy"] = "auto"  # a policy's loss hovers around zero
    patience: int = 200  # steps that a rise may last
    rise: float = 0.1  # the least height that is rolled back
    sigmas: float = 5  # the same, in units of the run's own noise; a rise must pass both
    drift: float = 0.05  # the least height of a slow rise that is warned of
    skips: int = 10  # steps in a row without a finite loss
    collapse: bool = True  # whether a sudden fall to zero is rolled back
    rollbacks: int = 3  # at one place, after which the stage stops
    max_skipped: int = 1000  # steps in all, whose batches are left out since a divergence came back
    check: str | tuple[str, ...] | None = None  # the user's own check of a checkpoint


class Notify(Model):
    """Who is told of which events."""

    command: str | tuple[str, ...] | None = None
    webhook: str | None = None
    on: tuple[str, ...] = ("finished", "failed", "rollback", "excluded")


class Fault(Model):
    """One rehearsed failure. It happens once, when the log reaches `step`."""

    step: int
    fault: Literal["abort", "hang", "freeze"] = "abort"
    node: int | None = None  # an index into the active hosts; by default one that was not hit before


class Signature(Model):
    """A user's addition to the table of log messages."""

    pattern: str  # a regular expression; a group named `host` or `rank` names the culprit
    scope: Literal["hardware", "fabric", "storage", "software", "dynamics", "scheduler", "none"]


class Stage(Model):
    """One node of the DAG: what it runs, on how many nodes, and how it recovers."""

    name: str
    site: Site = Site()

    command: str | tuple[str, ...] | None = None
    function: str | None = None  # also set for a recipe
    recipe: str | None = None
    arguments: dict[str, Any] = {}  # `with`, as JSON values; only those that the user gave
    env: dict[str, str] = {}
    launch: Literal["ranks", "nodes", "once"] = "ranks"
    adapter: str = "off"  # "auto" or a framework's name; a stage that an earlier release froze has none

    inputs: dict[str, Input] = {}
    outputs: dict[str, Output] = {}
    main_output: str | None = None
    after: tuple[str, ...] = ()

    nodes: int = 1
    spares: int = 0
    min_nodes: int | None = None
    ranks_per_node: int = 1
    walltime: float = 3600
    queue: str | None = None  # the stage's, or else the site's
    ahead: int = 0  # jobs that `run` keeps queued behind the first, for sites where a job cannot submit

    signal: str | None = None  # such as SIGUSR1
    grace: float | None = None  # how long the trainer gets to save and leave
    checkpoints: Checkpoints = Checkpoints()
    watchdog: WatchdogSettings = WatchdogSettings()
    limits: Limits = Limits()
    guard: GuardSettings = GuardSettings()
    exclude_for: float | None = None  # how long a bad host stays excluded; by default for the campaign
    probe: str | tuple[str, ...] | None = None  # the user's own check of a node
    signatures: tuple[Signature, ...] = ()
    notify: Notify = Notify()
    drill: tuple[Fault, ...] = ()
    restart: Literal["cold", "warm"] = "cold"
    preload: tuple[str, ...] = ()  # modules that a warm parent imports, besides torch
    mpi: bool | None = None  # whether the ranks use MPI; None goes by the launcher
    pack: bool = False  # whether nodes run from copies on their own disks

    @property
    def is_template(self) -> bool:
        """It does not run itself, but stands for one run on each of another stage's checkpoints."""
        return any(source.kind == "every" for source in self.inputs.values())

    @property
    def grace_fits(self) -> bool:
        """Whether the `grace` that was asked for can be given in full before each deadline."""
        grace = self.grace or 0
        return grace + closing_seconds(grace) <= MOST_GRACE_SHARE * self.walltime

    @property
    def parents(self) -> frozenset[str]:
        return frozenset(self.after).union(source.stage for source in self.inputs.values() if source.stage)


class Plan(Model):
    """A whole campaign file, resolved."""

    name: str
    folder: Path  # of the campaign file
    source: tuple[str, ...] | None = None  # relative to `folder`
    stages: dict[str, Stage]  # parents first
