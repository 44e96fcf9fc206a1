"""Finds the futures in a call's arguments, and turns the arguments into a stage's inputs."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from parsl.data_provider.files import File as ParslFile
from parsl.dataflow.dependency_resolvers import DependencyResolver

from campaign.artifacts.types import TYPES, Artifact
from campaign.base.errors import BadInput
from campaign.chain.environment import variable
from campaign.spec.stage import Stage
from campaign.workflow.executor import CampaignExecutor
from campaign.workflow.files import LocatedFile, local_path, without_files
from campaign.workflow.futures import BestVariant, StageFile, StageFuture
from campaign.workflow.observer import Outputs

Kind = type[Artifact] | None

_COLLECTIONS = (list, tuple, set, frozenset)


def leaves(value: Any) -> Iterator[Any]:
    """What nested lists, tuples, sets and dicts hold, their keys too."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, (dict, *_COLLECTIONS)):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += reversed([*value, *value.values()] if isinstance(value, dict) else [*value])


def declared_stage(value: Any, executor: CampaignExecutor) -> Stage | None:
    """The stage that the value is a future of, if this executor has it on the disk already.

    One that has waited for an ordinary app is passed on as its result, unless it has variants.
    """
    future = value.producer if isinstance(value, StageFile | BestVariant) else value
    if not isinstance(future, StageFuture) or future._executor is not executor:
        return None
    if future._stage is None and future.done() and not future.exception():
        stage = executor.state.stage_named(future.task_record["func_name"]).stage
        return stage if stage.sweep or isinstance(value, BestVariant) else None
    return future._stage


def awaited(value: Any, executor: CampaignExecutor, resolver: DependencyResolver) -> list[Future[Any]]:
    """The futures in the value that only a driver can wait for. `resolver` may know more kinds of holder."""
    futures: list[Future[Any]] = []
    for leaf in leaves(value):
        if isinstance(leaf, BestVariant) and leaf.scorer in executor.deferred:
            futures.append(executor.deferred[leaf.scorer])
        if not declared_stage(leaf, executor):
            held = leaf.producer if isinstance(leaf, BestVariant) else leaf
            futures += [held] if isinstance(held, Future) else resolver.traverse_to_gather(held)
    return futures


def artifact_annotations(func: Callable[..., Any]) -> dict[str, type[Artifact]]:
    by_name = {kind.__name__: kind for kind in TYPES.values()}
    found = {
        name: by_name.get(annotation.rpartition(".")[2]) if isinstance(annotation, str) else annotation
        for name, annotation in inspect.get_annotations(func).items()
    }
    return {name: kind for name, kind in found.items() if kind in by_name.values() and kind}


