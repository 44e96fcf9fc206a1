"""Turns what an input names into an `Input`, and checks its type."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from campaign.artifacts.types import TYPES, Artifact
from campaign.spec.changes import describe_input
from campaign.spec.goals import goal_by_name, split_goal
from campaign.spec.layers import same_name
from campaign.spec.problems import advice, listing, nearest, spelled
from campaign.spec.recipes import last_step
from campaign.spec.stage import Best, Input, Stage

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_HUB_MODEL = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?")
_HUB_DATASET = re.compile(
    r"datasets/(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/\w+/[\w.-]+|\w[\w.%-]*))?(/(?P<path>[^*?@]+))?"
)
_LABEL = re.compile(r"[\w-]+-[\w-]+", re.ASCII)  # of a variant
_COLLECTION = re.compile(r"\w[\w.-]*")
_STEP = re.compile(r"(?:(every)[-:= ]*|(?:step|checkpoint)[-_:= ]*)?(\d[\d_]{0,15})", re.IGNORECASE)


class Sources:
    """The stages and the folder that inputs can name. Methods raise ValueError with the user's message."""

    def __init__(self, stages: Mapping[str, Stage], folder: Path) -> None:
        self.stages = stages
        self.folder = folder
        self._guesses: dict[str, str | None] = {}

    @functools.cached_property
    def _outputs(self) -> dict[str, str]:
        return {f"{stage.name}.{name}": name for stage in self._written for name in stage.outputs}

    @property
    def _written(self) -> list[Stage]:
        return [stage for stage in self.stages.values() if not stage.variant]

    @functools.cached_property
    def _artifacts(self) -> dict[str, list[tuple[str, str]]]:
        index: dict[str, list[tuple[str, str]]] = {}
        for stage in self._written:
            for name, output in stage.outputs.items():
                index.setdefault(output.name.lower(), []).append((stage.name, name))
        return index

    def stage(self, typed: str) -> Stage:
        name = same_name(typed, self.stages)
        sweep, _, label = typed.partition("@")
        if name is None and _LABEL.fullmatch(label):  # `sweeps.py` sees whether there is such a variant
            return self.stage(sweep).model_copy(update={"name": f"{self.stage(sweep).name}@{label}"})
        if name is None:
            raise ValueError(f"there is no stage {typed}{advice(typed, self.stages)}")
        return self.stages[name]

    def resolve(self, source: Any, declared: str | None, reader: Stage) -> Input:
        """What `source` means to the stage `reader`, which wants the type `declared`, if any."""
        if isinstance(source, Input):
            found = source
        elif isinstance(source, os.PathLike):
            found = self._path(os.fspath(source), reader)
            if isinstance(source, Artifact):
                found = conform(found, [source.type], "it is given as")
        elif isinstance(source, str) and source.strip():
            found = self._parse(source, declared, reader)
        else:
            raise ValueError("expected a stage, an artifact, a path or hf://ORG/MODEL")
        return conform(found, [declared], "`type` says") if declared else found

    def ranked(self, source: Input, typed: str) -> Input:
        """`source`, to be taken from the variant that is best by `typed`, such as `lowest score.loss`."""
        if source.kind != "output":
            raise ValueError(
                "`best` chooses an output of a sweep, such as tune.hf, and no checkpoint or path"
            )
        goal, reference = split_goal(typed)
        stage, _, metric = (part.strip() for part in reference.partition("."))
        if not metric:
            raise ValueError(f"expected STAGE.METRIC, such as score.accuracy, not {typed:.60}")
        reference = f"{self.stage(stage).name}.{metric}"
        try:
            goal, is_sure = (goal, True) if goal else goal_by_name(metric)
        except ValueError as error:
            raise ValueError(f"{error}; write `lowest {reference}` or `highest {reference}`") from None
        best = Best(stage=self.stage(stage).name, metric=metric, goal=goal, assumed=not is_sure)
        return source.model_copy(update={"best": best})

    def _parse(self, text: str, declared: str | None, reader: Stage) -> Input:
        if url := _URL.fullmatch(text.strip()):
            return self._path(url[2], reader) if url[1].lower() == "file" else _remote(url[1].lower(), url[2])
        if "/" in text or text.startswith((".", "~")):
            return self._path(text, reader)
        on_disk = os.path.exists(self.folder / text)
        head, mark, tail = (part.strip() for part in re.split(r"([.@]|$)", text, maxsplit=1))
        name = same_name(head, self.stages)
        if name and on_disk and (name != head or name == reader.name):
            name = None
        label, after_label, rest = re.split(r"([.@]|$)", tail, maxsplit=1)
        if name and mark == "@" and _LABEL.fullmatch(label) and not _STEP.fullmatch(label):
            variant = self.stage(f"{name}@{label}")
            if after_label == "@":
                return self._checkpoint(variant, rest, declared)
            return self._output(variant, rest if after_label else None)
        if mark == "@" and (name or (not on_disk and _STEP.fullmatch(tail))):
            return self._checkpoint(self.stage(head), tail, declared)
        makers = [pair for pair in self._artifacts.get(text.strip().lower(), ()) if pair[0] != reader.name]
        if name and not (mark and (on_disk or makers) and not _output_name(self.stages[name], tail)):
            return self._output(self.stages[name], tail if mark else None)
        choices = [f"{stage}.{output}" for stage, output in makers]
        if on_disk:
            choices.append(f"./{text}")
        if len(choices) > 1:
            raise ValueError(f"{text} is ambiguous; write one of {listing(choices)}")
        if makers:
            return self._output(self.stages[makers[0][0]], makers[0][1])
        if not on_disk:
            self._refuse_near_miss(text, tail, reader)
        return self._path(text, reader)

    def _refuse_near_miss(self, text: str, tail: str, reader: Stage) -> None:
        """A missing path may be on the cluster, but a misspelt reference is not."""
        if text not in self._guesses:
            self._guesses[text] = nearest(text, [*self.stages, *self._outputs, *self._artifacts], 0.75)
        close = self._guesses[text]
        like_reference = re.match(r"checkpoint-\d", text) or tail in self._outputs.values()
        if close == text:  # only the reader's own output has this name
            close = None
        if close or like_reference or reader.site.is_local:
            others = [name for name in self._outputs if not name.startswith(f"{reader.name}.")]
            choices = f"; the outputs are {listing(others)}" if others else ""
            raise ValueError(
                f"{text} is not a stage, an output or an artifact, and {self.folder / text} does not exist"
                + (f"; did you mean {close}?" if close else choices)
            )

    def _output(self, stage: Stage, typed: str | None) -> Input:
        choices = listing(f"{stage.name}.{name}" for name in stage.outputs)
        if not stage.outputs:
            raise ValueError(
                f"{stage.name} declares no outputs; give it `outputs`, name a checkpoint as "
                f"{stage.name}@STEP, or use `after: [{stage.name}]` for order alone"
            )
        name = stage.main_output if typed is None else _output_name(stage, typed)
        if name is None:
            lack = "several outputs" if typed is None else f"no output {typed}"
            raise ValueError(f"{stage.name} has {lack}; choose from {choices}")
        return Input(kind="output", stage=stage.name, output=name, type=stage.outputs[name].type)

    def _checkpoint(self, stage: Stage, selector: str, declared: str | None) -> Input:
        match = _STEP.fullmatch(selector)
        if match is None:
            raise ValueError(f"expected {stage.name}@STEP or {stage.name}@every:N, not @{selector}")
        step, last = int(match[2].replace("_", "")), last_step(stage)
        if match[1] and step == 0:
            raise ValueError("the N of every:N must be at least 1")
        if last is not None and step > last:
            raise ValueError(f"{stage.name} ends at step {last}, so it never reaches step {step}")
        return Input(
            kind="every" if match[1] else "checkpoint",
            stage=stage.name,
            step=step,
            type="hf-checkpoint" if declared == "hf-checkpoint" else "dcp-checkpoint",
        )

    def _path(self, text: str, reader: Stage) -> Input:
        path = os.path.abspath(self.folder / os.path.expanduser(text))
        if reader.site.is_local and not os.path.exists(path):
            hint = "; variables are not expanded in paths" if "$" in text else ""
            if re.fullmatch(r"[\w-]+/[\w.-]+", text) and not (self.folder / text).parent.exists():
                hint = f"; for a model on the hub, write hf://{text}"
            raise ValueError(f"{path} does not exist{hint}")
        return Input(kind="path", location=path)


