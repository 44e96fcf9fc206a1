"""The parent's imports, and what they depended on: a rank that differs in any of it cannot be forked."""

from __future__ import annotations

import collections
import contextlib
import gc
import importlib
import importlib.util
import os
import random
import re
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from campaign.node.command import NotWarm

ALWAYS = ("torch", "torch._dynamo")  # building DDP or an optimizer imports the second

# Read by the interpreter or by native code as it loads, where no read can be seen.
READ_NATIVELY = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|BLIS|NUMEXPR|DNNL|ONEDNN|ATEN|TORCH_CPP|GLOG|MALLOC|LD)_.*"
    r"|PYTORCH_(\w+_)?ALLOC_CONF"
)
# What only the launcher can make true of a process, or Python as it starts.
_SET_AT_START = re.compile(
    r"PYTHON.*|LANG|LC_.*|TZ|SLURM_MEM_BIND_TYPE|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
_SHAREABLE_FILES = ("/dev/null", "/dev/urandom", "/dev/random")
_FORKABLE_THREADS = ("jemalloc_bg_thd",)


class Preloaded:
    """Imports the libraries, and decides whether a given rank would have imported them alike."""

    def __init__(self) -> None:
        self.env = dict(os.environ)  # before the imports
        self.reads: dict[str, str] = {}  # each variable that an import read, to the package that was loading
        self.writes: dict[str, str | None] = {}
        self.seeded: set[str] = set()  # generators that an import seeded, as it would in a cold rank too
        self.modules: set[str] = set()  # that every rank inherits
        self.output = (b"", b"")
        self.random_state = random.getstate()  # as the imports left it
        self._loading = ""
        self._stamps: dict[str, int | None] = {}
        self._cpus = os.sched_getaffinity(0)

    def load(self, listed: Sequence[str]) -> None:
        """May be called again, with more."""
        gc.disable()
        names = [*(ALWAYS if importlib.util.find_spec("torch") else ()), *listed]
        with self._keeping_output(), self._noting_reads(), contextlib.ExitStack() as seeds:
            files = _open_files()
            for place, name in enumerate(names):
                self._loading = name.partition(".")[0]
                if place == len(names) - len(listed):
                    seeds.enter_context(self._noting_seeds())
                try:
                    importlib.import_module(name)
                except BaseException as error:
                    said = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                    raise NotWarm(f"importing {name} before the ranks start fails ({said})") from None
                if fault := _unforkable(files):
                    raise NotWarm(f"importing {name} {fault}")
        now = dict(os.environ)
        self.writes = {
            name: now.get(name) for name in {*now, *self.env} if now.get(name) != self.env.get(name)
        }
        self._stamps = {path: _stamp(path) for path in _changeable_paths()}
        self.modules = set(sys.modules) - {"__main__"}
        self.random_state = random.getstate()
        gc.freeze()  # or each rank's first collection would copy every page
        gc.enable()

    @contextlib.contextmanager
    def _keeping_output(self) -> Iterator[None]:
        """What the imports print belongs in each rank's output."""
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            tempfile.tempdir = None  # a rank may have another TMPDIR
            before = os.dup(1), os.dup(2)
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            try:
                yield
            finally:
                sys.stdout.flush()
                sys.stderr.flush()
                for number, descriptor in enumerate(before, 1):
                    os.dup2(descriptor, number)
                    os.close(descriptor)
                said = [os.pread(file.fileno(), 1 << 20, 0) for file in (out, err)]
                self.output = (self.output[0] + said[0], self.output[1] + said[1])

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        kind: Any = type(os.environ)
        get, iterate = kind.__getitem__, kind.__iter__
        swept: collections.deque[str] = collections.deque()

        def noting_get(environ: Any, name: Any) -> Any:
            if swept and swept[0] == name:  # a walk over all variables depends on none in particular
                swept.popleft()
            else:
                self.reads.setdefault(os.fsdecode(name), self._loading)
            return get(environ, name)

        def noting_iterate(environ: Any) -> Any:
            swept.clear()
            swept.extend(iterate(environ))
            return iterate(environ)

        kind.__getitem__, kind.__iter__ = noting_get, noting_iterate
        try:
            yield
        finally:
            kind.__getitem__, kind.__iter__ = get, iterate

    @contextlib.contextmanager
    def _noting_seeds(self) -> Iterator[None]:
        def noting(module: Any, name: str) -> Any:
            def seed(*arguments: Any, **named: Any) -> Any:
                if any(value is not None for value in (*arguments, *named.values())):
                    self.seeded.add(module.__name__)
                return original(*arguments, **named)

            original = getattr(module, name)
            setattr(module, name, seed)
            return module, name, original

        patched = [noting(random, "seed")]
        if importlib.util.find_spec("numpy"):
            patched.append(noting(importlib.import_module("numpy.random"), "seed"))
        torch = sys.modules.get("torch")
        first_seed = torch and torch.initial_seed()
        try:
            yield
        finally:
            for module, name, original in patched:
                setattr(module, name, original)
        if torch and torch.initial_seed() != first_seed:
            self.seeded.add("torch")

    def change(self) -> str | None:
        changed = next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)
        return changed and f"{changed} has changed since the warm parent imported it"

    def objection(self, env: Mapping[str, str], cpus: set[int]) -> str | None:
        """Why a rank with these variables and CPUs would have imported otherwise."""
        for name in sorted(env.keys() | self.env.keys()):
            if env.get(name) == self.env.get(name):
                continue
            if name in self.reads:
                return f"importing {self.reads[name]} reads {name}, which differs between ranks or attempts"
            if READ_NATIVELY.fullmatch(name) or _SET_AT_START.fullmatch(name):
                return f"{name} has to be set when a process starts, and differs between ranks or attempts"
        if not cpus <= self._cpus:
            return "the rank is bound to CPUs that the warm parent may not use"
        if cpus != self._cpus and any(
            name in env for name in ("OMP_PLACES", "OMP_PROC_BIND", "KMP_AFFINITY")
        ):
            return "OpenMP binds its threads as it loads, and each rank has its own CPUs"
        if cpus != self._cpus and "OMP_NUM_THREADS" not in env:
            return "OpenMP counts the CPUs as it loads, and each rank has its own (set OMP_NUM_THREADS)"
        return None


