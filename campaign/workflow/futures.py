"""A stage's future: a Parsl task that also knows which stage on the disk it stands for."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from parsl.app.futures import DataFuture
from parsl.data_provider.files import File as ParslFile
from parsl.dataflow.dflow import DataFlowKernel
from parsl.dataflow.futures import AppFuture

from campaign.base.errors import BadInput
from campaign.spec.goals import split_goal
from campaign.spec.stage import Stage
from campaign.workflow.executor import STAGE_TASK, CampaignExecutor
from campaign.workflow.observer import Detached, StageFailed

logger = logging.getLogger(__name__)


class StageFuture(AppFuture):
    """`future["hf"]` and `future.hf` name one output, without waiting for a driver to look it up.

    `stage` is None while the stage waits for an ordinary app, and so is not on the disk yet. `promised` are
    the outputs that it is known to have even then.
    """

    def __init__(
        self,
        task: AppFuture,
        executor: CampaignExecutor,
        stage: Stage | None,
        output: str | None,
        promised: Collection[str] = (),
    ) -> None:
        super().__init__(task.task_record)
        self._executor, self._stage, self._output, self._promised = executor, stage, output, promised
        task.add_done_callback(self._follow)

    def _follow(self, task: Future[Any]) -> None:
        error = task.exception()
        if error:
            self.set_exception(error)
        else:
            self.set_result(task.result())

    def __getitem__(self, key: Any) -> AppFuture:
        dfk = self.task_record["dfk"]
        if self._stage is None and self._output is None and isinstance(key, str):
            task = StageTask(self._executor, self.task_record["func_name"], key).submit(dfk, [self])
            return StageFuture(task, self._executor, None, key)
        if self._stage is None or self._output is not None or self._stage.is_template:
            return super().__getitem__(key)
        _require_output(self._stage, key)
        return observe(dfk, self._executor, self._stage, output=key)

    def __getattr__(self, name: str) -> AppFuture:
        if not name.startswith("_") and self._output is None:
            outputs = self._stage.outputs if self._stage else self._promised
            if name in outputs:
                return self[name]
        return super().__getattr__(name)

    def best_by(self, metric: str) -> "BestVariant":
        """For another stage's argument: the variant that is best by `STAGE.METRIC`, as `best` in a file."""
        if not isinstance(metric, str):
            raise BadInput(f"best_by takes STAGE.METRIC, such as 'score.accuracy', and not {metric!r}")
        return BestVariant(self, metric)

    def __iter__(self) -> Any:
        raise TypeError("a stage's future cannot be unpacked: name an output, as in future['hf']")


@dataclass(frozen=True)
class BestVariant:
    """What `StageFuture.best_by` returns. It is no future, since a job of the stage that takes it chooses."""

    producer: StageFuture
    metric: str

    def __str__(self) -> str:
        raise BadInput(
            f"best_by({self.metric!r}) has no path until a stage takes it as an argument; "
            "give an ordinary app that stage's future, or the sweep's"
        )

    @property
    def _output(self) -> str | None:
        return self.producer._output

    @property
    def scorer(self) -> str:
        """The stage that has the metric."""
        return split_goal(self.metric.strip())[1].partition(".")[0].strip()


class StageFile(DataFuture):
    """A `File` that a stage writes. `output` is the stage's name for it; its stdout and stderr have none."""

    def __init__(self, producer: StageFuture, file: ParslFile, output: str | None) -> None:
        super().__init__(producer, file, tid=producer.tid)
        self.producer, self._output = producer, output


class StageTask:
    """The Parsl task that waits for a stage, or for one of its outputs.

    `before` runs once its dependencies are done, and `then` once the stage is. Both may take long, so they
    stay off Parsl's one thread for launching tasks and off the observer's.
    """

    def __init__(
        self,
        executor: CampaignExecutor,
        stage: str,
        output: str | None,
        before: Callable[[], object] | None = None,
        then: Callable[[], object] | None = None,
    ) -> None:
        self._executor, self._stage, self._output = executor, stage, output
        self._before, self._then = before, then
        self._submitted = threading.Event()

    def submit(
        self, dfk: DataFlowKernel, dependencies: Sequence[Future[Any]], shown: Mapping[str, Any] | None = None
    ) -> AppFuture:
        """`shown` are keywords of the call for Parsl's logs and monitoring."""

        def stage() -> None: ...

        stage.__name__ = self._stage
        try:
            future = dfk.submit(
                stage,
                app_args=tuple(dependencies),
                app_kwargs={**(shown or {}), "parsl_resource_specification": {STAGE_TASK: self._start}},
                executors=[self._executor.label],
                cache=False,
                ignore_for_cache=[],
            )
            self._record = future.task_record
        finally:
            self._submitted.set()
        return future

    def _start(self) -> Future[Any]:
        self._submitted.wait()
        self._result: Future[Any] = Future()
        self._run(self._before, self._watch)
        return self._result

    def _run(self, slow: Callable[[], object] | None, next_step: Callable[[], None]) -> None:
        def run() -> None:
            try:
                if slow:
                    slow()
                next_step()
            except BaseException as error:  # a future takes any, and none may leave it unresolved
                self._fail(error)

        if not slow:
            run()
            return
        try:
            self._executor.stage_threads.submit(run)
        except RuntimeError:  # they have been shut down
            self._fail(Detached(f"the driver has left before it was finished with {self._stage}"))

    def _watch(self) -> None:
        if self._output is not None:
            _require_output(self._executor.state.plans.stages[self._stage].stage, self._output)
        self._executor.observer.future(self._stage, self._output).add_done_callback(self._ended)

    def _ended(self, watched: Future[Any]) -> None:
        if error := watched.exception():
            self._fail(error)
        else:
            self._run(self._then, lambda: self._result.set_result(watched.result()))

    def _fail(self, error: BaseException) -> None:
        """For good. A retry would find the same failure, or a driver that has left and never answers."""
        if self._result.done():  # the error is from one of its callbacks
            raise error
        config = self._record["dfk"].config
        if config.retries or config.retry_handler:
            self._record["fail_cost"] = config.retries + 1
            if isinstance(error, StageFailed) and self._output is None:
                logger.warning(
                    "Parsl's retries do not rerun %s: a stage retries by its own `limits`, "
                    "and running the script again continues it",
                    self._stage,
                )
        self._result.set_exception(error)


def _require_output(stage: Stage, output: Any) -> None:
    if output not in stage.outputs:
        raise BadInput(f"{stage.name} has no output {output!r}; it has {', '.join(stage.outputs)}")


def observe(
    dfk: DataFlowKernel, executor: CampaignExecutor, stage: Stage, output: str | None = None
) -> StageFuture:
    """The future of a stage that is on the disk, which is where its dependencies are kept too."""
    return StageFuture(StageTask(executor, stage.name, output).submit(dfk, ()), executor, stage, output)
