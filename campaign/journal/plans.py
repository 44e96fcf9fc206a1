"""The stages as the plans define them. Each numbered plan adds, replaces or removes some.

A plan may instead record which variant a stage takes for an input with `best`. That choice is applied to
every version of the same generation.

A plan whose record is lost may have said anything about any stage. So no stage is shown until a later plan
restates them: one that was written from a campaign file, or by `--update` to mend the loss.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from campaign.base.disk import Record
from campaign.base.errors import CampaignError
from campaign.journal.stage_version import StageVersion, read_choice, read_version, with_additions
from campaign.spec.stage import BestChoice, Budget


class PlanLost(CampaignError):
    """The record of a plan is gone, and no later plan makes up for it."""


@dataclass(frozen=True)
class Plans:
    """The stages after the plans read so far, and every earlier version of them. Immutable."""

    revision: int = 0  # the number of the last plan read
    stages: Mapping[str, StageVersion] = field(default_factory=dict)  # as they are now, parents first
    last_generations: Mapping[str, int] = field(default_factory=dict)  # of removed stages too
    lost: tuple[int, ...] = ()  # the lost plans that no later one makes up for
    has_gaps: bool = False  # some plan is lost, made up for or not
    budget: Budget = field(default_factory=Budget)  # the campaign's
    budget_revision: int = 0  # the plan that last changed it
    readable: Mapping[str, StageVersion] = field(default_factory=dict)  # also those that a loss hides
    _by_revision: Mapping[tuple[int, str], StageVersion] = field(default_factory=dict)
    _by_generation: Mapping[tuple[str, int], StageVersion] = field(default_factory=dict)
    _last: Mapping[str, int] = field(default_factory=dict)  # `last_generations`, even during a loss
    _choices: Mapping[tuple[str, int], Mapping[str, BestChoice]] = field(default_factory=dict)

    def followed_by(self, records: Iterable[Record | None]) -> "Plans":
        """None stands for a plan that is lost."""
        revision, stages, last = self.revision, dict(self.readable), dict(self._last)
        by_revision, by_generation = dict(self._by_revision), dict(self._by_generation)
        lost, has_gaps = self.lost, self.has_gaps
        budget, budget_revision = self.budget, self.budget_revision
        choices = dict(self._choices)
        for revision, plan in enumerate(records, self.revision + 1):
            if plan is None:
                lost, has_gaps = (*lost, revision), True
                continue
            if "budget" in plan and plan["budget"]["node_hours"] != budget.node_hours:
                budget, budget_revision = Budget(node_hours=plan["budget"]["node_hours"]), revision
            versions = {
                name: read_version(with_additions(stored, plan.get("additions", {}).get(name, {})), revision)
                for name, stored in plan["stages"].items()
            }
            if lost and (plan.get("mends") or any(each.origin == "file" for each in versions.values())):
                stages = _still_valid(stages, versions, max(lost))
                lost = ()
            for name in plan["removed"]:
                stages.pop(name, None)
            for name, stored in plan.get("choices", {}).items():
                made = {key: read_choice(each) for key, each in stored["inputs"].items()}
                chooser = name, stored["generation"]
                choices[chooser] = {**choices.get(chooser, {}), **made}
                versions |= {name: stages[name]} if name in stages else {}
            stages |= versions
            for name, written in versions.items():
                version = _decided(written, choices.get((name, written.generation), {}), stages)
                stages[name] = by_revision[version.revision, name] = version
                by_generation[name, version.generation], last[name] = version, version.generation
        shown = _parents_first(stages) if has_gaps else stages
        return Plans(
            revision=revision,
            stages=MappingProxyType({} if lost else shown),
            last_generations=MappingProxyType({} if lost else last),
            lost=lost,
            has_gaps=has_gaps,
            budget=budget,
            budget_revision=budget_revision,
            readable=MappingProxyType(stages),
            _by_revision=by_revision,
            _by_generation=by_generation,
            _last=last,
            _choices=choices,
        )

    def loss(self) -> PlanLost:
        numbers = ", ".join(f"plans/{number:06d}" for number in self.lost) or "a plan"
        return PlanLost(
            f"The record of {numbers} is lost, as after a purge of old files. `campaign run FILE --update`, "
            "or update=True in a script, takes the stages from the file again and keeps their checkpoints."
        )

    def require_whole(self) -> None:
        if self.lost:
            raise self.loss()

    def in_revision(self, revision: int, name: str) -> StageVersion:
        """The stage as that plan defined it. If the plan is lost, as the nearest later one does."""
        if version := self._by_revision.get((revision, name)):
            return version
        versions = self._versions_of(name)
        return next((each for each in versions if each.revision > revision), versions[-1])

    def of_generation(self, name: str, generation: int) -> StageVersion:
        """The last version of that generation. If its plans are lost, the nearest later one stands in."""
        if version := self._by_generation.get((name, generation)):
            return version
        versions = self._versions_of(name)
        nearest = next((each for each in versions if each.generation > generation), versions[-1])
        return nearest.model_copy(update={"generation": generation})

    def _versions_of(self, name: str) -> list[StageVersion]:
        versions = [version for (_, other), version in self._by_revision.items() if other == name]
        if not versions:
            raise self.loss()
        return versions

    def highest_generation(self, name: str) -> int:
        """In the plans that can be read; 0 if none names the stage."""
        return self._last.get(name, 0)

    def last_version(self, name: str) -> StageVersion | None:
        """Also of a stage that was removed, which goes on where it was if it comes back."""
        return (
            self.of_generation(name, self.last_generations[name]) if name in self.last_generations else None
        )

    def first_revision(self, version: StageVersion) -> int:
        """The plan that started this version's generation."""
        return min(
            revision
            for (revision, name), old in self._by_revision.items()
            if (name, old.generation) == (version.stage.name, version.generation)
        )

    def latest_source(self, origin: str) -> str | None:
        """The frozen copy of the stage that was last defined in this way."""
        alike = [version for version in self.stages.values() if version.origin == origin]
        return max(alike, key=lambda version: version.revision).source if alike else None

    def readers_of(self, name: str, step: int) -> list[StageVersion]:
        """The stages that have this checkpoint as an input."""
        wanted = ("checkpoint", name, step)
        return [
            version
            for version in self.stages.values()
            if any((each.kind, each.stage, each.step) == wanted for each in version.stage.inputs.values())
        ]

    def has_checkpoint_readers(self, name: str) -> bool:
        sources = (source for version in self.stages.values() for source in version.stage.inputs.values())
        return any(source.stage == name and source.step is not None for source in sources)

    def runs_of(self, template: str) -> list[str]:
        """The runs of a stage that runs on every Nth checkpoint, by step."""
        steps = (name.removeprefix(f"{template}@") for name in self.stages if name.startswith(f"{template}@"))
        return [f"{template}@{step}" for step in sorted(filter(str.isdecimal, steps), key=int)]

    def members_of(self, name: str) -> list[str]:
        """The stage, its variants, and the runs per checkpoint of all those."""
        variants = self.stages[name].stage.variants if name in self.stages else ()
        return [member for each in (name, *variants) for member in (each, *self.runs_of(each))]


