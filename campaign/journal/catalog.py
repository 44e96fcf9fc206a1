"""A campaign's artifacts, by name or by path."""

from dataclasses import dataclass
from pathlib import Path

from campaign.artifacts.manifest import manifest_path, read_manifest, read_outputs
from campaign.base.disk import Record
from campaign.base.errors import BadInput
from campaign.base.files import exists
from campaign.journal.folder_owners import owner_above
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State

_MOST_CHOICES = 12


@dataclass(frozen=True)
class Entry:
    """One output or checkpoint."""

    stage: str
    generation: int
    output: str | None  # None for a checkpoint
    step: int | None
    path: Path
    manifest_file: Path
    current: bool  # of the stage as it is declared now

    @property
    def reference(self) -> str:
        """As an input would name it."""
        stage = self.stage if self.current else f"{self.stage}~{self.generation}"
        return f"{stage}.{self.output}" if self.output else f"{stage}@{self.step}"

    def manifest(self) -> Record | None:
        return read_manifest(self.manifest_file)


def entries(state: State) -> list[Entry]:
    """Outputs, trusted checkpoints, and our copies of those that their trainer has deleted."""
    found = []
    for name, last in state.plans.last_generations.items():
        for generation in range(1, last + 1):
            current = name in state.plans.stages and generation == last
            for step, path, manifest in _checkpoints(state, name, generation):
                found.append(Entry(name, generation, None, step, path, manifest, current))
            for output, artifact in read_outputs(state.run.outputs(name, generation)).items():
                path = artifact.path
                found.append(
                    Entry(name, generation, output, artifact.step, path, manifest_path(path), current)
                )
    return found


def _checkpoints(state: State, name: str, generation: int) -> list[tuple[int, Path, Path]]:
    run, version = state.run, state.plans.of_generation(name, generation)
    found = {
        step: (
            state.run.checkpoint_folder(version) / relative,
            run.checkpoint_manifest(name, generation, step),
        )
        for step, relative in state.history.generation(version).checkpoints.items()
    }
    for step in run.held_steps(name, generation):
        if copy := run.held_copy(name, generation, step):
            found[step] = (copy, manifest_path(copy))
    return [
        (step, *found[step])
        for step in sorted(found)
        if version is state.plans.stages.get(name) or exists(found[step][0])
    ]


def resolve(state: State, reference: str, among: list[Entry] | None = None) -> Entry:
    """`STAGE.OUTPUT`, `STAGE@STEP`, `STAGE`, a name such as `checkpoint-729-hf`, `STAGE/NAME`, or a path."""
    known = entries(state) if among is None else among
    current = [entry for entry in known if entry.current]
    main = state.plans.stages[reference].stage.main_output if reference in state.plans.stages else None
    readings = (
        [entry for entry in known if entry.reference == reference],
        [
            entry
            for entry in current
            if entry.stage == reference and entry.output and main in (None, entry.output)
        ],
        [entry for entry in current if reference in (entry.path.name, f"{entry.stage}/{entry.path.name}")],
        [entry for entry in known if entry.path == Path(reference).resolve()],
    )
    matches = next(filter(None, readings), [])
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise Ambiguous(f"{reference} is ambiguous: name one of {_choices(matches)}")
    stage = reference.replace("@", ".").partition(".")[0]
    related = [entry for entry in current if entry.stage.partition("@")[0] == stage]
    raise BadInput(
        f"{state.run.name} has no artifact {reference}; it has {_choices(related or current) or 'none yet'}"
    )


class Ambiguous(BadInput):
    """A name fits several artifacts."""


def _choices(found: list[Entry]) -> str:
    shown = ", ".join(entry.reference for entry in found[-_MOST_CHOICES:])
    return f"..., {shown}" if len(found) > _MOST_CHOICES else shown


def entry_at(path: Path) -> tuple[State, Entry] | None:
    """The artifact at this path, if it lies in the run directory or a checkpoint folder of any campaign."""
    path = path.resolve()
    folder = next(filter(is_run_directory, path.parents), None)
    owner = None if folder else owner_above(path)
    run = RunDir(folder) if folder else owner and owner.run
    if run is None:
        return None
    state = State(run)
    for entry in entries(state):
        original = _original(state, entry)
        if path in (entry.path, original and original.resolve()):
            return state, entry
    return None


def _original(state: State, entry: Entry) -> Path | None:
    """Where the trainer wrote a checkpoint, of which the entry may be our copy."""
    version = state.plans.of_generation(entry.stage, entry.generation)
    relative = None if entry.output else state.history.generation(version).checkpoints.get(entry.step or 0)
    return state.run.checkpoint_folder(version) / relative if relative else None


def find_manifest(path: Path, state: State | None = None) -> Record | None:
    """`state` is a campaign that may keep this checkpoint outside its run directory."""
    if manifest := read_manifest(manifest_path(path.resolve())):
        return manifest
    own = next((entry for entry in entries(state) if entry.path == path), None) if state else None
    other = None if own else entry_at(path)
    entry = own or (other[1] if other else None)
    return entry.manifest() if entry else None
