"""`stage_app`, and a campaign file's stages as the same futures."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from parsl.app.app import AppBase
from parsl.dataflow.dflow import DataFlowKernel, DataFlowKernelLoader

from campaign.artifacts.types import TYPES, Artifact
from campaign.base.errors import BadInput
from campaign.chain.reconcile import reconcile
from campaign.plan.apply import declare, propose_plan, require_startable
from campaign.spec.load import load_plan
from campaign.spec.stage import Stage
from campaign.workflow.executor import CampaignExecutor
from campaign.workflow.futures import StageFuture, observe, submit_task


def _executor_of(dfk: DataFlowKernel, labels: Sequence[str] | str = "all") -> CampaignExecutor:
    found = [
        executor
        for label, executor in dfk.executors.items()
        if isinstance(executor, CampaignExecutor) and (labels == "all" or label in labels)
    ]
    if len(found) != 1:
        advice = ": choose with stage_app(executors=[LABEL])" if found else ""
        raise BadInput(
            f"a stage needs one CampaignExecutor in Parsl's Config, and there are {len(found)}{advice}"
        )
    return found[0]


def _on_disk(value: Any, executor: CampaignExecutor) -> bool:
    """Whether the value is the future of a stage that this executor has declared already."""
    return isinstance(value, StageFuture) and value._stage is not None and value._executor is executor


class StageApp(AppBase):
    """A decorated function. A call declares a stage at once, or when the ordinary apps that it needs are
    done.
    """

    def __init__(
        self, func: Callable[..., Any], keys: Mapping[str, Any], executors: Any, dfk: DataFlowKernel | None
    ) -> None:
        super().__init__(func, data_flow_kernel=dfk, executors=executors)
        self.keys = keys
        functools.update_wrapper(self, func, updated=())

    def __call__(
        self, *args: Any, stage_name: str | None = None, after: Any = (), **kwargs: Any
    ) -> StageFuture:
        dfk = self.data_flow_kernel or DataFlowKernelLoader.dfk()
        executor = _executor_of(dfk, self.executors)
        name = stage_name or self.keys.get("stage_name") or self.func.__name__
        call = inspect.signature(self.func).bind(*args, **kwargs)
        call.apply_defaults()
        after = [after] if isinstance(after, Future | str) else list(after)
        given = [*call.arguments.values(), *after]
        flat = [item for value in given for item in (value if isinstance(value, list | tuple) else [value])]
        foreign = [item for item in flat if isinstance(item, Future) and not _on_disk(item, executor)]
        if not foreign:
            return observe(dfk, executor, self._declare(executor, name, call, after))
        # The command cannot be known before an ordinary app has given its result, and that takes a driver.
        task = submit_task(
            dfk, executor, name, lambda *_: (self._declare(executor, name, call, after).name, None), foreign
        )
        return StageFuture(task, executor, None, None)

    def _declare(
        self, executor: CampaignExecutor, name: str, call: inspect.BoundArguments, after: list[Any]
    ) -> Stage:
        keys = {key: value for key, value in self.keys.items() if key != "stage_name"}
        wiring = _Wiring(executor, name)
        types = _artifact_annotations(self.func)
        arguments = {key: wiring.connect(key, value, types.get(key)) for key, value in call.arguments.items()}
        bound = inspect.BoundArguments(call.signature, arguments)
        body = self.func(*bound.args, **bound.kwargs)
        if "recipe" in keys or "function" in keys:
            keys["with"] = body or {}
        elif isinstance(body, str | list | tuple):
            keys["command"] = body if isinstance(body, str) else [str(word) for word in body]
        else:
            raise BadInput(
                f"{name}: a stage_app returns its command, as a string or a list, and not {body!r}"
            )
        for earlier in after:
            if isinstance(earlier, str) or _on_disk(earlier, executor):
                wiring.after.append(earlier if isinstance(earlier, str) else earlier._stage.name)
        written = keys.get("after", ())
        keys["after"] = [*([written] if isinstance(written, str) else written), *wiring.after]
        keys["inputs"] = {**keys.get("inputs", {}), **wiring.inputs}
        return executor.declare(name, keys)


def _artifact_annotations(func: Callable[..., Any]) -> dict[str, type[Artifact]]:
    by_name = {kind.__name__: kind for kind in TYPES.values()}
    found = {
        name: by_name.get(annotation.rpartition(".")[2]) if isinstance(annotation, str) else annotation
        for name, annotation in inspect.get_annotations(func).items()
    }
    return {name: kind for name, kind in found.items() if kind in by_name.values() and kind}


class _Wiring:
    """Turns a call's arguments into the stage's inputs, and into what its function sees of them."""

    def __init__(self, executor: CampaignExecutor, stage: str) -> None:
        self.inputs: dict[str, Any] = {}
        self.after: list[str] = []
        self._executor, self._stage = executor, stage

    def connect(self, name: str, value: Any, kind: type[Artifact] | None) -> Any:
        if isinstance(value, list | tuple) and any(isinstance(item, Future | Artifact) for item in value):
            return type(value)(
                self.connect(f"{name}_{place}", item, kind) for place, item in enumerate(value)
            )
        if _on_disk(value, self._executor):
            return self._connect_stage(name, value._stage, value._output, kind)
        if isinstance(value, Future):
            value = value.result()
        if isinstance(value, Artifact):
            if kind and not isinstance(value, kind):
                raise BadInput(
                    f"{self._stage}: {name} has to be a {kind.type}, and {value} is a {value.type}"
                )
            self.inputs[name] = value
        elif kind and isinstance(value, str | os.PathLike):
            self.inputs[name] = {"from": value, "type": kind}
            return kind(
                Path(value).resolve() if Path(value).exists() else Path(f"$CAMPAIGN_INPUT_{name.upper()}")
            )
        return value

    def _connect_stage(
        self, name: str, parent: Stage, output: str | None, kind: type[Artifact] | None
    ) -> Any:
        """The function gets the artifact with the path that it will have."""
        if not parent.outputs and kind is None:
            self.after.append(parent.name)
            return None
        fitting = [key for key, candidate in parent.outputs.items() if kind and candidate.type == kind.type]
        output = output or (fitting[0] if len(fitting) == 1 else parent.main_output)
        if output is None:
            choices = (
                ", ".join(f"{key} ({candidate.type})" for key, candidate in parent.outputs.items()) or "none"
            )
            raise BadInput(
                f"{self._stage}: name the output of {parent.name} that {name} is, as in future['x']; "
                f"it has {choices}"
            )
        self.inputs[name] = {"from": f"{parent.name}.{output}"} | ({"type": kind.type} if kind else {})
        state = self._executor.state
        folder = state.run.outputs(parent.name, state.plans.stages[parent.name].generation)
        return TYPES[parent.outputs[output].type](folder / parent.outputs[output].name, parent.name)


def stage_app(
    function: Callable[..., Any] | None = None,
    /,
    *,
    executors: Sequence[str] | str = "all",
    data_flow_kernel: DataFlowKernel | None = None,
    **keys: Any,
) -> Any:
    """Make a function that returns a command into a stage. `keys` are a campaign file's stage keys.

    A call puts the stage on the disk at once, so it runs whether or not the script stays alive. Futures
    of other stages become its inputs. A call may add `stage_name=` and `after=`. With `recipe=` or
    `function=`, the function returns the arguments for that in place of a command.
    """

    def decorate(func: Callable[..., Any]) -> StageApp:
        return StageApp(func, keys, executors, data_flow_kernel)

    return decorate(function) if function else decorate


def load_stages(
    file: str | os.PathLike[str], profile: str | None = None, overrides: Sequence[str] = ()
) -> dict[str, StageFuture]:
    """Start a campaign file on the loaded `CampaignExecutor`, and return the future of each stage."""
    dfk = DataFlowKernelLoader.dfk()
    executor = _executor_of(dfk)
    plan = load_plan(Path(file), profile, overrides)
    executor.state.run.expect(plan.name)
    require_startable(
        [stage for name, stage in plan.stages.items() if name not in executor.state.plans.stages]
    )
    new_plan = propose_plan(plan, Path(file), executor.dir)
    declare(executor.state, new_plan, executor.update, "update=True", executor.last_command)
    reconcile(executor.state)
    return {name: observe(dfk, executor, stage) for name, stage in plan.stages.items()}
