"""What every scheduler client takes, returns and promises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Protocol, runtime_checkable

JobState = Literal["queued", "running", "ended", "unknown"]
Ending = Literal["completed", "failed", "cancelled", "walltime", "preempted", "node-failure"]
ErrorKind = Literal["refused", "deferred", "unanswered"]  # stored with each failed submission


@dataclass(frozen=True)
class SetupHooks:
    """Shell lines around a job's set-up. A client that does not use `job_script` may leave them all out."""

    first: tuple[str, ...] = ()  # before anything changes the environment
    before: tuple[str, ...] = ()  # between `base_env` and `setup`
    after: tuple[str, ...] = ()  # between `setup` and `env`


@dataclass(frozen=True)
class JobRequest:
    """One allocation to ask for. Only `directives`, `select` and `setup` are syntax; the rest stays text."""

    name: str  # letters, digits, `.`, `_` and `-`
    command: tuple[str, ...]  # executed once, on the first node
    nodes: int
    walltime: float  # seconds
    log: Path  # stdout and stderr, written as the job runs
    workdir: Path
    after: str | None = None  # start once this job has ended, however it ends
    exclude: tuple[str, ...] = ()  # short host names
    queue: str | None = None  # a PBS queue or a Slurm partition
    account: str | None = None
    directives: tuple[str, ...] = ()  # the site's own, without `#SBATCH` or `#PBS`, such as `-C gpu`
    select: str = ""  # PBS: resources of each chunk, such as `system=polaris`
    setup: tuple[str, ...] = ()  # shell lines that run before the command, such as `module load x`
    base_env: Mapping[str, str] = field(default_factory=dict)  # exported before `setup`; PATH is added to
    env: Mapping[str, str] = field(default_factory=dict)  # exported after `setup`
    survive_node_loss: bool = False  # keep the job when one of its nodes dies
    fewest_nodes: int | None = None  # what will do where fewer than `nodes` are usable
    max_nodes: int | None = None  # PBS: the most that the queue takes, with extra nodes for excluded hosts
    min_walltime: float | None = None  # the scheduler may shorten the job to this, to start it sooner
    likely_hosts: tuple[str, ...] = ()  # PBS: excluded hosts that the job will probably be given all the same
    lost_hosts: tuple[str, ...] = ()  # PBS: excluded hosts that have died, which it may not know yet
    umask: int | None = None  # by default the submitter's
    hooks: SetupHooks = SetupHooks()
    mail: str | None = None  # addresses that the scheduler mails if the job fails or it aborts the job


@dataclass(frozen=True)
class JobInfo:
    """What the scheduler says of one job."""

    id: str
    state: JobState  # a job that is only completing has ended; one that the scheduler forgot has too
    name: str | None = None
    ending: Ending | None = None  # when it has ended and the scheduler says how
    exit_code: int | None = None
    reason: str = ""  # the scheduler's own words, such as why it is pending
    stuck: bool = False  # queued in a way that only a person, or a new submission, can mend
    held: bool = False  # stuck because a person asked for a hold, which is theirs to lift
    blocked: bool = False  # queued behind a limit that waiting will not lift, such as a spent allocation
    # The rest is None where the scheduler does not say. Times are epoch seconds.
    nodes: int | None = None  # that it has, had or asks for
    submitted: float | None = None
    expected_start: float | None = None  # the scheduler's estimate, while it is queued
    started: float | None = None
    deadline: float | None = None  # while it runs; an administrator or a preemption may move it
    ended: float | None = None
    preempted: bool = False  # told to make way for another job; if it still runs, then until `deadline`


@dataclass(frozen=True)
class Allocation:
    """The job that this process runs in."""

    job: str
    hosts: tuple[str, ...]  # each once, in the scheduler's order and spelling; the first runs the script
    deadline: float | None  # epoch seconds; None if the scheduler does not say


class SchedulerError(Exception):
    """A call to the scheduler failed. The message quotes what the scheduler said.

    Raise one of the three subclasses. An error of no particular kind counts as unanswered, because
    that is the safe guess: the job is looked for before it is submitted again.
    """

    kind: ClassVar[ErrorKind] = "unanswered"


class Refused(SchedulerError):
    """Nothing was done, and asking again will not help."""

    kind = "refused"


class Deferred(SchedulerError):
    """Nothing was done, but it may work later or elsewhere: a queue limit, or no client on this host."""

    kind = "deferred"


class QueueFull(Deferred):
    """The user has as many jobs as the queue allows, so there will be room when one of them has ended."""


class Unanswered(SchedulerError):
    """No clear answer came. What was asked for may have happened."""

    kind = "unanswered"


class Scheduler(Protocol):
    """A batch system. Every call has a time limit, and works on jobs that other processes submitted."""

    def script(self, request: JobRequest) -> str:
        """The exact text that `submit` sends. Needs no cluster."""

    def submit(self, request: JobRequest) -> str:
        """Queue a job that is never rerun, and return its id."""

    def status(self, ids: Sequence[str]) -> dict[str, JobInfo]:
        """An entry for each id, from one query where possible. Silence gives `unknown`, never an error."""

    def find(self, name: str) -> list[JobInfo]:
        """Jobs of exactly this name that are queued or running. Raises when it cannot tell."""

    def cancel(self, job: str, name: str) -> None:
        """End the job if it has this name. One that has ended or has another name is left alone."""

    def exclude(self, job: str, request: JobRequest) -> None:
        """Make a queued job follow `request.exclude`, as far as it can without being stranded.

        It is called again with the same list for a job that may shrink, whose size can then be changed.
        """

    def release(self, job: str) -> None:
        """Let a queued job start without waiting for its predecessor to drain, where that is possible."""

    def allocation(self) -> Allocation | None:
        """The job that this process runs in, if any."""


@runtime_checkable
class MailsAtEnd(Protocol):
    """A scheduler for which a job that exits with an error is no reason to send mail."""

    def mail_at_end(self, job: str) -> None:
        """Have the end of this running job mailed, however it ends."""
