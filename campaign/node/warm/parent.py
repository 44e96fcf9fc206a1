"""The warm parent, under the trainer's own Python: `python [OPTIONS] parent.py LISTENER PADDING`.

It reads what to import from stdin, imports, and forks a rank for each shim that asks. A further line on stdin
names more to import. It leaves once stdin has closed and its ranks have ended.
"""

from __future__ import annotations

import os
import sys

if __name__ == "__main__":
    _HAS_OWN_FOLDER = sys.path[0] == os.path.dirname(os.path.realpath(__file__))  # not with -I or -P
    if _HAS_OWN_FOLDER:
        del sys.path[0]
    sys.path.insert(0, os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))

import contextlib
import json
import random
import select
import signal
import socket
from typing import NoReturn

from campaign.node.command import NotWarm, PythonCall
from campaign.node.warm import link, rank
from campaign.node.warm.preload import Preloaded
from campaign.node.wire import Message, encode

# A scheduler sends these to every process of a job, and the parent has to report how its ranks took them.
_OUTLIVED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class Parent:
    """Forks a rank for each shim whose command it can stand in for, and tells the shim how the rank ended."""

    def __init__(self, listener: socket.socket, call: PythonCall, preloaded: Preloaded) -> None:
        self._listener, self._preloaded = listener, preloaded
        self._identity = _identity(call, os.getcwd())
        self._shims: dict[int, socket.socket] = {}  # by their ranks' pids
        self._wake, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker)
        self._poll = select.poll()
        for source in (0, self._wake, listener):
            self._poll.register(source, select.POLLIN)

    def serve(self) -> tuple[socket.socket, Message, list[int]]:
        """Returns only in a new rank."""
        kept = True
        while kept or self._shims:
            for source, _ in self._poll.poll():
                if source == 0 and (order := _read_order()):
                    if not self._preloaded.change():  # or the next shim hears of that
                        _import(self._preloaded, order["preload"])
                elif source == 0:
                    kept = False
                    self._poll.unregister(0)
                    self._poll.unregister(self._listener)
                    self._listener.close()
                elif source == self._wake:
                    os.read(self._wake, 4096)
                    self._report_exits()
                elif source != self._listener.fileno():
                    self._end_rank_of(source)
                elif forked := self._fork(self._listener.accept()[0]):
                    return forked
        return _leave("its keeper has gone")

    def _fork(self, shim: socket.socket) -> tuple[socket.socket, Message, list[int]] | None:
        if not (received := link.receive_request(shim)):
            shim.close()
            return None
        request, stdio = received
        changed = self._preloaded.change()
        try:
            self._check(request, changed)
            pid = os.fork()
        except (NotWarm, OSError) as error:
            link.tell(shim, {"refusal": str(error), "lasting": getattr(error, "lasting", False)})
            shim.close()
        else:
            if not pid:
                self._close_inherited()
                return shim, request, stdio
            self._shims[pid] = shim
            self._poll.register(shim, 0)  # for its hang-up alone
        for descriptor in stdio:
            os.close(descriptor)
        if changed and not self._shims:
            _leave(changed)
        return None

    def _check(self, request: Message, changed: str | None) -> None:
        if changed:
            raise NotWarm(changed, lasting=False)
        call = PythonCall(request["argv"], request["env"])
        if _identity(call, request["cwd"]) != self._identity:
            raise NotWarm("the Python, its options or the script's folder differ between ranks or attempts")
        if not call.is_module and (not os.path.isfile(call.target) or call.target.endswith(rank.NOT_SOURCE)):
            raise NotWarm(f"{call.target} is not a file of Python source")
        if objection := self._preloaded.objection(call.env, set(request["cpus"])):
            raise NotWarm(objection)

    def _close_inherited(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._on_child or signal.SIG_DFL)
        for other in (self._listener, *self._shims.values()):
            other.close()
        os.close(self._wake)
        os.close(self._waker)

    def _report_exits(self) -> None:
        with contextlib.suppress(ChildProcessError):  # no rank is left
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if shim := self._shims.pop(ended[0], None):
                    link.tell(shim, {"status": os.waitstatus_to_exitcode(ended[1])})
                    self._poll.unregister(shim)
                    shim.close()

    def _end_rank_of(self, descriptor: int) -> None:
        """A rank does not outlive its shim."""
        for pid, shim in list(self._shims.items()):
            if shim.fileno() == descriptor and _has_hung_up(shim):
                os.kill(pid, signal.SIGKILL)
                self._poll.unregister(self._shims.pop(pid))
                shim.close()


def _has_hung_up(shim: socket.socket) -> bool:
    """An event may be about an earlier owner of the descriptor."""
    poll = select.poll()
    poll.register(shim, 0)
    return bool(poll.poll(0))


def _first_import_path(call: PythonCall) -> str:
    calls_a_function = call.target == os.path.join(os.path.dirname(os.path.dirname(__file__)), "call.py")
    return (
        os.getcwd() if call.is_module or calls_a_function else os.path.dirname(os.path.realpath(call.target))
    )


def _identity(call: PythonCall, cwd: str) -> tuple[object, ...]:
    return call.executable(cwd), call.options, _first_import_path(call), os.path.realpath(cwd)


def _leave(reason: str, lasting: bool = False) -> NoReturn:
    """The last line of output tells the parent's keeper why."""
    with contextlib.suppress(OSError):  # the keeper has gone
        os.write(1, b"\n" + encode({"reason": reason, "lasting": lasting}))
    os._exit(0)


def _read_order() -> Message:
    """The keeper's next line, or nothing if it has gone. No buffer may hide a later one from `poll`."""
    with open(0, "rb", buffering=0, closefd=False) as lines:
        order: Message = json.loads(lines.readline() or "{}")
    return order


def _import(preloaded: Preloaded, modules: list[str]) -> None:
    try:
        preloaded.load(modules)
    except NotWarm as error:
        _leave(str(error), lasting=True)


def main(has_own_folder: bool) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _OUTLIVED)
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    plan = _read_order()
    title = rank.ProcessTitle.take()
    call = PythonCall(plan["argv"], os.environ)
    # The trainer finds this package where a cold one would, if at all.
    for name in [name for name in sys.modules if name.partition(".")[0] == "campaign"]:
        del sys.modules[name]
    del sys.path[0]
    if has_own_folder:
        sys.path.insert(0, _first_import_path(call))
    sys.argv[:] = ["-m" if call.is_module else call.target, *call.arguments]
    preloaded = Preloaded()
    _import(preloaded, plan["preload"])
    shim, request, stdio = Parent(listener, call, preloaded).serve()
    if "random" in preloaded.seeded:
        random.setstate(preloaded.random_state)
    rank.become(shim, request, stdio, preloaded, title)()


if __name__ == "__main__":
    main(_HAS_OWN_FOLDER)
