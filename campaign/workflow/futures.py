"""A stage's future: a Parsl task that also knows which stage on the disk it stands for."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from parsl.dataflow.dflow import DataFlowKernel
from parsl.dataflow.futures import AppFuture

from campaign.base.errors import BadInput
from campaign.spec.stage import Stage
from campaign.workflow.executor import STAGE_TASK, CampaignExecutor


class StageFuture(AppFuture):
    """`future["hf"]` and `future.hf` name one output, without waiting for a driver to look it up.

    `stage` is None while the stage waits for an ordinary app, and so is not on the disk yet.
    """

    def __init__(
        self, task: AppFuture, executor: CampaignExecutor, stage: Stage | None, output: str | None
    ) -> None:
        super().__init__(task.task_record)
        self._executor, self._stage, self._output = executor, stage, output
        task.add_done_callback(self._follow)

    def _follow(self, task: Future[Any]) -> None:
        error = task.exception()
        if error:
            self.set_exception(error)
        else:
            self.set_result(task.result())

    def __getitem__(self, key: Any) -> AppFuture:
        if self._stage is None or self._output is not None or self._stage.is_template:
            return super().__getitem__(key)
        if key not in self._stage.outputs:
            raise BadInput(
                f"{self._stage.name} has no output {key!r}; it has {', '.join(self._stage.outputs)}"
            )
        return observe(self.task_record["dfk"], self._executor, self._stage, output=key)

    def __getattr__(self, name: str) -> AppFuture:
        if not name.startswith("_") and self._stage and self._output is None and name in self._stage.outputs:
            return self[name]
        return super().__getattr__(name)

    def __iter__(self) -> Any:
        raise TypeError("a stage's future cannot be unpacked: name an output, as in future['hf']")


def submit_task(
    dfk: DataFlowKernel,
    executor: CampaignExecutor,
    name: str,
    locate: Callable[..., tuple[str, str | None]],
    dependencies: Sequence[Any],
) -> AppFuture:
    """`locate` gets the dependencies' results, and returns the stage and the output to wait for."""

    def stage() -> None: ...

    stage.__name__ = name  # for Parsl's logs and monitoring
    return dfk.submit(
        stage,
        app_args=tuple(dependencies),
        app_kwargs={"parsl_resource_specification": {STAGE_TASK: locate}},
        executors=[executor.label],
        cache=False,
        ignore_for_cache=[],
    )


def observe(
    dfk: DataFlowKernel, executor: CampaignExecutor, stage: Stage, output: str | None = None
) -> StageFuture:
    """The future of a stage that is on the disk, which is where its dependencies are kept too."""
    task = submit_task(dfk, executor, stage.name, lambda: (stage.name, output), ())
    return StageFuture(task, executor, stage, output)