def _output_name(stage: Stage, typed: str) -> str | None:
    stored = {output.name: name for name, output in stage.outputs.items()}
    return spelled(typed, stage.outputs) or stored.get(typed)


def split_globus(location: str) -> tuple[str, str]:
    """`COLLECTION/PATH` as the collection's name or id, and an absolute path in it."""
    collection, _, path = location.partition("/")
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not _COLLECTION.fullmatch(collection) or not parts or ".." in parts or not path.isprintable():
        raise ValueError(f"expected globus://COLLECTION/PATH, with no `..`, not globus://{location}")
    return collection, "/" + "/".join(parts)


def split_hub_dataset(location: str) -> tuple[str, str | None, str]:
    """`datasets/ORG/NAME@REVISION/PATH` as the data set's name, its revision and a path in it."""
    match = _HUB_DATASET.fullmatch(location)
    if not match or ".." in location or not location.isprintable():
        raise ValueError(
            "expected hf://datasets/ORG/NAME, then @REVISION and /PATH if needed, where PATH is a file or "
            f"a folder and no glob; not hf://{location}"
        )
    return match["name"], match["revision"] and unquote(match["revision"]), (match["path"] or "").strip("/")


def _remote(scheme: str, rest: str) -> Input:
    if scheme == "globus":
        return Input(kind="globus", location="".join(split_globus(rest)))
    if scheme != "hf":
        raise ValueError(
            f"{scheme}:// is not supported; give a path, hf://ORG/MODEL, hf://datasets/ORG/NAME "
            "or globus://COLLECTION/PATH"
        )
    model = rest.rstrip("/")
    if model.startswith("datasets/"):
        split_hub_dataset(model)
        return Input(kind="hub", location=model, type="dataset")
    if not _HUB_MODEL.fullmatch(model) or ".." in model:
        raise ValueError(f"expected hf://ORG/MODEL or hf://ORG/MODEL@REVISION, not hf://{rest}")
    return Input(kind="hub", location=model, type="hf-checkpoint")


def conform(source: Input, wanted: Sequence[str], who: str, *, exact: bool = False) -> Input:
    """`source`, if it has one of the `wanted` types. A path without a type gets the first that fits."""
    choices = " or ".join(wanted)
    if source.type is not None:
        is_a_kind_of = any(issubclass(TYPES[source.type], TYPES[kind]) for kind in wanted)
        if source.type in wanted or (is_a_kind_of and not exact):
            return source
        raise ValueError(f"wrong type: {describe_input(source)} is {source.type}, but {who} {choices}")
    path = Path(source.location or "")
    if source.kind != "path" or not os.path.exists(path):
        return source.model_copy(update={"type": wanted[0]}) if len(wanted) == 1 else source
    flaws = []
    for kind in sorted(wanted, key=lambda kind: kind != "hf-checkpoint"):  # the strictest test first
        try:
            flaw = TYPES[kind](path).flaw()
        except OSError as error:
            flaw = f"cannot be read ({error.strerror})"
        if flaw is None:
            return source.model_copy(update={"type": kind})
        flaws.append(flaw)
    raise ValueError(f"wrong type: {who} {choices}, but {path} {flaws[0]}")
