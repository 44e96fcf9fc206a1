"""One version of a stage in one campaign: what it has done so far, and a way to add to its journal."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from campaign.chain.notify import announce
from campaign.journal.events import Event
from campaign.journal.history import AttemptRecord, Generation
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.spec.stage import Stage


@dataclass(frozen=True)
class StageRun:
    """The properties follow the state's latest snapshot. `slot` and `job` are those of the job that acts."""

    state: State
    version: StageVersion
    slot: int | None = None
    job: str | None = None
    short_walltime: float | None = None  # of a job that a budget has made too short for the usual grace

    @cached_property
    def stage(self) -> Stage:
        stage = self.version.stage
        return stage.model_copy(update={"walltime": self.short_walltime}) if self.short_walltime else stage

    @property
    def name(self) -> str:
        return self.version.stage.name

    @property
    def dir(self) -> RunDir:
        return self.state.run

    @property
    def generation(self) -> Generation:
        return self.state.history.generation(self.version)

    @property
    def attempts(self) -> list[AttemptRecord]:
        return self.state.history.attempts(self.version)

    @property
    def last_continue(self) -> int:
        """The command by which a person last continued the stage. Retry limits count from there."""
        return self.state.commands.number("continue", self.name)

    @property
    def checkpoint_folder(self) -> Path:
        return self.dir.checkpoint_folder(self.version)

    def manifest_file(self, step: int) -> Path:
        return self.dir.checkpoint_manifest(self.name, self.version.generation, step)

    def latest(self) -> "StageRun":
        """The same, for the stage as it is declared now."""
        return replace(self, version=self.state.plans.stages[self.name])

    def record(self, event: Event) -> None:
        """Add the event to the journal, and notify the user if it is of a kind that they want."""
        announce(self.state, self.version, replace(event, slot=self.slot, job=self.job))
