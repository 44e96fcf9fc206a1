"""Real ranks for tests, forked from one parent that has imported torch."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from campaign.node.probe import free_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.train.preload"])


class Job:
    """`function(*arguments)` on each of `size` ranks, with torchrun's variables and `env`.

    A rank that has returned or raised stays until `join` lets it go. Otherwise it could close the store, or
    its connections, under a slower rank, which would then fail for that reason alone.
    """

    def __init__(self, size, function, *arguments, env=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="ranks-")
        self._folder = Path(self._scratch.name)
        shared = {
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "CAMPAIGN_DEVICE": "cpu",
        }
        self.processes, self._pipes = [], []
        for rank in range(size):
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank} | (env or {})
            (self._folder / f"{rank}.log").touch()
            ours, theirs = _FORKS.Pipe()
            process = _FORKS.Process(
                target=_main, args=(self._folder, variables, theirs, function, arguments), daemon=True
            )
            with theirs:
                process.start()
            self._pipes.append(ours)
            self.processes.append(process)

    def log(self, rank=0):
        return (self._folder / f"{rank}.log").read_text()

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.join()

    def join(self, expected="returned"):
        """Each rank's exit code. They leave once all have ended as `expected`, or one in another way."""
        running = {
            pipe: process
            for pipe, process in zip(self._pipes, self.processes, strict=True)
            if not pipe.closed
        }
        while running:
            ready = multiprocessing.connection.wait(
                [*running, *(process.sentinel for process in running.values())], 180
            )
            if not ready:
                self._fail_as_hung()
            if ready[0] not in running or _ending(ready[0]) != expected:
                break
            del running[ready[0]]
        for pipe in self._pipes:
            pipe.close()
        for process in self.processes:
            process.join(180)
            if process.is_alive():
                self._fail_as_hung()
        return [process.exitcode for process in self.processes]

    def _fail_as_hung(self):
        self.kill()
        raise AssertionError("\n".join(["the ranks hang:", *map(self.log, range(len(self.processes)))]))

    def results(self):
        codes = self.join()
        assert set(codes) == {0}, "\n".join([str(codes), *map(self.log, range(len(codes)))])
        return [pickle.loads((self._folder / f"{rank}.result").read_bytes()) for rank in range(len(codes))]

    def errors(self):
        """The last line of each rank's traceback."""
        codes = self.join(expected="raised")
        assert set(codes) == {1}, f"{codes}\n{self.log()}"
        return [self.log(rank).splitlines()[-1] for rank in range(len(codes))]


def open_sockets():
    """Counted by descriptor: the kernel's table of connections skips rows while other processes change it."""
    descriptors = Path("/proc/self/fd").iterdir()
    return sum(descriptor.is_socket() for descriptor in descriptors)


def _ending(pipe):
    try:
        return pipe.recv()
    except (EOFError, OSError):
        return "exited"


def _stay(pipe, ending):
    with contextlib.suppress(EOFError, OSError):
        pipe.send(ending)
        pipe.recv()


def _main(folder, variables, pipe, function, arguments):
    for name in [name for name in os.environ if name.startswith("CAMPAIGN_")]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    log = os.open(folder / f"{variables['RANK']}.log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    warnings.simplefilter("ignore", ResourceWarning)
    try:
        result = function(*arguments)
    except Exception:
        traceback.print_exc()
        _stay(pipe, "raised")
        sys.exit(1)
    (folder / f"{variables['RANK']}.result").write_bytes(pickle.dumps(result))
    _stay(pipe, "returned")
