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

from campaign.base.errors import BadInput
from campaign.chain.reconcile import reconcile
from campaign.journal.layout import RunDir
from campaign.journal.state import State
from campaign.plan.apply import declare, require_startable
from campaign.plan.diff import NewPlan, read_source
from campaign.plan.source_snapshot import SourceSnapshot
from campaign.remote.transfers import advance_transfers
from campaign.spec import values
from campaign.spec.load import resolve_stage
from campaign.spec.sites import resolve_site
from campaign.spec.stage import Stage
from campaign.workflow.observer import Observer
from campaign_providers.stock import site_from_provider

STAGE_TASK = "campaign_stage"

logger = logging.getLogger(__name__)


class CampaignExecutor(ParslExecutor):
    """Runs `stage_app`s as chains of jobs, and ordinary apps in threads of the driver.

    `provider` is a Parsl provider instance, and `site` a site as a campaign file names it; with neither,
    stages run on this machine. `source` lists what to freeze of the current folder. With `update`, a
    stage that differs from the one on disk takes its place.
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
        self.folder = Path.cwd()
        self.dir = Path(dir or Path("runs", name)).resolve()
        self.update = update
        self._site = resolve_site(site or fields or "local", self.folder)
        self._listed = source
        self._source: SourceSnapshot | None = None
        self._own: dict[str, Stage] = {}  # declared by this driver
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"CampaignExecutor({self.name!r}, dir={str(self.dir)!r}, site={self._site.name!r})"

    def start(self) -> None:
        self.state = State(RunDir.create(self.dir, self.name))
        self.last_command = self.state.commands.last  # a stop after this one holds against this driver
        self.observer = Observer(self.state)
        self._threads = ThreadPoolExecutor(thread_name_prefix="campaign-app")

    def monitor_resources(self) -> bool:
        return False

    def declare(self, name: str, keys: Mapping[str, Any]) -> Stage:
        """Put a stage on the disk, and queue its first job if it waits for nothing."""
        with self._lock:
            known = {other: version.stage for other, version in self.state.plans.stages.items()}
            stage = resolve_stage(name, {**self._defaults, **keys}, self._site, known, self.folder)
            if self._own.get(name, stage) != stage:
                raise BadInput(
                    f"{name} was called twice with different arguments: give each call a stage_name="
                )
            if name in self._own:  # one of Parsl's retries, which must not lift a failure
                return stage
            if name not in known:
                require_startable([stage])
            self._source = self._source or read_source(self.dir, self.folder, self._listed, [stage])
            new_plan = NewPlan({name: stage}, "python", self._source)
            start = declare(
                self.state, new_plan, self.update, "CampaignExecutor(update=True)", self.last_command
            )
            if start.changes and not start.froze and not self._own:
                logger.warning(
                    "%s keeps its frozen source; update=True adopts: %s", name, "; ".join(start.changes)
                )
            self._own[name] = stage
        for line in advance_transfers(self.state):
            logger.warning("%s", line)
        reconcile(self.state, [name])
        return stage

    def submit(
        self, func: Callable[..., Any], resource_specification: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Future[Any]:
        """A stage's task returns the names of its stage and of the output that is wanted."""
        if STAGE_TASK in resource_specification:
            return self.observer.future(*resource_specification[STAGE_TASK](*args))
        if resource_specification:
            raise InvalidResourceSpecification(
                set(resource_specification), "ordinary apps run in a thread here"
            )
        return self._threads.submit(func, *args, **kwargs)

    def shutdown(self) -> None:
        """Stops observing. No job is cancelled."""
        self.observer.close()
        self._threads.shutdown()
        super().shutdown()
