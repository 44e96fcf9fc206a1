"""Sets up the save on failure for a `Checkpointer`, where its model has replicas."""

from collections.abc import Callable, Mapping

import torch

from campaign.node.trainer.failure_save import FailureSaver, Replication, say_off
from campaign.node.trainer.protocol import read_settings
from campaign.train import reporting
from campaign.train.live_state import LiveState
from campaign.train.probe import CheckpointProbe
from campaign.train.ranks import Ranks
from campaign.train.replica_layout import ReplicaLayout
from campaign.train.state import TrainingState
from campaign.train.store import Store
from campaign.train.survivor_writer import SurvivorWriter


class SaveOnFailure:
    """Does nothing until `start`, and nothing outside a job. Every rank makes the same calls."""

    def __init__(
        self,
        state: TrainingState,
        ranks: Ranks,
        store: Store,
        probe: CheckpointProbe,
        files: Mapping[str, bytes],
    ) -> None:
        self._state, self._ranks, self._store, self._probe, self._files = state, ranks, store, probe, files
        self._saver: FailureSaver | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def start(self, replicas: Callable[[], ReplicaLayout | None]) -> None:
        """Once the state is loaded."""
        self.close()
        ranks, wish = self._ranks, read_settings().get("on_failure")
        if not wish:
            return
        if ranks.size == 1:
            self._say_off("there is only one rank", is_notable=wish == "always")
            return
        if not (layout := replicas()):
            return
        obstacle = layout.obstacle or (None if self._probe.compares else "replicas are not compared")
        if obstacle:
            self._say_off(obstacle, is_notable=bool(self._state.optimizers))
            return
        live = LiveState(self._state)  # not the layout's own, which may be from before the load
        writer = SurvivorWriter(live, self._store, self._probe, self._files, has_buffers=layout.is_lowest)
        saver = self._saver = FailureSaver(writer, Replication(layout.shard, layout.shards), self._withdraw)
        hook = torch.compiler.disable(lambda *_: saver.before_update())  # type: ignore[no-untyped-call]
        self._hooks = [each.register_step_pre_hook(hook) for each in live.stepping]
        if ranks.rank == 0:
            reporting.announce("save-on-failure")

    def end_step(self, step: int) -> None:
        if self._saver:
            self._state.buckets.capture()  # a collective the first time, so it cannot wait for a failure
            self._saver.end_step(step)

    def fail(self, error: BaseException) -> None:
        if self._saver:
            self._saver.fail(error)
        self.close()

    def close(self) -> None:
        if self._saver:
            self._saver.close()
        for hook in self._hooks:
            hook.remove()
        self._saver, self._hooks = None, []

    def _withdraw(self) -> None:
        """The hooks stay until `close`, since the optimizer is going through them."""
        self._saver = None
        if self._ranks.rank == 0:
            reporting.withdraw("save-on-failure")

    def _say_off(self, why: str, is_notable: bool) -> None:
        if is_notable and self._ranks.rank == 0:
            say_off(why)
