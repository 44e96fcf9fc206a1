"""`stage_app`, and a campaign file's stages as the same futures."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parsl.app.app import AppBase
from parsl.dataflow.dflow import DataFlowKernel, DataFlowKernelLoader

from campaign.base.errors import BadInput
from campaign.chain.reconcile import reconcile
from campaign.plan.apply import declare, propose_plan, require_startable
from campaign.spec.load import load_plan
from campaign.workflow.call import StageCall
from campaign.workflow.executor import CampaignExecutor
from campaign.workflow.futures import StageFuture, observe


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


class StageApp(AppBase):
    """A decorated function. Each call is a `StageCall`."""

    def __init__(
        self, func: Callable[..., Any], keys: Mapping[str, Any], executors: Any, dfk: DataFlowKernel | None
    ) -> None:
        if not callable(func) or not hasattr(func, "__name__"):
            raise BadInput(
                f"stage_app needs a function with a name, not {func!r}: "
                "decorate a `def`, and give the stage's keys as keywords"
            )
        super().__init__(func, data_flow_kernel=dfk, executors=executors)
        self.keys = keys
        functools.update_wrapper(self, func, updated=())

    def __call__(
        self, *args: Any, stage_name: str | None = None, after: Any = (), **kwargs: Any
    ) -> StageFuture:
        dfk = self.data_flow_kernel or DataFlowKernelLoader.dfk()
        executor = _executor_of(dfk, self.executors)
        name = stage_name or self.keys.get("stage_name") or self.func.__name__
        keys = {key: value for key, value in self.keys.items() if key != "stage_name"}
        return StageCall(dfk, executor, name, keys, self.func, args, kwargs, after).submit()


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
    `function=`, the function returns the arguments for that in place of a command. Parsl's `inputs=`,
    `outputs=`, `stdout=`, `stderr=` and `parsl_resource_specification=` work in a call as for a `bash_app`.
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
    if executor.budget:  # as `--set` would
        new_plan = replace(new_plan, budget=executor.budget)
    declare(executor.state, new_plan, executor.update, "update=True", executor.last_command)
    reconcile(executor.state)
    return {name: observe(dfk, executor, stage) for name, stage in plan.stages.items()}
