"""A campaign at one moment: its plans, its operators' commands and its history. Immutable."""

from dataclasses import dataclass, field

from campaign.journal.commands import OperatorCommands
from campaign.journal.events import BudgetSpent, StageFailure
from campaign.journal.history import History
from campaign.journal.plans import Plans
from campaign.journal.stage_version import StageVersion


@dataclass(frozen=True)
class Snapshot:
    plans: Plans = field(default_factory=Plans)
    commands: OperatorCommands = field(default_factory=OperatorCommands)
    history: History = field(default_factory=History)

    def failure(self, name: str) -> StageFailure | None:
        """The stage's failure, unless a person has continued the stage since."""
        failure = self.history.generation(self.plans.stages[name]).failure
        return failure if failure and failure.last_command >= self.commands.number("continue", name) else None

    def budget_stop(self, name: str) -> BudgetSpent | None:
        """That the stage has run out of budget, unless it or a budget has been changed since."""
        plans, version = self.plans, self.plans.stages[name]
        spent = self.history.generation(version).budget_spent
        owner = plans.stages.get(name.partition("@")[0], version)  # whose budget a variant or a run shares
        changed = max(version.revision, owner.revision, plans.budget_revision)
        return spent if spent and spent.revision >= changed else None

    def steps_without_a_run(self, template: StageVersion) -> list[int]:
        """For a stage that runs on every Nth checkpoint: those that no run has been declared for."""
        stages = self.plans.stages
        return [
            step
            for source in template.stage.inputs.values()
            if source.kind == "every" and source.stage and source.stage in stages
            for step in sorted(self.history.generation(stages[source.stage]).checkpoints)
            if step % (source.step or 1) == 0 and f"{template.stage.name}@{step}" not in stages
        ]
