"""One call of a `stage_app`: from its arguments, Parsl's own keywords among them, to a stage on the disk."""

import dis
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from parsl.app.app import AppBase
from parsl.app.futures import DataFuture
from parsl.data_provider.files import File as ParslFile
from parsl.dataflow.dflow import DataFlowKernel

from campaign.base.errors import BadInput
from campaign.node.variables import STREAM_VARIABLES
from campaign.spec.changes import alters_result, describe_changes
from campaign.spec.stage import Stage
from campaign.workflow import resources
from campaign.workflow.executor import CampaignExecutor
from campaign.workflow.files import OutputFile, local_path, output_name, without_files
from campaign.workflow.futures import StageFile, StageFuture, StageTask
from campaign.workflow.streams import StreamFile, is_automatic, names_a_file, read_stream
from campaign.workflow.wiring import Wiring, artifact_annotations, awaited, declared_stage, leaves

RESOURCES = "parsl_resource_specification"
KEYWORDS = ("inputs", "outputs", "stdout", "stderr", "walltime", RESOURCES)  # that mean something to Parsl

_FUTURE_AS_TEXT = re.compile(r"<[\w.]*(Future|StageFile)( object)? at 0x")

logger = logging.getLogger(__name__)


@dataclass
class _Declaration:
    keys: dict[str, Any]
    streams: list[StreamFile] = field(default_factory=list)
    files: list[OutputFile] = field(default_factory=list)


