"""The stages as they have been declared. Each numbered plan adds, replaces or removes some."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

from campaign.base.disk import Record
from campaign.journal.stage_version import StageVersion, read_version


@dataclass(frozen=True)
class Plans:
    revision: int = 0  # the number of the last plan read
    stages: Mapping[str, StageVersion] = field(default_factory=dict)  # as they are now, parents first
    last_generations: Mapping[str, int] = field(default_factory=dict)  # of removed stages too
    _by_revision: Mapping[tuple[int, str], StageVersion] = field(default_factory=dict)
    _by_generation: Mapping[tuple[str, int], StageVersion] = field(default_factory=dict)

    def followed_by(self, records: Iterable[Record]) -> "Plans":
        revision, stages, last = self.revision, dict(self.stages), dict(self.last_generations)
        by_revision, by_generation = dict(self._by_revision), dict(self._by_generation)
        for revision, plan in enumerate(records, self.revision + 1):
            for name in plan["removed"]:
                stages.pop(name, None)
            for name, stored in plan["stages"].items():
                version = stages[name] = read_version(stored, revision)
                by_revision[revision, name] = by_generation[name, version.generation] = version
                last[name] = version.generation
        return Plans(revision, MappingProxyType(stages), MappingProxyType(last), by_revision, by_generation)

    def in_revision(self, revision: int, name: str) -> StageVersion:
        """The stage as that plan declared it."""
        return self._by_revision[revision, name]

    def of_generation(self, name: str, generation: int) -> StageVersion:
        """The last version of that generation."""
        return self._by_generation[name, generation]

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
        """The frozen copy of the stage that was last declared in this way."""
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
        runs = [name for name in self.stages if name.startswith(f"{template}@")]
        return sorted(runs, key=lambda name: int(name.partition("@")[2]))
