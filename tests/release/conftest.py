import sys

import pytest

from tests.release.archive import queue_local_jobs, unpack


@pytest.fixture
def released(project):
    """Turns `project` into one that the release left, by name. Returns its placeholders' values."""
    if sys.platform != "linux":
        pytest.skip("the stored local jobs are those of a Linux machine")

    def open_project(name):
        (project.folder / "toy.py").unlink()
        return unpack(name, project.folder)

    return open_project


@pytest.fixture
def keepers(project, released):
    """Puts the project's queued local jobs back in the queue. Returns a function that lets them start."""
    held = []

    def start():
        for keeper in held:
            keeper.stdin.close()

    def queue():
        held.extend(queue_local_jobs(project.dir))
        return start

    yield queue
    for keeper in held:
        keeper.terminate()  # which cancels its job, if a failed test has left one
    start()
    for keeper in held:
        keeper.wait(60)