def _decided(
    version: StageVersion, choices: Mapping[str, BestChoice], stages: Mapping[str, StageVersion]
) -> StageVersion:
    """With the choices that were made for its inputs. Only after a lost plan can one not fit."""
    if not choices:
        return version
    inputs = dict(version.stage.inputs)
    for key, choice in choices.items():
        if key in inputs and inputs[key].best and {choice.winner, choice.scorer} <= stages.keys():
            inputs[key] = inputs[key].decided(choice)
    return version.model_copy(update={"stage": version.stage.model_copy(update={"inputs": inputs})})


def _still_valid(
    earlier: Mapping[str, StageVersion], restated: Mapping[str, StageVersion], last_lost: int
) -> dict[str, StageVersion]:
    """Of the stages that were read before a plan that restates them, those that no lost plan has removed."""

    def is_valid(name: str, old: StageVersion) -> bool:
        if old.origin != "every":
            return old.origin != "file"
        template = name.rpartition("@")[0]
        before, now = earlier.get(template), restated.get(template)
        return old.revision > last_lost or bool(before and now and before.generation == now.generation)

    return {name: old for name, old in earlier.items() if is_valid(name, old)}


def _parents_first(stages: Mapping[str, StageVersion]) -> dict[str, StageVersion]:
    """A stage whose parent was only in a lost plan is left out, until that parent is defined again."""
    ordered: dict[str, StageVersion] = {}
    while True:
        count = len(ordered)
        for name, version in stages.items():
            if name not in ordered and version.stage.parents <= ordered.keys():
                ordered[name] = version
        if len(ordered) == count:
            return ordered
