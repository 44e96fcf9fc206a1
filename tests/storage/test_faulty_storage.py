"""The fixture itself: if it injected nothing, every test that uses it would pass."""

import errno
import socket
import subprocess
import sys

import pytest

WORK = """
import os, sys
for work in (lambda: os.mkdir("a"), lambda: os.stat("."), lambda: os.listdir("."), lambda: os.stat("/")):
    try:
        work()
        print(0)
    except OSError as error:
        print(error.errno)
"""
COMMAND = (sys.executable, "-I", "-S", "-c", WORK)


def errors():
    return [int(word) for word in subprocess.check_output(COMMAND).split()]


@pytest.mark.parametrize(
    ("where", "failed"),
    [
        ({}, [0, 1, 2]),
        ({"operations": ["stat", "list"]}, [1, 2]),
        ({"path": "project/a"}, [0]),
        ({"host": socket.gethostname()}, [0, 1, 2]),
        ({"host": f"!{socket.gethostname()}"}, []),
        ({"first": 2, "last": 2}, [1]),
    ],
)
def test_a_fault_holds_where_it_is_told_to(storage, where, failed):
    with storage.failing(errno.ESTALE, **where):
        assert errors() == [errno.ESTALE if index in failed else 0 for index in range(4)]


def test_calls_are_counted_and_a_stalled_one_goes_on_afterwards(project, storage):
    storage.record_calls()
    with storage.stalled(operations=["stat"]):
        process = subprocess.Popen(COMMAND, stdout=subprocess.DEVNULL)
        project.wait(lambda: storage.count == 2, "the stalled call")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.3)
    assert process.wait() == 0
    assert [call.operation for call in storage.calls()] == ["change", "stat", "list"]
