"""A campaign as the disk tells it, with no word from the scheduler."""

import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from campaign.artifacts.manifest import read_outputs
from campaign.artifacts.types import Artifact
from campaign.base.errors import BadInput
from campaign.journal.commands import OperatorCommands
from campaign.journal.event_log import Event, Journal
from campaign.journal.history import AttemptRecord, Generation, History
from campaign.journal.layout import RunDir, generation_name
from campaign.journal.slots import JobSlot, refresh_links
from campaign.journal.stage_version import StageVersion
from campaign.spec.stage import Input


class StageStatus(NamedTuple):
    """`blocked` waits for a stage that has failed or was stopped. `ready` should have a job."""

    state: Literal["done", "failed", "stopped", "blocked", "waiting", "transferring", "ready"]
    reason: str = ""

    @property
    def can_go_on(self) -> bool:
        return self.state in ("waiting", "transferring", "ready")


class State:
    """Reads only what is new at each `refresh`. Threads may share one."""

    def __init__(self, run: RunDir, writer: str = "driver") -> None:
        self.run = run
        self.declared: dict[str, StageVersion] = {}
        self.revision = 0
        self.orders = OperatorCommands()
        self.history = History()
        self.last_generations: dict[str, int] = {}  # of removed stages too
        self._versions: dict[tuple[int, str], StageVersion] = {}
        self._generations: dict[tuple[str, int], StageVersion] = {}
        self._journal = Journal(run.journal, writer)
        self._links: defaultdict[str, list[JobSlot]] = defaultdict(list)
        self._standings: dict[str, StageStatus] = {}
        self._lock = threading.RLock()
        self.refresh()

    def refresh_orders(self) -> None:
        """The cheap part of `refresh`, which a job does all the time."""
        with self._lock:
            while self.run.orders.path(number := self.orders.last + 1).exists():
                self.orders.apply(number, self.run.orders.read(number))
            while self.run.plans.path(self.revision + 1).exists():
                self._apply_plan(self.revision + 1)
            self._standings = {}

    def refresh(self) -> None:
        with self._lock:
            self._journal.feed(self.history.apply)
            self.refresh_orders()

    def _apply_plan(self, number: int) -> None:
        plan = self.run.plans.read(number)
        declared = {name: old for name, old in self.declared.items() if name not in plan["removed"]}
        for name, fields in plan["stages"].items():
            declared[name] = self._versions[number, name] = StageVersion.model_validate(
                {**fields, "revision": number}
            )
            self._generations[name, declared[name].generation] = declared[name]
            self.last_generations[name] = declared[name].generation
        self.declared, self.revision = declared, number

    def declare(
        self, stages: Mapping[str, StageVersion], removed: Sequence[str] = (), expected: int | None = None
    ) -> bool:
        """Write the plan after `expected`, or after the last one read. False if that number is taken."""
        fields = {
            name: new.model_dump(mode="json", exclude={"revision"}, exclude_defaults=True)
            for name, new in stages.items()
        }
        number = (self.revision if expected is None else expected) + 1
        won = self.run.plans.claim(number, {"time": time.time(), "stages": fields, "removed": list(removed)})
        self.refresh()
        return won

    def declared_in(self, revision: int, name: str) -> StageVersion:
        if revision > self.revision:
            self.refresh_orders()
        return self._versions[revision, name]

    def declared_as(self, name: str, generation: int) -> StageVersion:
        """The last declaration of that generation."""
        return self._generations[name, generation]

    def began_in(self, declared: StageVersion) -> int:
        """The plan that started this generation."""
        return min(
            revision
            for (revision, name), old in self._versions.items()
            if (name, old.generation) == (declared.stage.name, declared.generation)
        )

    def latest_source(self, origin: str) -> str | None:
        kin = [declared for declared in self.declared.values() if declared.origin == origin]
        return max(kin, key=lambda declared: declared.revision).source if kin else None

    def record(self, kind: str, about: StageVersion, /, **fields: Any) -> None:
        with self._lock:
            self.refresh()
            where = {"stage": about.stage.name, "generation": about.generation, "order": self.orders.last}
            self._journal.append({"event": kind, **where, **fields})
            self.refresh()

    def declaration(self, name: str) -> StageVersion:
        """For a name that a user typed."""
        if name not in self.declared:
            raise BadInput(f"{self.run.name} has no stage {name!r}; it has {', '.join(self.declared)}")
        return self.declared[name]

    def links(self, name: str) -> list[JobSlot]:
        with self._lock:
            refresh_links(self.run, name, self._links[name])
            return list(self._links[name])

    def generation(self, declared: StageVersion) -> Generation:
        return self.history.stages[declared.stage.name].generations[declared.generation]

    def attempts(self, declared: StageVersion) -> list[AttemptRecord]:
        attempts = self.history.stages[declared.stage.name].attempts
        return [attempt for attempt in attempts if attempt.generation == declared.generation]

    def checkpoint_folder(self, declared: StageVersion) -> Path:
        stage = declared.stage
        default = self.run.stage(stage.name) / generation_name("checkpoints", declared.generation)
        return Path(stage.checkpoints.path or default)

    def run_id(self, declared: StageVersion) -> str:
        """The same across restarts, so that a tracker sees one run, and new after a rollback."""
        turn = f"{declared.generation}-{len(self.generation(declared).rollbacks)}"
        return f"{self.run.id}-{declared.stage.name.replace('@', '-')}-{turn}"

    def readers_of(self, name: str, step: int) -> list[StageVersion]:
        wanted = ("checkpoint", name, step)
        return [
            declared
            for declared in self.declared.values()
            if any(
                (source.kind, source.stage, source.step) == wanted
                for source in declared.stage.inputs.values()
            )
        ]

    def has_checkpoint_readers(self, name: str) -> bool:
        sources = (source for declared in self.declared.values() for source in declared.stage.inputs.values())
        return any(source.stage == name and source.step is not None for source in sources)

    def steps_without_a_run(self, template: StageVersion) -> list[int]:
        """For a stage that runs on every Nth checkpoint: those that no run has been declared for."""
        return [
            step
            for source in template.stage.inputs.values()
            if source.kind == "every" and source.stage in self.declared
            for step in sorted(self.generation(self.declared[source.stage]).checkpoints)
            if step % (source.step or 1) == 0 and f"{template.stage.name}@{step}" not in self.declared
        ]

    def runs_of(self, template: str) -> list[str]:
        runs = [name for name in self.declared if name.startswith(f"{template}@")]
        return sorted(runs, key=lambda name: int(name.partition("@")[2]))

    def outputs(self, name: str) -> dict[str, Artifact]:
        return self.outputs_of(self.declared[name])

    def outputs_of(self, declared: StageVersion) -> dict[str, Artifact]:
        return read_outputs(self.run.outputs(declared.stage.name, declared.generation))

    def failure(self, name: str) -> Event | None:
        failure = self.generation(self.declared[name]).failure
        return failure if failure and failure["order"] >= self.orders.number("continue", name) else None

    def standing(self, name: str) -> StageStatus:
        with self._lock:
            # Parents first and without recursion, since a DAG can be thousands of stages deep.
            pending = [name]
            while pending:
                declared = self.declared.get(pending[-1])
                parents = [*declared.stage.parents] if declared else []
                parents += self.runs_of(pending[-1]) if declared and declared.stage.is_template else []
                if unknown := [parent for parent in parents if parent not in self._standings]:
                    pending += unknown
                elif (next_name := pending.pop()) not in self._standings:
                    self._standings[next_name] = self._judge(next_name)
            return self._standings[name]

    def _judge(self, name: str) -> StageStatus:
        declared = self.declared.get(name)
        if declared is None:
            return StageStatus("stopped", "It was removed from the campaign.")
        if self.run.outputs(name, declared.generation).exists():
            return StageStatus("done")
        if failure := self.failure(name):
            return StageStatus("failed", failure["reason"])
        if declared.stage.is_template and (summary := self._judge_runs(declared)):
            return summary
        if stop := self.orders.stop(name):
            return StageStatus("stopped", f"Stopped by {stop['by']}; `campaign run` continues it.")
        needs = [Input(kind="output", stage=parent) for parent in declared.stage.after]
        waits = [self._wait_for(source) for source in (*declared.stage.inputs.values(), *needs)]
        for state in ("failed", "blocked", "transferring", "waiting"):
            if found := next((wait for wait in waits if wait.state == state), None):
                return found
        return (
            StageStatus("waiting", "It waits for its runs.")
            if declared.stage.is_template
            else StageStatus("ready")
        )

    def _judge_runs(self, template: StageVersion) -> StageStatus | None:
        """Once no more checkpoints will come, a stage that runs on every Nth is as good as its runs."""
        source = next(source for source in template.stage.inputs.values() if source.kind == "every")
        if self._standings[source.stage or ""].state != "done" or self.steps_without_a_run(template):
            return None
        runs = {name: self._standings[name].state for name in self.runs_of(template.stage.name)}
        if not runs:
            return StageStatus(
                "failed", f"{source.stage} saved no checkpoint at a multiple of {source.step} steps."
            )
        if unfinished := [name for name, state in runs.items() if state != "done"]:
            going = any(self._standings[name].can_go_on for name in unfinished)
            return None if going else StageStatus("blocked", f"Its run {unfinished[0]} has not finished.")
        return StageStatus("done")

    def _checkpoint_standing(self, owner: StageVersion, step: int) -> StageStatus | None:
        name, generation = owner.stage.name, self.generation(owner)
        in_doubt = step in generation.doubted and self._standings[name].state != "done"
        if in_doubt or (generation.pending_rollback is not None and step > generation.pending_rollback):
            return None
        if step in generation.checkpoints or self.run.held_checkpoint(name, owner.generation, step).exists():
            return StageStatus("ready")
        if self._standings[name].state == "done" or max(generation.checkpoints, default=0) > step:
            have = ", ".join(map(str, sorted(generation.checkpoints)[-8:])) or "none"
            why = f" ({generation.lost[step]})" if step in generation.lost else ""
            return StageStatus(
                "failed", f"{name} has passed step {step} and has no checkpoint there{why}; it has {have}."
            )
        return None

    def _wait_for(self, source: Input) -> StageStatus:
        if source.kind == "globus" and not self.run.arrival(source.location or "").exists():
            return StageStatus("transferring", f"It waits for globus://{source.location}.")
        if source.stage is None:
            return StageStatus("ready")
        parent = self._standings[source.stage].state
        owner = self.declared.get(source.stage) if source.kind == "checkpoint" else None
        if owner and (known := self._checkpoint_standing(owner, source.step or 0)):
            return known
        if parent == "done":
            return StageStatus("ready")
        if parent in ("failed", "stopped", "blocked"):
            words = {"failed": "has failed", "stopped": "is stopped", "blocked": "cannot start"}[parent]
            return StageStatus("blocked", f"It waits for {source.stage}, which {words}.")
        return StageStatus(
            "waiting", f"It waits for {source.stage}{f'@{source.step}' * (source.kind == 'checkpoint')}."
        )
