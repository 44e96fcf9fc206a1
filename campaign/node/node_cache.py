"""What a node keeps ready between attempts: its unpacked copy and its warm parent."""

from __future__ import annotations

import threading

from campaign.node import threads
from campaign.node.wire import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.launch_files import CachePlan, PackPlan
    from campaign.node.messages import PrepareAnswer
    from campaign.node.unpacking import LocalCopy
    from campaign.node.warm.keeper import WarmParentKeeper

ANSWER_SECONDS = 0.5


class NodeCache:
    """Unpacks and starts what a plan asks for, and drops what the last plan needed and this one does not."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._copy: LocalCopy | None = None
        self._keeper: WarmParentKeeper | None = None
        self._parts: list[Message] | None = None  # that were last asked for
        self._warmed: object = None  # what the parent was started for
        self._not_unpacked: str | None = None
        self._lost: str | None = None
        self._work: tuple[CachePlan, threading.Thread] | None = None
        self._lock = threading.Lock()

    def prepare(self, plan: CachePlan) -> PrepareAnswer:
        """Unpacking takes long, so the answer may be `busy`: ask again."""
        with self._lock:
            if not self._work or not self._work[1].is_alive():
                self._work = (plan, threads.start_thread("preparing", lambda: self._prepare(plan)))
            asked, thread = self._work
        thread.join(ANSWER_SECONDS)
        if thread.is_alive() or asked != plan:
            return {"busy": True}
        lost, self._lost, keeper = self._lost, None, self._keeper
        refusal = keeper.reason if keeper and keeper.lasting else None
        return {"not_unpacked": self._not_unpacked, "lost": lost, "refusal": refusal}

    def _prepare(self, plan: CachePlan) -> None:
        parts = plan["pack"]["parts"] if plan["pack"] else None
        warm = plan["warm"]
        wanted = warm and (warm["key"], parts)
        preload = warm["preload"] if warm else []
        has_too_much = self._keeper and not self._keeper.preload.issubset(preload)
        if self._keeper and (wanted != self._warmed or self._keeper.loss() or has_too_much):
            self._lost = self._keeper.loss() if wanted == self._warmed else None
            self._keeper.close()
            self._keeper = None
        if parts != self._parts:
            self._parts = parts
            self._unpack(plan["pack"])
        if self._keeper:
            self._keeper.import_too(preload)
        elif warm:
            from campaign.node.warm.keeper import WarmParentKeeper

            self._warmed = wanted
            self._keeper = WarmParentKeeper(
                {**plan, "pack": None} if self._not_unpacked else plan, self._host
            )

    def _unpack(self, pack: PackPlan | None) -> None:
        from campaign.node.unpacking import LocalCopy, NotUnpacked
        from campaign.node.variables import copy_folder

        self._not_unpacked = None
        if self._copy and (not pack or self._copy.folder != copy_folder(pack, self._host)):
            self._copy.remove()
            self._copy = None
        if pack:
            self._copy = self._copy or LocalCopy(copy_folder(pack, self._host))
            try:
                self._copy.unpack(pack["parts"])
            except NotUnpacked as error:
                self._not_unpacked = str(error)

    def close(self) -> None:
        if self._copy:
            self._copy.cancelled.set()
        with self._lock:
            if self._work:
                self._work[1].join(30)
            self._prepare({"argv": [], "env": {}, "cwd": "", "pack": None, "warm": None})
