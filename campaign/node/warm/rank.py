"""Turns a fork of the parent into what `python script.py` would have been."""

from __future__ import annotations

import builtins
import ctypes
import functools
import importlib
import importlib.machinery
import os
import resource
import runpy
import signal
import socket
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from campaign.node import storage
from campaign.node.command import PythonCall
from campaign.node.diagnostics import ignoring, say
from campaign.node.hook import sitecustomize
from campaign.node.processes import stat_fields
from campaign.node.variables import ATTEMPT_ID_VARIABLE
from campaign.node.warm import late_variables, link, rendezvous
from campaign.node.warm.preload import Preloaded
from campaign.node.wire import Message, encode

NOT_SOURCE = (".pyc", ".pyz", ".zip")

_HERE = os.path.dirname(__file__)


class ProcessTitle(NamedTuple):
    """What /proc shows as a process's arguments and variables: the memory that it started with.

    So the parent starts with padding in both, and each rank writes its own over that.
    """

    variables: int  # an address
    size: int

    @classmethod
    def take(cls) -> ProcessTitle:
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        start = getenv(link.PADDING.encode()) - len(link.PADDING) - 1
        return cls(start, len(link.PADDING) + 1 + len(os.environ.pop(link.PADDING)))

    def show(self, argv: list[str], variables: Iterable[str]) -> None:
        _overwrite(self.variables, self.size, variables)
        start, end = map(int, stat_fields("self")[45:47] or (0, 0))
        if start:
            _overwrite(start, end - start - 1, argv)


def _overwrite(address: int, size: int, words: Iterable[str]) -> None:
    ctypes.memmove(address, os.fsencode("\0".join(words))[: size - 1].ljust(size, b"\0"), size)


class _Shim:
    """The way to the shim, in a process whose script may close or reuse any descriptor."""

    def __init__(self, peer: socket.socket) -> None:
        self._descriptor = peer.detach()
        self._own = (os.getpid(), os.fstat(self._descriptor).st_ino)

    def tell(self, message: Message) -> bool:
        with ignoring("reach the shim"):
            if (os.getpid(), os.fstat(self._descriptor).st_ino) == self._own:
                return bool(os.write(self._descriptor, encode(message)))
        return False


def become(
    peer: socket.socket, request: Message, stdio: list[int], preloaded: Preloaded, title: ProcessTitle
) -> Callable[[], None]:
    """Returns what runs the trainer."""
    call, shim = PythonCall(request["argv"], request["env"]), _Shim(peer)
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)
        os.close(descriptor)
    own = [name for name in call.env if call.env[name] != preloaded.env.get(name)]
    own.sort(key=lambda name: name != ATTEMPT_ID_VARIABLE)  # first, since the teardown looks for it
    title.show(call.argv, (f"{name}={call.env[name]}" for name in own))
    _take_place(request)
    superseded = storage.wait_out(lambda: storage.exists(request["next_lease"]), say)
    if superseded or not shim.tell({"pid": os.getpid()}):
        os._exit(1)  # the attempt ended while the parent was importing
    _take_variables({**call.env, **preloaded.writes})
    for number, said in enumerate(preloaded.output, 1):
        os.write(number, said)
    if os.isatty(1) and not sys.stdout.write_through:  # type: ignore[union-attr]
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _reseed(preloaded.seeded)
    sys.argv[:] = ["-m" if call.is_module else call.target, *call.arguments]
    sys.orig_argv = call.argv
    if "sitecustomize" in sys.modules and not sys.flags.ignore_environment:
        sitecustomize._start()
    rendezvous.dial_when_listening()
    late_variables.watch(preloaded, functools.partial(_start_cold, call, request["cwd"], shim))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return functools.partial(_run, call, shim)


def _take_place(request: Message) -> None:
    """What a process inherits from its launcher."""
    try:
        os.setpgid(0, request["group"])
    except OSError:  # another session, as in another job step
        os.setpgid(0, 0)
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cpus"])
    for limit, values in zip(link.LIMITS, request["limits"]):
        with ignoring(f"set resource limit {limit}", ValueError, OSError):
            resource.setrlimit(limit, values)
    for number in request["ignored"]:
        signal.signal(number, signal.SIG_IGN)


def _take_variables(env: dict[str, Any]) -> None:
    now = dict(os.environ)
    for name in now:
        if env.get(name) is None:
            del os.environ[name]
    os.environ.update({name: value for name, value in env.items() if value not in (None, now.get(name))})


def _reseed(seeded: set[str]) -> None:
    """Python's own `random` does this at every fork."""
    if "numpy.random" in sys.modules and "numpy.random" not in seeded:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules and "torch" not in seeded:
        sys.modules["torch"].default_generator.seed()


def _start_cold(call: PythonCall, cwd: str, shim: _Shim, reason: str) -> None:
    shim.tell({"cold": reason, "lasting": True})
    sys.stdout.flush()
    sys.stderr.flush()
    os.chdir(cwd)
    os.execve(call.executable(cwd), call.argv, call.env)


def _run(call: PythonCall, shim: _Shim) -> None:
    """The shim hears the exit code from here too, in case the parent is no longer there to tell."""
    main: Any = types.ModuleType("__main__")
    main.__builtins__, main.__annotations__ = builtins, {}
    sys.modules["__campaign_parent__"], sys.modules["__main__"] = sys.modules["__main__"], main
    importlib.invalidate_caches()
    try:
        if call.is_module:
            sys.modules.pop(call.target, None)
            runpy._run_module_as_main(call.target)  # type: ignore[attr-defined]
        else:
            main.__file__, main.__cached__ = os.path.join(os.getcwd(), call.target), None
            main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
            with open(main.__file__, "rb") as file:
                source = file.read()
            exec(compile(source, main.__file__, "exec", dont_inherit=True), main.__dict__)
    except SystemExit as leaving:
        shim.tell({"leaving": sitecustomize.exit_status(leaving.code)})
        raise
    except BaseException:
        shim.tell({"leaving": 1})
        sys.excepthook = functools.partial(_without_our_frames, sys.excepthook)
        raise
    shim.tell({"leaving": 0})


def _without_our_frames(
    hook: Any, kind: Any, error: BaseException, trace: types.TracebackType | None
) -> None:
    while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) == _HERE:
        trace = trace.tb_next
    hook(kind, error.with_traceback(trace), trace)
