"""Reads torch's counters of collectives, and its flight recorder. All of this is private to torch.

What each backend tells:

gloo   The counter includes sends and receives. The recorder has the last collective that ended, which may
       not be the last one begun, so it is believed only of a rank whose stack may be waiting.
NCCL   The counter moves when the host enqueues a collective, long before the device runs it. The recorder
       tells which has completed, and with TORCH_NCCL_ENABLE_TIMING=1 which has started.
XCCL   The counter is as NCCL's. The recorder calls a collective complete as soon as it is enqueued, or
       never, depending on the version, so it is not read.

Like the hook that calls it, this imports nothing of ours, and never imports torch.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

# A dump lists every group's ranks and holds the GIL, so only a small job dumps while it makes progress.
SMALL_JOB_RANKS = 256
FIRST_DUMP_SECONDS = 10  # of standing still, in a larger job; again whenever that time has doubled
# As in `trainer/side_group.py`. Such a group's ranks send along a tree, so their counts differ.
SIDE_GROUP = "campaign_side_group"

DeviceState = Literal[
    "finished",  # no collective is pending
    "running",  # the device is in one, or may be
    "queued",  # they wait behind other work on the device
    "untimed",  # one of those two, as the backend does not tell which has started
    "unseen",  # the host runs ahead of a device that tells nothing
]


def state_from_dump(statuses: Collection[Mapping[str, str]], counts: Collection[int]) -> DeviceState:
    """From the recorder's `pg_status`, and the rank's counters.

    NCCL numbers sends and receives apart from collectives, in the same fields. So any difference means
    that work is pending, and only a number that is also a group's counter is known to be a collective.
    """
    pending = []
    for status in statuses:
        enqueued, completed = (
            int(status["last_enqueued_collective"]),
            int(status["last_completed_collective"]),
        )
        if enqueued != completed:
            started = int(status.get("last_started_collective", -1))
            if started < 0:
                return "untimed"
            if not started <= completed < enqueued:
                return "running"
            pending.append(enqueued)
    if not pending:
        return "finished"
    return "queued" if any(number in counts for number in pending) else "running"


def _is_set(*variables: str) -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in variables)


class CollectiveSampler:
    """Reads one rank's collectives, at a cost that does not grow with the job. `debug` hears of errors."""

    def __init__(self, debug: Callable[[str, Exception], None]) -> None:
        self._debug = debug
        self._backends = ""  # the names of all groups' backends, run together
        self._largest_group = 0
        self._counts: dict[str, int] = {}
        self._dumped: DeviceState | None = None
        self._dumped_after = 0.0  # seconds of standing still

    def counters(self) -> dict[str, int]:
        """Collectives enqueued so far in each process group."""
        world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
        self._counts, self._backends, self._largest_group = {}, "", 0
        for group, details in list(getattr(world, "pg_map", {}).items()):
            try:
                if getattr(group, "group_desc", None) == SIDE_GROUP:
                    continue
                self._largest_group = max(self._largest_group, group.size())
                self._counts[group.group_name] = group._get_sequence_number_for_group()
                self._backends += f"{details[0]} {group._get_backend_name()} ".lower()
            except Exception as error:  # some backends do not count
                self._debug("count a group's collectives", error)
        return self._counts

    def device_state(self, still: float, may_wait: bool, asked: bool) -> DeviceState:
        """As of the last `counters`.

        `still` is for how long those and the stack have not moved. `may_wait` is whether the stack could
        hide a wait for a collective. `asked` says that the attempt is being ended, so any dump is safe.
        """
        if "xccl" in self._backends:
            return "finished" if _is_set("CCL_OP_SYNC") else "unseen"
        if "nccl" in self._backends:
            # On ROCm a dump also calls into every communicator, which may log a line, or never return.
            is_rocm = getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None)
            if _is_set("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"):  # no thread keeps the status
                return "finished"
            if is_rocm and not asked:
                return "unseen"
            return self._recorded("_dump_nccl_trace_json", still, asked) or "unseen"
        if self._counts and may_wait:
            return self._recorded("_dump_fr_trace_json", still, asked) or "finished"
        return "finished"

    def _recorded(self, dump: str, still: float, asked: bool) -> DeviceState | None:
        """None if the recorder has no status, or is not due to be read."""
        if still < self._dumped_after:
            self._dumped, self._dumped_after = None, 0
        is_due = still >= max(FIRST_DUMP_SECONDS, 2 * self._dumped_after)
        if asked or is_due or self._largest_group <= SMALL_JOB_RANKS:
            self._dumped, self._dumped_after = None, still
            try:
                native: Any = sys.modules["torch"]._C._distributed_c10d
                if statuses := json.loads(getattr(native, dump)(False, False)).get("pg_status"):
                    self._dumped = state_from_dump(statuses.values(), self._counts.values())
            except Exception as error:
                self._debug("read torch's flight recorder", error)
        return self._dumped