class Wiring:
    """Turns a call's arguments into the stage's inputs, and into what its function sees of them."""

    def __init__(
        self, executor: CampaignExecutor, stage: str, resolver: DependencyResolver, locates_files: bool
    ) -> None:
        self.inputs: dict[str, Any] = {}
        self.after: list[str] = []
        self.located: set[str] = set()  # the paths of the `File`s that the function has used
        self.variables: set[str] = set()  # that the function got in place of a variant's path
        self._executor, self._stage, self._resolver = executor, stage, resolver
        self._locates_files = locates_files

    def connect(self, name: str, value: Any, kind: Kind) -> Any:
        """An argument, or an item of a list of futures. Here artifacts and paths are inputs too."""
        if isinstance(value, list | tuple) and any(isinstance(item, Future | Artifact) for item in value):
            return _like(value, [self.connect(f"{name}_{n}", item, kind) for n, item in enumerate(value)])
        is_connected = declared_stage(value, self._executor)
        value = self.resolve(name, value, kind)
        if is_connected:
            return value
        if isinstance(value, Artifact):
            if kind and not isinstance(value, kind):
                raise BadInput(
                    f"{self._stage}: {name} has to be a {kind.type}, and {value} is a {value.type}"
                )
            self._add_input(name, value)
        elif kind and isinstance(value, str | os.PathLike):
            self._add_input(name, {"from": value, "type": kind})
            path = Path(value)
            return kind(path.resolve() if path.exists() else Path(f"${variable('INPUT', name)}"))
        return value

    def resolve(self, name: str, value: Any, kind: Kind) -> Any:
        """The value with every future and `File` in it replaced. Each stage's future becomes an input."""
        if parent := declared_stage(value, self._executor):
            if isinstance(value, StageFile):
                return self._connect_file(name, parent, value)
            best = value.metric if isinstance(value, BestVariant) else None
            return self._connect_stage(name, parent, value._output, kind, best)
        if isinstance(value, BestVariant):
            raise BadInput(f"{self._stage}: {name} is the best of a sweep in another campaign")
        if isinstance(value, Future):
            result = value.result()
            if kind and isinstance(result, Outputs):
                fitting = [output for output in result.values() if output.type == kind.type]
                result = fitting[0] if len(fitting) == 1 else result
            return self.resolve(name, result, kind)
        if isinstance(value, ParslFile):
            return LocatedFile(value, lambda: self._locate(value)) if self._locates_files else value
        if not any(map(self._needs_replacing, leaves(value))):
            return value
        if isinstance(value, dict):
            resolved = copy.copy(value)  # which keeps its class
            resolved.clear()
            for number, (key, item) in enumerate(value.items()):
                label = key if isinstance(key, str | int | float) else number
                key = self.resolve(f"{name}_key_{number}", key, None)
                resolved[key] = self.resolve(f"{name}_{_safe(label)}", item, kind)
            return resolved
        if isinstance(value, _COLLECTIONS):
            items = sorted(value, key=self._order) if isinstance(value, set | frozenset) else value
            return _like(value, [self.resolve(f"{name}_{n}", item, kind) for n, item in enumerate(items)])
        return self._resolver.traverse_to_unwrap(value)

    def connect_keywords(self, keywords: dict[str, Any], kind: Kind) -> dict[str, Any]:
        """What `**kwargs` has gathered. An input is named by its keyword."""
        return {key: self.resolve(_safe(key), value, kind) for key, value in keywords.items()}

    def _needs_replacing(self, leaf: Any) -> bool:
        return isinstance(leaf, Future | ParslFile | BestVariant) or bool(
            self._resolver.traverse_to_gather(leaf)
        )

    def _order(self, item: Any) -> list[str]:
        """A set's inputs need the same names each time that the script runs."""
        return [
            f"{stage.name}.{leaf._output}" if (stage := declared_stage(leaf, self._executor)) else ""
            for leaf in leaves(item)
        ]

    def _locate(self, file: ParslFile) -> str:
        path = local_path(file, self._stage)
        self.located.add(path)
        return path

    def _add_input(self, name: str, source: Any) -> None:
        if name in self.inputs:
            raise BadInput(f"{self._stage}: two arguments would both be the input {name}; rename one")
        self.inputs[name] = source

    def _committed_path(self, parent: Stage, output: str) -> Path:
        state = self._executor.state
        folder = state.run.outputs(parent.name, state.plans.stages[parent.name].generation)
        return folder / parent.outputs[output].name

    def _connect_file(self, name: str, parent: Stage, future: StageFile) -> ParslFile:
        """A file that only a driver would copy to its path is read where it was committed."""
        path, output = local_path(future.file_obj, self._stage), future._output
        if output is None or output not in parent.outputs:
            self.after.append(parent.name)
        else:
            self._add_input(name, {"from": f"{parent.name}.{output}"})
            if not os.path.isabs(parent.outputs[output].place or ""):
                path = str(self._committed_path(parent, output))
        return LocatedFile(future.file_obj, lambda: path)

    def _connect_stage(
        self, name: str, parent: Stage, output: str | None, kind: Kind, best: str | None = None
    ) -> Any:
        """The function gets the artifact with the path that it will have. For a sweep that is a variable."""
        offered = without_files(parent.outputs)
        if not offered and kind is None and best is None:
            self.after.append(parent.name)
            return None
        fitting = [key for key, candidate in offered.items() if kind and candidate.type == kind.type]
        output = output or (fitting[0] if len(fitting) == 1 else parent.main_output)
        if output is None:
            choices = ", ".join(f"{key} ({candidate.type})" for key, candidate in offered.items()) or "none"
            raise BadInput(
                f"{self._stage}: name the output of {parent.name} that {name} is, as in future['x']; "
                f"it has {choices}"
            )
        self._add_input(name, {"from": f"{parent.name}.{output}", "type": kind and kind.type, "best": best})
        path = self._committed_path(parent, output)
        if parent.sweep:
            self.variables.add(str(path := Path(f"${variable('INPUT', name)}")))
        return TYPES[parent.outputs[output].type](path, parent.name)


def _like(collection: Any, items: list[Any]) -> Any:
    is_named_tuple = isinstance(collection, tuple) and hasattr(collection, "_make")
    return collection._make(items) if is_named_tuple else type(collection)(items)


def _safe(key: object) -> str:
    """A dict's key as part of an input's name."""
    return re.sub(r"\W", "_", str(key), flags=re.ASCII)
