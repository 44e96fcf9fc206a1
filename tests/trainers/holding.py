"""Keeps an unchanged script from outrunning a kill, which takes as long to arrive as the machine is busy."""

from tests.support.python_startup import startup_variables

HOLD = """
import os, threading

def mkdir(path, *args, plain=os.mkdir, **kwargs):
    if os.environ.get("CAMPAIGN_ATTEMPT") == "1" and os.path.basename(path) == {name!r}:
        threading.Event().wait()
    return plain(path, *args, **kwargs)

os.mkdir = mkdir
"""


def hold_before_save(project, name):
    """A first attempt waits to be killed when it is about to make the checkpoint folder `name`."""
    project.use(startup_variables(project.root / "hold", HOLD.format(name=name)))
