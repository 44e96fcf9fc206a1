"""Starts one node's warm parent, and answers in its place once it has gone."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess

from campaign.node import threads
from campaign.node.command import NotWarm, PythonCall
from campaign.node.diagnostics import ignoring
from campaign.node.processes import stat_fields
from campaign.node.variables import host_command
from campaign.node.warm import link
from campaign.node.wire import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from campaign.node.launch_files import CachePlan, WarmPlan

_PARENT = os.path.join(os.path.dirname(__file__), "parent.py")
_PADDING_BYTES = 16 << 10


class WarmParentKeeper:
    """Owns the parent's address, so that shims can connect at once and wait while the parent imports."""

    def __init__(self, plan: CachePlan, host: str) -> None:
        warm = plan["warm"]
        assert warm
        self.reason: str | None = None  # why there is no parent
        self.lasting = False  # whether another would fare no better
        self.preload = set(warm["preload"])
        self._parent: subprocess.Popen[bytes] | None = None
        self._closed, self._close = os.pipe()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(link.address(warm, host))
            self._listener.listen(1024)
            self._start(plan, warm, host)
        except NotWarm as error:
            self.reason, self.lasting = str(error), error.lasting
        except OSError as error:
            self.reason = f"the warm parent cannot be started ({error})"
        self._thread = threads.start_thread("warm parent's keeper", self._stand_in, restart=True)

    def _start(self, plan: CachePlan, warm: WarmPlan, host: str) -> None:
        call = PythonCall.of(*host_command(plan, host), plan["cwd"])
        left_out = ("CAMPAIGN_AGENT", link.PADDING)
        env = {name: value for name, value in call.env.items() if name not in left_out}
        listener, padding = self._listener.fileno(), " " * min(len(" ".join(call.argv)) + 256, _PADDING_BYTES)
        self._parent = subprocess.Popen(
            [call.executable(plan["cwd"]), *call.options, _PARENT, str(listener), padding],
            cwd=plan["cwd"],
            env={**env, link.PADDING: " " * _PADDING_BYTES},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[listener],
            bufsize=0,
        )
        assert self._parent.stdin
        self._parent.stdin.write(encode({"argv": call.argv, "preload": warm["preload"]}))

    def import_too(self, modules: list[str]) -> None:
        """Between attempts. The parent does so before it answers the next shim."""
        more = [name for name in modules if name not in self.preload]
        self.preload.update(more)
        if more and self._parent and self._parent.stdin:
            with ignoring("ask the warm parent for more imports"):
                self._parent.stdin.write(encode({"preload": more}))

    def _stand_in(self) -> None:
        """Once the parent has gone, tell each shim that calls why it has to start cold."""
        if self._parent and not self.reason:
            self._await_end(self._parent)
        poll = select.poll()
        for source in (self._closed, self._listener.fileno()):
            poll.register(source, select.POLLIN)
        with ignoring("answer a shim in the warm parent's place"):
            while self._closed not in dict(poll.poll()):
                with self._listener.accept()[0] as shim:
                    if received := link.receive_request(shim):
                        for descriptor in received[1]:
                            os.close(descriptor)
                        link.tell(shim, {"refusal": self.reason, "lasting": self.lasting})

    def _await_end(self, parent: subprocess.Popen[bytes]) -> None:
        assert parent.stdout
        status = parent.wait()
        os.set_blocking(parent.stdout.fileno(), False)
        last = (parent.stdout.read(1 << 16) or b"").decode(errors="replace").strip().rpartition("\n")[2]
        try:
            said = json.loads(last)
            self.lasting, self.reason = said["lasting"], said["reason"]
        except (ValueError, KeyError, TypeError):
            how = f"died from signal {-status}" if status < 0 else f"exited with {status}"
            self.reason = f"the warm parent {how} ({last[:200]})" if last else f"the warm parent {how}"

    def loss(self) -> str | None:
        """What has become of a parent that another one could replace."""
        if self._parent and not self.reason and stat_fields(self._parent.pid)[:1] == [b"T"]:
            return "the warm parent was stopped"
        return None if self.lasting else self.reason

    def close(self) -> None:
        if self._parent:
            self._parent.kill()
        os.close(self._close)
        self._thread.join(10)
        self._listener.close()
        os.close(self._closed)
        for pipe in (self._parent.stdin, self._parent.stdout) if self._parent else ():
            assert pipe
            pipe.close()


Keeper = WarmParentKeeper  # agents of the first release import this module late, and ask for this name
