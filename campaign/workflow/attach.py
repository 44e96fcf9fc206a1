"""Following a campaign that is on the disk through Parsl, as `campaign run` does."""

import contextlib
import tempfile
from collections.abc import Iterator

import parsl
from parsl.config import Config

from campaign.journal.layout import RunDir
from campaign.workflow.executor import CampaignExecutor
from campaign.workflow.futures import StageFuture, observe
from campaign.workflow.observer import Observer


@contextlib.contextmanager
def attached(run: RunDir) -> Iterator[tuple[Observer, dict[str, StageFuture]]]:
    executor = CampaignExecutor(run.name, dir=run.path)
    with tempfile.TemporaryDirectory(prefix="campaign-parsl-") as scratch:
        config = Config(executors=[executor], run_dir=scratch, initialize_logging=False, strategy="none")
        with parsl.load(config) as dfk:
            executor.observer.logs_alarms = False  # `run` prints them itself
            stages = executor.state.plans.stages
            yield executor.observer, {name: observe(dfk, executor, stages[name].stage) for name in stages}
