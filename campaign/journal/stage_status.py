"""Whether each stage of the DAG is done, has failed, waits for another, or is ready for a job."""

from typing import Literal, NamedTuple, Protocol

from campaign.journal.snapshot import Snapshot
from campaign.journal.stage_version import StageVersion
from campaign.spec.stage import Input


class StageStatus(NamedTuple):
    """`blocked` waits for a stage that has failed or was stopped. `ready` should have a job."""

    state: Literal["done", "failed", "stopped", "blocked", "waiting", "transferring", "ready"]
    reason: str = ""

    @property
    def can_go_on(self) -> bool:
        return self.state in ("waiting", "transferring", "ready")


class CommittedFiles(Protocol):
    """The facts that are not in the journal, since one rename makes each of them true."""

    def has_outputs(self, stage: str, generation: int) -> bool: ...

    def has_held_copy(self, stage: str, generation: int, step: int) -> bool: ...

    def has_arrived(self, location: str) -> bool: ...


class StageStatuses:
    """Works out the status of a snapshot's stages on demand, each from its parents', and remembers it.

    A stage is done once its outputs are committed. `policy/attempt_result.py` decides when they may be.
    """

    def __init__(self, snapshot: Snapshot, files: CommittedFiles) -> None:
        self._snapshot, self._stages, self._files = snapshot, snapshot.plans.stages, files
        self._known: dict[str, StageStatus] = {}

    def of(self, name: str) -> StageStatus:
        # Parents first and without recursion, since a DAG can be thousands of stages deep.
        pending = [name]
        while pending:
            if unknown := [parent for parent in self._depends_on(pending[-1]) if parent not in self._known]:
                pending += unknown
            elif (next_name := pending.pop()) not in self._known:
                self._known.setdefault(next_name, self._compute_status(next_name))  # two threads may race
        return self._known[name]

    def _depends_on(self, name: str) -> list[str]:
        if name not in self._stages:
            return []
        stage = self._stages[name].stage
        return [*stage.parents, *(self._snapshot.plans.runs_of(name) if stage.is_template else ())]

    def _compute_status(self, name: str) -> StageStatus:
        version = self._stages.get(name)
        if version is None:
            return StageStatus("stopped", "It was removed from the campaign.")
        if version.stage.sweep:
            return self._status_of_variants(version.stage.variants)
        if (
            self._files.has_outputs(name, version.generation)
            or self._snapshot.history.generation(version).done
        ):
            return StageStatus("done")
        if failure := self._snapshot.failure(name):
            return StageStatus("failed", failure.reason)
        if version.stage.is_template and (summary := self._status_of_runs(version)):
            return summary
        if spent := self._snapshot.budget_stop(name):
            return StageStatus("stopped", spent.reason)
        if stop := self._snapshot.commands.stop(name):
            return StageStatus("stopped", f"Stopped by {stop.by}; `campaign run` continues it.")
        scorers = [name for source in version.stage.inputs.values() for name in source.stages[1:]]
        needs = [Input(kind="output", stage=parent) for parent in (*version.stage.after, *scorers)]
        waits = [self._wait_for(source) for source in (*version.stage.inputs.values(), *needs)]
        for state in ("failed", "blocked", "transferring", "waiting"):
            if found := next((wait for wait in waits if wait.state == state), None):
                return found
        return (
            StageStatus("waiting", "It waits for its runs.")
            if version.stage.is_template
            else StageStatus("ready")
        )

    def is_dropped(self, name: str) -> bool:
        """Whether a variant has failed, was stopped by its own name, or reads such a one.

        A stop of its whole sweep or campaign is a pause, and so is a spent budget.
        """
        state, version, commands = self.of(name).state, self._stages.get(name), self._snapshot.commands
        if version is None or not version.stage.variant or state == "done":
            return version is None and "@" in name
        stop, sweep = commands.stop(name), name.partition("@")[0]
        if stop and stop.number not in (commands.number("stop", sweep), commands.number("lost", name)):
            return True
        is_held_up = state in ("blocked", "stopped")
        return state == "failed" or (is_held_up and any(map(self.is_dropped, version.stage.parents)))

    def _status_of_variants(self, variants: tuple[str, ...]) -> StageStatus:
        """A sweep is done once it waits for no variant, if any is done."""
        states = {name: self._known[name].state for name in variants}
        done = sum(state == "done" for state in states.values())
        if any(self._known[name].can_go_on for name in variants):
            return StageStatus("waiting", "It waits for its variants.")
        if paused := [name for name in variants if states[name] != "done" and not self.is_dropped(name)]:
            reason = f"{paused[0]} has not finished; `campaign stop {paused[0]}` goes on without it."
            return StageStatus("stopped" if states[paused[0]] == "stopped" else "blocked", reason)
        if done:
            rest = len(variants) - done
            return StageStatus(
                "done", f"{rest} of its {len(variants)} variants did not finish." if rest else ""
            )
        if "failed" in states.values():
            return StageStatus("failed", "None of its variants has finished.")
        return StageStatus(
            "stopped" if "stopped" in states.values() else "blocked", "None of its variants has finished."
        )

    def _status_of_runs(self, template: StageVersion) -> StageStatus | None:
        """Once no more checkpoints will come, a stage that runs on every Nth is as good as its runs."""
        source = next(source for source in template.stage.inputs.values() if source.kind == "every")
        if self._known[source.stage or ""].state != "done" or self._snapshot.steps_without_a_run(template):
            return None
        runs = {name: self._known[name].state for name in self._snapshot.plans.runs_of(template.stage.name)}
        if not runs:
            return StageStatus(
                "failed", f"{source.stage} saved no checkpoint at a multiple of {source.step} steps."
            )
        if unfinished := [name for name, state in runs.items() if state != "done"]:
            going = any(self._known[name].can_go_on for name in unfinished)
            return None if going else StageStatus("blocked", f"Its run {unfinished[0]} has not finished.")
        return StageStatus("done")

    def _checkpoint_status(self, owner: StageVersion, step: int) -> StageStatus | None:
        name, generation = owner.stage.name, self._snapshot.history.generation(owner)
        in_doubt = step in generation.doubted and self._known[name].state != "done"
        if in_doubt or (generation.pending_rollback is not None and step > generation.pending_rollback):
            return None
        if step in generation.checkpoints or self._files.has_held_copy(name, owner.generation, step):
            return StageStatus("ready")
        if self._known[name].state == "done" or max(generation.checkpoints, default=0) > step:
            have = ", ".join(map(str, sorted(generation.checkpoints)[-8:])) or "none"
            why = f" ({generation.lost[step].reason})" if step in generation.lost else ""
            return StageStatus(
                "failed", f"{name} has passed step {step} and has no checkpoint there{why}; it has {have}."
            )
        return None

    def _wait_for(self, source: Input) -> StageStatus:
        if source.kind == "globus" and not self._files.has_arrived(source.location or ""):
            return StageStatus("transferring", f"It waits for globus://{source.location}.")
        if source.stage is None:
            return StageStatus("ready")
        parent = self._known[source.stage].state
        owner = self._stages.get(source.stage) if source.kind == "checkpoint" else None
        if owner and (known := self._checkpoint_status(owner, source.step or 0)):
            return known
        if parent == "done":
            return StageStatus("ready")
        if parent in ("failed", "stopped", "blocked"):
            words = {"failed": "has failed", "stopped": "is stopped", "blocked": "cannot start"}[parent]
            return StageStatus("blocked", f"It waits for {source.stage}, which {words}.")
        at_step = f"@{source.step}" if source.kind == "checkpoint" else ""
        return StageStatus("waiting", f"It waits for {source.stage}{at_step}.")
