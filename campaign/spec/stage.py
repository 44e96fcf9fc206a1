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


class Best(Model):
    """What ranks the variants of a sweep: a metric of each, or of a stage that runs once for each."""

    stage: str
    metric: str
    goal: Literal["highest", "lowest"]
    assumed: bool = False  # neither the user nor the metric's name gave the goal

    @property
    def reference(self) -> str:
        return f"{self.stage}.{self.metric}"


class BestCandidate(Model):
    """One variant, as it stood when the best was chosen."""

    stage: str
    settings: dict[str, str] = {}
    value: float | None = None
    reason: str = ""  # why it has no value
    generation: int | None = None  # of the stage that was to give the value, if that had finished


class BestChoice(Model):
    """Which variant an input with `best` was taken from, and why."""

    winner: str
    scorer: str  # the variant that gave its value
    metric: str
    goal: str
    candidates: tuple[BestCandidate, ...]
    job: str | None = None  # that chose, if a job did
    time: float = 0


class Input(Model):
    """`output` of a stage; its `checkpoint` at a step; `every` Nth checkpoint; a `path`; a `hub` repo."""

    kind: Literal["output", "checkpoint", "every", "path", "hub", "globus"]
    type: str | None = None
    stage: str | None = None
    output: str | None = None
    step: int | None = None  # for `every`, the period
    location: str | None = None  # an absolute path, what follows hf://, or COLLECTION/PATH
    best: Best | None = None  # `stage` is then a sweep, until the choice puts its winner there
    choice: BestChoice | None = None  # a plan stores it apart from the stage

    @property
    def stages(self) -> tuple[str, ...]:
        """Those that it depends on."""
        scorer = self.choice.scorer if self.choice else self.best.stage if self.best else None
        return tuple(filter(None, (self.stage, scorer)))

    def decided(self, choice: BestChoice) -> "Input":
        return self.model_copy(update={"stage": choice.winner, "choice": choice})

    def undecided(self) -> "Input":
        """As it was written."""
        if self.choice is None:
            return self
        return self.model_copy(update={"stage": self.choice.winner.partition("@")[0], "choice": None})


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
    on_failure: bool | None = None  # None: for our own checkpointer, while it costs little


class WatchdogSettings(Model):
    """None takes the default for `startup` and `idle`, and learns `step`. Zero turns a limit off."""

    startup: float | None = None
    step: float | None = None
    idle: float | None = None  # without any output, where there is no progress signal at all
    node: float = 15  # without a heartbeat


class Limits(Model):
    """Retry limits. Each counts since the last progress."""

    repeats: int = 3  # attempts that end with a software error, or at one step
    attempts: int = 10  # failed attempts of any kind
    jobs: int = 3
    walltimes: int = 2  # jobs that ran to their deadline
    preemptions: int = 10  # jobs that the scheduler preempted or shortened


class Budget(Model):
    """The most that the scheduler may charge for a campaign's jobs, or for one stage's. None is no limit."""

    node_hours: float | None = None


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
    mail: str | None = None  # addresses for the scheduler's own mail, with commas between them
    on: tuple[str, ...] = ("finished", "failed", "rollback", "excluded")
    stalled_after: float | None = None  # without progress; None takes the default, and zero is never


class WandbSettings(Model):
    """Where in Weights & Biases a stage's metrics go. None leaves the choice to W&B's own settings."""

    enabled: bool = False
    project: str | None = None
    entity: str | None = None
    mode: Literal["online", "offline"] | None = None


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
    sweep: bool = False  # it does not run itself, but stands for its variants, which are its `after`
    variant: dict[str, dict[str, str]] = {}  # of a variant: its values, by the stage whose matrix has them

    nodes: int = 1
    spares: int = 0
    min_nodes: int | None = None
    ranks_per_node: int = 1
    walltime: float = 3600
    min_walltime: float | None = None  # the scheduler may shorten a job to this, to start it sooner
    queue: str | None = None  # the stage's, or else the site's
    ahead: int = 0  # jobs that `run` keeps queued behind the first, for sites where a job cannot submit
    budget: Budget = Budget()

    signal: str | None = None  # such as SIGUSR1
    grace: float | None = None  # how long the trainer gets to save and leave
    checkpoints: Checkpoints = Checkpoints()
    watchdog: WatchdogSettings = WatchdogSettings()
    limits: Limits = Limits()
    guard: GuardSettings = GuardSettings()
    exclude_for: float | None = None  # how long a bad host stays excluded; by default for the campaign
    probe: str | tuple[str, ...] | None = None  # the user's own check of a node
    pair_test: float = 0  # the time limit of a round of tests of nodes in pairs; zero for no tests
    signatures: tuple[Signature, ...] = ()
    notify: Notify = Notify()
    tensorboard: bool | None = None  # None: if it is installed
    wandb: WandbSettings = WandbSettings()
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
    def variants(self) -> tuple[str, ...]:
        """Of a sweep, in the order of its matrix."""
        return self.after if self.sweep else ()

    @property
    def settings(self) -> dict[str, str]:
        """Of a variant: each matrix key with its value, and with its stage in front if there are several."""
        return {
            f"{sweep}.{key}" if len(self.variant) > 1 else key: value
            for sweep, values in self.variant.items()
            for key, value in values.items()
        }

    @property
    def choices(self) -> dict[str, BestChoice]:
        return {name: source.choice for name, source in self.inputs.items() if source.choice}

    def undecided(self) -> "Stage":
        """As it was written, before any choice."""
        if not self.choices:
            return self
        return self.model_copy(update={"inputs": {key: old.undecided() for key, old in self.inputs.items()}})

    @property
    def grace_fits(self) -> bool:
        """Whether the `grace` that was asked for can be given in full before each deadline."""
        grace = self.grace or 0
        return grace + closing_seconds(grace) <= MOST_GRACE_SHARE * self.walltime

    @property
    def prerequisites(self) -> frozenset[str]:
        """The parents that have to be done first. One whose checkpoint it reads may still be running."""
        read_whole = (each.stage for each in self.inputs.values() if each.stage and each.kind == "output")
        return frozenset(self.after).union(read_whole)

    @property
    def parents(self) -> frozenset[str]:
        return frozenset(self.after).union(*(source.stages for source in self.inputs.values()))


class Plan(Model):
    """A whole campaign file, resolved."""

    name: str
    folder: Path  # of the campaign file
    source: tuple[str, ...] | None = None  # relative to `folder`
    stages: dict[str, Stage]  # parents first
    budget: Budget = Budget()

    @property
    def running(self) -> dict[str, Stage]:
        """The stages without the sweeps, whose variants run in their place."""
        return {name: stage for name, stage in self.stages.items() if not stage.sweep}
