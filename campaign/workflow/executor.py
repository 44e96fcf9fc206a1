"""The Parsl executor. It declares, submits and observes; the jobs move the campaign on without it."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from parsl.executors.base import ParslExecutor
from parsl.executors.errors import InvalidResourceSpecification
from parsl.monitoring.radios.multiprocessing import MultiprocessingQueueRadio

from campaign.base.errors import BadInput
from campaign.chain.reconcile import reconcile
from campaign.journal.index import add_to_index
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, require_startable
from campaign.plan.diff import NewPlan, read_source
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.remote.transfers import advance_transfers
from campaign.spec import values
from campaign.spec.goals import goal_warnings
from campaign.spec.load import resolve_budget, resolve_stages
from campaign.spec.sites import resolve_site
from campaign.spec.stage import Stage
from campaign.workflow.memo import register_artifacts
from campaign.workflow.observer import Observer
from campaign_providers.stock import site_from_provider

STAGE_TASK = "campaign_stage"

logger = logging.getLogger(__name__)


class CampaignExecutor(ParslExecutor):
    """Runs `stage_app`s as chains of jobs, and ordinary apps in threads of the driver.

    `provider` is a Parsl provider instance, and `site` a site as a campaign file names it; with neither,
    stages run on this machine. `source` lists what to freeze of the current folder. With `update`, a
    stage that differs from the one on disk takes its place. `budget` is the campaign's, such as
    `{"node_hours": 500}`; without it, the one on disk stays.
    """

    def __init__(
        self,
        name: str,
        provider: Any = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        site: str | Mapping[str, Any] | None = None,
        source: Sequence[str] | None = None,
        update: bool = False,
        label: str = "campaign",
        budget: Mapping[str, Any] | float | str | None = None,
    ) -> None:
        super().__init__()
        if provider is not None and site is not None:
            raise BadInput("give a CampaignExecutor a provider or a site, not both")
        try:
            self.name = values.name(name)
            fields, self._defaults = ({}, {}) if provider is None else site_from_provider(provider)
        except ValueError as error:
            raise BadInput(str(error)) from None
        self.label = label
        self.remote_monitoring_radio = MultiprocessingQueueRadio()  # apps run in the driver's own process
        self.folder = Path.cwd()
        self.dir = Path(dir or Path("runs", name)).resolve()
        self.update = update
        self.budget = None if budget is None else resolve_budget(budget)
        self._site = resolve_site(site or fields or "local", self.folder)
        self._listed = source
        self._source: SourceSnapshot | None = None
        self._own: dict[str, dict[str, Stage]] = {}  # declared by this driver, each with its variants
        self.deferred: dict[str, Future[Any]] = {}  # of the stages that had to wait for an ordinary app
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"CampaignExecutor({self.name!r}, dir={str(self.dir)!r}, site={self._site.name!r})"

    def start(self) -> None:
        self.state = State(RunDir.create(self.dir, self.name))
        add_to_index(self.state.run)
        self.last_command = self.state.commands.last  # a stop after this one holds against this driver
        self._generations = {name: version.generation for name, version in self.state.plans.stages.items()}
        self.working_dir = self.run_dir  # where Parsl puts the remote files of ordinary apps
        self.observer = Observer(self.state)
        self._threads = ThreadPoolExecutor(thread_name_prefix="campaign-app")
        # For declaring stages and copying their files. Ordinary apps that wait for a stage cannot fill it.
        self.stage_threads = ThreadPoolExecutor(thread_name_prefix="campaign-stage")
        register_artifacts()

    def monitor_resources(self) -> bool:
        return False

    def resolve(self, name: str, keys: Mapping[str, Any]) -> Stage:
        """The stage that these keys mean here, or its first variant. Nothing is written."""
        return next(iter(self._resolve_all(name, keys).values()))

    def _resolve_all(self, name: str, keys: Mapping[str, Any]) -> dict[str, Stage]:
        known = {other: version.stage for other, version in self.state.plans.stages.items()}
        return resolve_stages(name, {**self._defaults, **keys}, self._site, known, self.folder)

    def declare(self, name: str, keys: Mapping[str, Any], on_new: Callable[[], None] | None = None) -> Stage:
        """Put a stage on the disk, and queue its first job if it waits for nothing.

        `on_new` is called in between, if this driver has added the stage or made it start again.
        """
        with self._lock:
            stages = self._resolve_all(name, keys)
            stage = stages[name]
            if self._own.get(name, stages) != stages:
                raise BadInput(
                    f"{name} was called twice with different arguments: give each call a stage_name="
                )
            if name in self._own:  # the same call again, which must not lift a failure
                return stage
            require_startable([each for key, each in stages.items() if key not in self.state.plans.stages])
            self._source = self._source or read_source(self.dir, self.folder, self._listed, stages.values())
            new_plan = NewPlan(stages, "python", self._source, budget=self.budget)
            old = self.state.plans.stages.get(name)
            dropped = [each for each in (old.stage.variants if old else ()) if each not in stages]
            start = declare(
                self.state, new_plan, self.update, "CampaignExecutor(update=True)", self.last_command
            )
            if start.changes and not start.froze and not self._own:
                logger.warning(
                    "%s keeps its frozen source; update=True adopts: %s", name, "; ".join(start.changes)
                )
            for warning in goal_warnings(next(iter(stages.values()))):
                logger.warning("%s: %s", name, warning)
            self._own[name] = stages
            if on_new and self._generations.get(name) != self.state.plans.stages[name].generation:
                on_new()
        for line in advance_transfers(self.state):
            logger.warning("%s", line)
        reconcile(self.state, [*stages, *dropped])
        return stage

    def submit(
        self, func: Callable[..., Any], resource_specification: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Future[Any]:
        """A stage's task has what starts it in its resource specification, which Parsl leaves unwrapped."""
        if STAGE_TASK in resource_specification:
            started: Future[Any] = resource_specification[STAGE_TASK]()
            return started
        if resource_specification:
            raise InvalidResourceSpecification(
                set(resource_specification), "ordinary apps run in a thread here"
            )
        return self._threads.submit(func, *args, **kwargs)

    def shutdown(self) -> None:
        """Stops observing. No job is cancelled."""
        self.observer.close()
        self.stage_threads.shutdown()
        self._threads.shutdown()
        super().shutdown()
