"""Real ranks for tests, forked from one parent that has imported torch."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from tests.support.waiting import wait_for

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.train.preload"])


class Job:
    """`function(*arguments)` on each of `size` ranks, with torchrun's variables and `env`."""

    def __init__(self, size, function, *arguments, env=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="ranks-")
        self._folder = Path(self._scratch.name)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {
            "WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "CAMPAIGN_DEVICE": "cpu",
        }
        self.processes = []
        for rank in range(size):
            variables = shared | {"RANK": rank, "LOCAL_RANK": rank} | (env or {})
            (self._folder / f"{rank}.log").touch()
            process = _FORKS.Process(
                target=_main, args=(self._folder, variables, function, arguments), daemon=True
            )
            process.start()
            self.processes.append(process)

    def log(self, rank=0):
        return (self._folder / f"{rank}.log").read_text()

    def until(self, text):
        wait_for(lambda: text in self.log() or not self.processes[0].is_alive(), f"{text!r} in the log")
        assert text in self.log(), self.log()
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        return self.join()

    def join(self):
        """Each rank's exit code."""
        for process in self.processes:
            process.join(180)
            if process.is_alive():
                self.kill()
                raise AssertionError(f"the ranks hang:\n{self.log()}")
        return [process.exitcode for process in self.processes]

    def results(self):
        codes = self.join()
        assert set(codes) == {0}, "\n".join([str(codes), *map(self.log, range(len(codes)))])
        return [pickle.loads((self._folder / f"{rank}.result").read_bytes()) for rank in range(len(codes))]

    def errors(self):
        """The last line of each rank's traceback."""
        codes = self.join()
        assert set(codes) == {1}, f"{codes}\n{self.log()}"
        return [self.log(rank).splitlines()[-1] for rank in range(len(codes))]


def _main(folder, variables, function, arguments):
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
        sys.exit(1)
    (folder / f"{variables['RANK']}.result").write_bytes(pickle.dumps(result))