def _stamp(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None


def _changeable_paths() -> list[str]:
    """The folders into which packages are installed, and each module that lies outside them."""
    installed = [entry for entry in sys.path if entry.endswith("-packages")]
    settled = tuple(f"{folder}/" for folder in (*installed, os.path.dirname(os.__file__)))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return installed + [f for f in files if isinstance(f, str) and f[:1] == "/" and not f.startswith(settled)]


def _open_files() -> set[tuple[str, str]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the descriptor of the listing itself
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found


def _unforkable(files_before: set[tuple[str, str]]) -> str | None:
    """What has been done that a forked process could not go on with."""
    torch = sys.modules.get("torch")
    devices = [module for kind in ("cuda", "xpu") if (module := getattr(torch, kind, None))]
    if any(module.is_initialized() for module in devices):
        return "touches a device"
    if "mpi4py.MPI" in sys.modules:
        return "loads MPI"
    for _, path in sorted(_open_files() - files_before):
        if path not in _SHAREABLE_FILES:
            return f"touches a device ({path})" if path.startswith("/dev/") else f"keeps {path} open"
    if threading.active_count() > 1:
        return f"starts a thread ({threading.enumerate()[-1].name})"
    if not (pid := os.fork()):  # which also makes OpenBLAS stop its threads
        os._exit(any(getattr(module, "_is_in_bad_fork", bool)() for module in devices))
    if os.waitpid(pid, 0)[1]:
        return "touches a device"
    for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/stat") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(")")
            if name not in _FORKABLE_THREADS and not int(rest.split()[6]) & 4:  # PF_EXITING
                return "starts native threads, as a parallel computation does"
    return None
