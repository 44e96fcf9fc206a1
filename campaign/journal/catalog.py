"""A campaign's artifacts, by name or by path."""

from dataclasses import dataclass
from pathlib import Path

from campaign.artifacts.manifest import manifest_path, read_outputs
from campaign.base.disk import Record, read_record
from campaign.base.errors import BadInput
from campaign.journal.folder_owners import campaign_writing_in
from campaign.journal.layout import RunDir, generation_name, is_run_directory
from campaign.journal.state import State

_MOST_CHOICES = 12


@dataclass(frozen=True)
class Entry:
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
        return read_record(self.manifest_file)


def entries(state: State) -> list[Entry]:
    """Outputs, trusted checkpoints, and our copies of those that their trainer has deleted."""
    found = []
    for name, last in state.last_generations.items():
        for generation in range(1, last + 1):
            current = name in state.declared and generation == last
            for step, path, manifest in _checkpoints(state, name, generation):
                found.append(Entry(name, generation, None, step, path, manifest, current))
            for output, artifact in read_outputs(state.run.outputs(name, generation)).items():
                path = artifact.path
                found.append(
                    Entry(name, generation, output, artifact.step, path, manifest_path(path), current)
                )
    return found


def _checkpoints(state: State, name: str, generation: int) -> list[tuple[int, Path, Path]]:
    run, declared = state.run, state.declared_as(name, generation)
    found = {
        step: (state.checkpoint_folder(declared) / relative, run.checkpoint_manifest(name, generation, step))
        for step, relative in state.generation(declared).checkpoints.items()
    }
    for folder in run.held.glob(f"{generation_name(name, generation)}@*"):
        step = int(folder.name.rpartition("@")[2])
        if copy := run.held_copy(name, generation, step):
            found[step] = (copy, manifest_path(copy))
    return [
        (step, *found[step])
        for step in sorted(found)
        if found[step][0].exists() or declared is state.declared.get(name)
    ]


def resolve(state: State, reference: str, among: list[Entry] | None = None) -> Entry:
    """`STAGE.OUTPUT`, `STAGE@STEP`, `STAGE`, a name such as `checkpoint-729-hf`, `STAGE/NAME`, or a path."""
    known = entries(state) if among is None else among
    current = [entry for entry in known if entry.current]
    main = state.declared[reference].stage.main_output if reference in state.declared else None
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
    related = [entry for entry in current if entry.stage == reference.replace("@", ".").partition(".")[0]]
    raise BadInput(
        f"{state.run.name} has no artifact {reference}; it has {_choices(related or current) or 'none yet'}"
    )


class Ambiguous(BadInput):
    pass


def _choices(found: list[Entry]) -> str:
    return ", ".join(
        ["..."] * (len(found) > _MOST_CHOICES) + [entry.reference for entry in found[-_MOST_CHOICES:]]
    )


def entry_at(path: Path) -> tuple[State, Entry] | None:
    """The artifact at this path, if it lies in the run directory or a checkpoint folder of any campaign."""
    path = path.resolve()
    folder = next(filter(is_run_directory, path.parents), None)
    run = RunDir(folder) if folder else campaign_writing_in(path)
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
    declared = state.declared_as(entry.stage, entry.generation)
    relative = None if entry.output else state.generation(declared).checkpoints.get(entry.step or 0)
    return state.checkpoint_folder(declared) / relative if relative else None


def find_manifest(path: Path, state: State | None = None) -> Record | None:
    """`state` is a campaign that may keep this checkpoint outside its run directory."""
    if manifest := read_record(manifest_path(path.resolve())):
        return manifest
    own = next((entry for entry in entries(state) if entry.path == path), None) if state else None
    other = None if own else entry_at(path)
    entry = own or (other[1] if other else None)
    return entry.manifest() if entry else None
