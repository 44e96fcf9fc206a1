"""The shim's end: asks the node's parent for a rank, and then stands in for `subprocess.Popen`."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import time

from campaign.node.command import NotWarm, PythonCall
from campaign.node.diagnostics import ignoring
from campaign.node.processes import stat_fields
from campaign.node.warm import link
from campaign.node.wire import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from campaign.node.launch_files import LaunchFile
    from campaign.node.messages import ShimNotice

IMPORT_SECONDS = 600
LOST_PARENT = "campaign: the warm parent died, so this rank's exit status is not known\n"

_MPI_OFFERS = ("PMI_FD", "PMI_PORT", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")


class ForkedRank:
    """`remark` passes a notice on to the supervisor. A signal in `received` ends the wait for the parent."""

    def __init__(self, remark: Callable[[ShimNotice], None], received: list[int]) -> None:
        self.pid = 0
        self.returncode: int | None = None
        self.stderr = -1
        self._notify, self._received = remark, received
        self._leaving_with: int | None = None
        self._gone_at: float | None = None
        self._refusal: NotWarm | None = None

    def start(
        self, plan: LaunchFile, host: str, argv: list[str], env: dict[str, str], ignored: list[int]
    ) -> None:
        warm = plan["warm"]
        assert warm
        offered = next((name for name in _MPI_OFFERS if name in env), None)
        if offered and warm["may_use_mpi"]:
            raise NotWarm(
                f"the launcher sets {offered}, so MPI may have to know each rank's process "
                "(if the trainer does not use MPI, set `mpi: false`)"
            )
        call = PythonCall.of(argv, env, plan["cwd"])
        os.umask(mask := os.umask(0))
        request = {
            "argv": call.argv,
            "env": call.env,
            "cwd": plan["cwd"],
            "next_lease": plan["next_lease"],
            "group": os.getpgrp(),
            "cpus": sorted(os.sched_getaffinity(0)),
            "umask": mask,
            "limits": [resource.getrlimit(limit) for limit in link.LIMITS],
            "ignored": ignored,
        }
        self.stderr, sink = os.pipe()
        parent, stdin = socket.socket(socket.AF_UNIX), os.open(os.devnull, os.O_RDWR)
        try:
            parent.connect(link.address(warm, host))
            if not link.is_own_user(parent):
                raise NotWarm("another user holds the warm parent's address")
            link.send_request(parent, request, [stdin, 1, sink])
            self._channel = Channel(parent)
            self._await_rank()
        except (OSError, NotWarm) as error:
            parent.close()
            os.close(self.stderr)
            raise error if isinstance(error, NotWarm) else NotWarm("there is no warm parent", False) from None
        finally:
            os.close(sink)
            os.close(stdin)

    def _await_rank(self) -> None:
        deadline = time.monotonic() + IMPORT_SECONDS
        while not self.pid and self.returncode is None:
            if self._refusal or self._channel.broken:
                raise self._refusal or NotWarm("the warm parent died", lasting=False)
            if time.monotonic() > deadline:
                raise NotWarm(f"the warm parent did not answer in {IMPORT_SECONDS} s")
            if self._received:
                self.returncode = -self._received[0]
                self._channel.sock.close()
                return
            select.select([self._channel], [], [], 0.1)
            self._listen()

    def _listen(self) -> None:
        for message in [] if self._channel.broken else self._channel.receive():
            self.pid = message.get("pid", self.pid)
            self.returncode = message.get("status", self.returncode)
            self._leaving_with = message.get("leaving", self._leaving_with)
            if "refusal" in message:
                self._refusal = NotWarm(message["refusal"], message["lasting"])
            if "cold" in message:
                self._notify({"cold": message["cold"], "lasting": message["lasting"]})

    @property
    def news(self) -> list[int]:
        """Descriptors that become readable when `poll` may have something new to say."""
        return [] if self._channel.broken or self.returncode is not None else [self._channel.fileno()]

    def poll(self) -> int | None:
        if self.returncode is None:
            self._listen()
        if self.returncode is None and not self._is_alive():
            self._gone_at = self._gone_at or time.monotonic()
            if self._channel.broken or time.monotonic() - self._gone_at > 2:  # its parent will not tell
                self.returncode = 1 if self._leaving_with is None else self._leaving_with
                if self._leaving_with is None:
                    os.write(2, LOST_PARENT.encode())
        return self.returncode

    def _is_alive(self) -> bool:
        return stat_fields(self.pid)[:1] not in ([], [b"Z"])

    def send_signal(self, number: int) -> None:
        if self.pid and self.returncode is None:
            with ignoring("signal the rank", ProcessLookupError):
                os.kill(self.pid, number)

    def shares_signals(self) -> bool:
        """Whether a signal for the shim's process group reaches the rank by itself."""
        try:
            return os.getpgid(self.pid) == os.getpgrp()
        except ProcessLookupError:
            return True


def ignored_signals() -> list[int]:
    """Those that a cold rank would inherit as ignored."""
    own = (signal.SIGPIPE, signal.SIGXFSZ)  # which Python ignores anyway
    return [n for n in range(1, 32) if n not in own and signal.getsignal(n) == signal.SIG_IGN]