class StageCall:
    """Declares its stage at once, or when the ordinary apps that it needs are done."""

    def __init__(
        self,
        dfk: DataFlowKernel,
        executor: CampaignExecutor,
        name: str,
        keys: Mapping[str, Any],
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        after: Any,
    ) -> None:
        self._dfk, self._executor, self._name, self._func = dfk, executor, name, func
        self._keys = _without_cache_keys(keys, name)
        signature = inspect.signature(func)
        parameters = signature.parameters
        self._rest = next((key for key, each in parameters.items() if each.kind is each.VAR_KEYWORD), None)
        # Parsl's keywords work whether or not the function has a parameter for them.
        extra = {key: kwargs[key] for key in KEYWORDS if key in kwargs and key not in parameters}
        self._extra = {} if self._rest else extra
        self._call = signature.bind(*args, **{key: kwargs[key] for key in kwargs if key not in self._extra})
        self._call.apply_defaults()
        self._after = _earlier(after, name)
        self._given = self._parsl_keywords(self._call.arguments, self._extra)
        self._outputs = self._output_files()
        self._declared = _Declaration({})
        if self._given.get("walltime") is not None and not self._is_own("walltime"):
            raise BadInput(
                f"{name}: a stage cannot honour Parsl's walltime=, which ends an app for good; "
                "stage_app(walltime=...) sets the length of each job, and budget= limits them all"
            )

    def submit(self) -> StageFuture:
        everything = [self._call.arguments, self._extra, self._after]
        dependencies = awaited(everything, self._executor, self._dfk.dependency_resolver)
        # The command cannot be known before an ordinary app has given its result, and that takes a driver.
        stage = None if dependencies else self._declare()
        declare = self._declare if dependencies else None
        task = StageTask(self._executor, self._name, None, declare, self._deliver if self._outputs else None)
        streams = {key: self._given[key] for key in STREAM_VARIABLES if names_a_file(self._given.get(key))}
        shown = {key: value for key, value in streams.items() if not isinstance(value, ParslFile)}
        app_future = task.submit(self._dfk, dependencies, shown)
        future = StageFuture(app_future, self._executor, stage, None, self._keys.get("outputs") or ())
        if dependencies:
            self._executor.deferred[self._name] = future
        future._outputs = [
            StageFile(future, file, output_name(number)) for number, file in enumerate(self._outputs)
        ]
        for stream, given in streams.items():
            if isinstance(given, ParslFile):
                setattr(future, f"_{stream}_future", StageFile(future, given, None))
            elif is_automatic(given):
                lasting = read_stream(stream, given, self._name, self._executor.state.run)
                lasting.link_from(getattr(app_future, stream), self._name)
        return future

    def _parsl_keywords(self, arguments: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
        given = {**arguments, **arguments.get(self._rest or "", {}), **extra}
        return {key: given[key] for key in KEYWORDS if key in given and key != self._rest}

    def _is_own(self, keyword: str) -> bool:
        """Whether the function uses the argument, and so may give it a meaning that is not Parsl's."""
        if keyword in self._extra:
            return False
        variable = keyword if keyword in self._call.arguments else self._rest
        code = getattr(inspect.unwrap(self._func), "__code__", None)
        if code is None or {"locals", "vars"} & {*code.co_names}:
            return True
        return any(
            variable in leaves(each.argval) for each in dis.get_instructions(code) if each.arg is not None
        )

    def _output_files(self) -> list[ParslFile]:
        given = self._given.get("outputs")
        items = [] if given is None else list(leaves(given))
        is_files = isinstance(given, list | tuple) and all(isinstance(item, ParslFile) for item in given)
        if not items or (not is_files and self._is_own("outputs")):
            return []
        if not is_files:
            raise BadInput(f"{self._name}: outputs= in a call has to be a list of Parsl Files, not {given!r}")
        for file in items:
            local_path(file, self._name)
        return items

    def _declare(self) -> Stage:
        executor, name = self._executor, self._name
        declared = self._read(conventions=True)
        if earlier := self._as_on_disk(declared):
            return executor.declare(name, earlier.keys)
        old = executor.state.plans.stages.get(name)
        if old is None or executor.state.status(name).state != "done":
            for stream in declared.streams:
                stream.require_writable(name, is_new=old is None)

        def create_streams() -> None:
            for stream in declared.streams:
                stream.create()

        self._declared = declared
        return executor.declare(name, declared.keys, create_streams)

    def _as_on_disk(self, declared: _Declaration) -> _Declaration | None:
        """The first release passed Parsl's keywords and `File`s to the function, and did no more with them.

        The same script must still reattach to a stage of that kind, and must not rerun a finished one.
        """
        executor, name = self._executor, self._name
        old = executor.state.plans.stages.get(name)
        has_files = any(isinstance(leaf, ParslFile | DataFuture) for leaf in leaves(self._call.arguments))
        if old is None or not (has_files or declared.streams or self._given.get(RESOURCES)):
            return None
        is_as_released = "adapter" in old.predates and not executor.update
        if not is_as_released and executor.state.status(name).state != "done":
            return None
        stage = executor.resolve(name, declared.keys)
        is_resized = (stage.nodes, stage.ranks_per_node) != (old.stage.nodes, old.stage.ranks_per_node)
        if not alters_result(old.stage, stage) and not (is_as_released and is_resized):
            return None
        earlier = self._read(conventions=False)
        if alters_result(old.stage, earlier_stage := executor.resolve(name, earlier.keys)):
            return None
        changes = "; ".join(describe_changes(earlier_stage, stage))
        logger.warning(
            "%s was declared without Parsl's keywords, and stays so. Not applied: %s", name, changes
        )
        return earlier

    def _read(self, conventions: bool) -> _Declaration:
        """Call the function. With `conventions`, Parsl's keywords and `File`s have their meaning."""
        wiring = Wiring(self._executor, self._name, self._dfk.dependency_resolver, locates_files=conventions)
        kinds = artifact_annotations(self._func)
        arguments = {
            key: wiring.connect_keywords(value, kinds.get(key))
            if key == self._rest
            else wiring.connect(key, value, kinds.get(key))
            for key, value in self._call.arguments.items()
        }
        given = self._parsl_keywords(arguments, wiring.connect_keywords(self._extra, None))
        bound = inspect.BoundArguments(self._call.signature, arguments)
        keys = {**self._keys, **self._body_keys(self._func(*bound.args, **bound.kwargs))}
        self._refuse_unexpanded(keys, wiring.variables)
        for earlier in leaves(self._after):
            if parent := declared_stage(earlier, self._executor):
                wiring.after.append(parent.name)
            elif isinstance(earlier, str):
                wiring.after.append(earlier)
        written = keys.get("after", ())
        keys["after"] = [*([written] if isinstance(written, str) else written), *wiring.after]
        keys["inputs"] = {**keys.get("inputs", {}), **wiring.inputs}
        declared = _Declaration(keys)
        if conventions:
            self._add_streams(declared, given)
            self._add_files(declared, wiring.located | {str(stream.path) for stream in declared.streams})
            self._add_sizes(declared, given.get(RESOURCES))
        return declared

    def _body_keys(self, body: Any) -> dict[str, Any]:
        keys: dict[str, Any]
        if "recipe" in self._keys or "function" in self._keys:
            keys = {"with": body or {}}
        elif isinstance(body, str | list | tuple):
            keys = {"command": body if isinstance(body, str) else [str(word) for word in body]}
        else:
            raise BadInput(
                f"{self._name}: a stage_app returns its command, as a string or a list, and not {body!r}"
            )
        if any(_FUTURE_AS_TEXT.search(str(leaf)) for leaf in leaves(keys)):
            raise BadInput(
                f"{self._name}: its function has used a future in place of its result; "
                "pass the future as an argument, by itself or in lists, tuples, sets and dicts"
            )
        return keys

    def _refuse_unexpanded(self, keys: Mapping[str, Any], variables: set[str]) -> None:
        """Only a shell turns the variable that stands for a variant's path into the path."""
        command = keys.get("command")
        words = [] if isinstance(command, str) or "-c" in (command or ()) else [command, keys.get("with")]
        for each in variables:
            if any(each in str(word) for word in leaves(words)):
                raise BadInput(
                    f"{self._name}: the path of an input from a sweep is not known yet, so it is {each}: "
                    "return the command as one string, or have the program read that variable"
                )

    def _add_files(self, declared: _Declaration, located: set[str]) -> None:
        if not self._outputs:
            return
        keys = declared.keys
        if "recipe" in keys:
            raise BadInput(f"{self._name}: a recipe sets its own outputs, so it takes no Files in outputs=")
        for number, file in enumerate(self._outputs):
            path = local_path(file, self._name)
            declared.files.append(OutputFile(number, path, path if path in located else file.filepath))
        own = without_files(keys.get("outputs") or {})
        if len(own) == 1:
            keys.setdefault("main_output", next(iter(own)))
        keys["outputs"] = own | {output_name(file.number): file.keys() for file in declared.files}
        if (stage := self._executor.resolve(self._name, keys)).is_template or stage.variant:
            raise BadInput(f"{self._name}: it has several runs, which cannot share the Files in outputs=")

    def _add_streams(self, declared: _Declaration, given: Mapping[str, Any]) -> None:
        run = self._executor.state.run
        for stream, variable in STREAM_VARIABLES.items():
            value = given.get(stream)
            if value is not None and (names_a_file(value) or not self._is_own(stream)):
                file = read_stream(stream, value, self._name, run)
                declared.streams.append(file)
                declared.keys["env"] = {**(declared.keys.get("env") or {}), variable: run.shorten(file.path)}

    def _add_sizes(self, declared: _Declaration, specification: Any) -> None:
        if not specification:
            return
        name, keys = self._name, declared.keys
        sizes = resources.read_sizes(specification, name)
        keys |= resources.size_keys(sizes, lambda: self._executor.resolve(name, keys).nodes, name)
        stage = self._executor.resolve(name, keys)
        if stage.variant.get(name, {}).keys() & {"nodes", "ranks_per_node"}:
            raise BadInput(f"{name}: its matrix and {RESOURCES} both set its size; keep one")
        resources.refuse_prefix(stage.command, stage.launch, name)
        keys["env"] = {**resources.size_variables(stage), **(keys.get("env") or {})}

    def _deliver(self) -> None:
        state = self._executor.state
        committed = state.run.committed_outputs(state.plans.stages[self._name])
        for file in self._declared.files:
            file.deliver(committed[output_name(file.number)])


def _earlier(after: Any, stage: str) -> list[Any]:
    """What `after=` holds. An app that was not called would give no order."""
    items = list(after) if isinstance(after, Iterable) and not isinstance(after, Future | str) else [after]
    if any(isinstance(leaf, AppBase) for leaf in leaves(items)):
        raise BadInput(
            f"{stage}: after= has an app in place of its future; pass what calling the app returns"
        )
    return items


def _without_cache_keys(keys: Mapping[str, Any], stage: str) -> dict[str, Any]:
    """The run directory is a stage's cache, so Parsl's `cache=True` asks for what it has anyway."""
    if not keys.get("cache", True) or keys.get("ignore_for_cache"):
        raise BadInput(
            f"{stage}: a stage cannot honour cache=False or ignore_for_cache=, since its name and its "
            "definition decide whether it is done; give the call another stage_name= to run it again"
        )
    return {key: value for key, value in keys.items() if key not in ("cache", "ignore_for_cache")}
