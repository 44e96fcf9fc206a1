"""The end of an attempt's output is read, even if the thread that reads it is late."""

import os
import threading
from types import SimpleNamespace

from campaign.supervisor.output import OutputReader


def test_the_last_steps_are_heard_before_the_reader_closes():
    steps, runs = [], threading.Event()
    reader = OutputReader(
        SimpleNamespace(write=len),
        SimpleNamespace(feed=lambda *_: runs.wait()),
        lambda reading: steps.append(reading.step),
        lambda *_: None,
    )
    os.write(reader.sink, b"step 1 loss 2.0\nstep 2 loss nan\n")
    os.close(reader.sink)
    threading.Timer(1.5, runs.set).start()
    reader.close(writers_are_dead=True)
    assert steps == [1, 2]
