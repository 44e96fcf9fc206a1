"""What the job and one attempt tell each other: what to run, why to stop, and how it ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from campaign.base.diagnosis import Diagnosis
from campaign.base.disk import Record
from campaign.logs.progress import Reading
from campaign.policy.attempt_result import InterruptionKind
from campaign.policy.failure_save import SaveTerms
from campaign.policy.watchdog import Watchdog
from campaign.spec.stage import Fault, Stage
from campaign.supervisor.attempt_reports import HiddenFailure
from campaign.supervisor.watch import TrainingProgress


@dataclass(frozen=True)
class Interruption:
    """Why the job wants a running attempt to end."""

    kind: InterruptionKind
    reason: str
    urgent: bool = False  # the time to save and leave is over
    signal: str | None = None  # to send if the stage names none


class FailureSave(NamedTuple):
    """How a save on failure went."""

    step: int | None  # None if the last checkpoint has to do
    seconds: float


class JobHooks(Protocol):
    """The job, as an attempt sees it."""

    @property
    def checkpoints_committed(self) -> int: ...

    @property
    def saving(self) -> bool: ...

    @property
    def grew_at(self) -> float | None: ...

    def poll(self, progress: TrainingProgress) -> None:
        """Called on each turn of the supervising loop, for the job to read commands and write its records."""

    def interruption(self, progress: TrainingProgress) -> Interruption | None: ...

    def scheduler_answers(self) -> bool: ...

    def take_reading(self, reading: Reading) -> None: ...

    def take_metrics(self, step: int | None, values: dict[str, float]) -> None:
        """Without a step, they are of the latest one."""

    def start_over(self) -> None:
        """The readings so far came from the log, and were not of training."""

    def take_mirror_step(self, step: int) -> None:
        """The trainer has resumed from the mirror at this step, which is past its checkpoint."""

    def take_stall(self, seconds: float) -> None: ...

    def failure_save_terms(self, progress: TrainingProgress) -> SaveTerms | str:
        """Or why the current step must not be saved."""

    def expect_failure_save(self, step: int) -> None: ...

    def record_drill(self, index: int, host: str) -> None: ...

    def record_straggler(self, host: str, reason: str) -> None: ...


@dataclass(frozen=True)
class AttemptSpec:
    """What an attempt is to run, and where."""

    number: int
    stage: Stage
    hosts: tuple[str, ...]
    argv: tuple[str, ...]
    env: Mapping[str, str]
    cwd: Path
    folder: Path  # for this attempt's host file and stop file
    next_lease: Path
    watchdog: Watchdog
    faults: Sequence[tuple[int, Fault]] = ()  # still to be injected, with their places in the drill
    drilled: Sequence[str] = ()  # hosts that earlier faults struck
    ready: Record = field(default_factory=lambda: {"warm": None, "pack": None})  # from `NodePreparer`

    @property
    def command(self) -> Record:
        return {"argv": list(self.argv), "env": dict(self.env), "cwd": str(self.cwd)}


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended, as far as the supervisor can tell. What follows from it is for the policy."""

    exit_code: int  # 0 only if every rank exited with 0
    diagnosis: Diagnosis
    interruption: Interruption | None = None
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    clean: bool = True  # every host confirmed that no rank is left
    launched: bool = True  # False if the launcher started no rank
    failure_save: FailureSave | None = None  # if one was tried

    # The first failure that a wrapper hid. `exit_code` is then 0, unless other ranks failed or had to be
    # killed. Helpers, the trainer's own workers and steps that the command lets fail are left out.
    hidden_failure: HiddenFailure | None = None
    # Every program of the command is a Python or does no work, and bash reported how each one ended.
    hides_nothing: bool = False
    # Some Python of the attempt, which may have been a mere helper, ended with an uncaught exception.
    uncaught_exception: bool = False
    # Something failed or hung, but only after every rank's main script had returned or called `exit(0)`:
    # each rank exited with 0, or was killed by a signal or hung while Python shut down. False in any doubt,
    # and for other programs. A script's other threads may still have been at work.
    on_way_out: bool = False
    # Work may follow the program that failed or hung, as in `train && convert`, a loop or a shell script.
    # With `on_way_out` it is False if that program is seen to be the command's last. False if nothing failed.
    rest_may_not_have_run: bool = False
