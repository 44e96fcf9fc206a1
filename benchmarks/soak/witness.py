"""Watches a campaign from outside, through its processes and its files, for two writers at once."""

import contextlib
import threading
import time
from pathlib import Path

import psutil

LOOK_SECONDS = 0.5
WAKING_SECONDS = 10  # for a rank on a node that has thawed to see the newer lease


def _is_rank(process):
    with contextlib.suppress(OSError):
        return any("gloo" in name.read_text() for name in Path(f"/proc/{process.pid}/task").glob("*/comm"))
    return False


def ranks_of(project):
    return [process for process in project.processes() if _is_rank(process)]


def _runs(process):
    with contextlib.suppress(psutil.Error):
        return process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    return False


class Witness(threading.Thread):
    def __init__(self, project, world):
        super().__init__(daemon=True)
        self.project, self.world = project, world
        self.longest_overlap = 0.0  # of more running ranks than one attempt has
        self.most_ranks = 0
        self.overwritten = set()  # checkpoints that changed after they were complete, by stage and step
        self.done = threading.Event()
        self._seen = {}

    def run(self):
        calm = time.monotonic()
        while not self.done.wait(LOOK_SECONDS):
            running = sum(map(_runs, ranks_of(self.project)))
            self.most_ranks = max(self.most_ranks, running)
            if running <= self.world:
                calm = time.monotonic()
            else:
                self.longest_overlap = max(self.longest_overlap, time.monotonic() - calm)
            with contextlib.suppress(FileNotFoundError):
                self._look_at_checkpoints()

    def _look_at_checkpoints(self):
        for marker in self.project.dir.glob("stages/*/checkpoints/step-*/.complete"):
            folder, sealed = marker.parent, marker.stat().st_mtime_ns
            files = {file.name: file.stat().st_mtime_ns for file in folder.iterdir()}
            if marker.exists() and self._seen.setdefault((folder, sealed), files) != files:
                self.overwritten.add((folder.parents[1].name, int(folder.name[5:])))
