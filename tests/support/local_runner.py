"""Changes to how the local scheduler's runners keep time, so that no job has to race its walltime."""

import textwrap

from tests.support.python_startup import startup_variables

_SITECUSTOMIZE = """
import sys
if any("campaign_providers.local.keeper" in word for word in sys.orig_argv):
    from campaign_providers.local import runner
"""

_ROUND_UP = """
import dataclasses, math
run = runner.JobRunner.run
def rounded(self):
    self.record = dataclasses.replace(self.record, walltime=60 * math.ceil(self.record.walltime / 60))
    run(self)
runner.JobRunner.run = rounded
"""

_JUMP = """
import os, time
now = time.time
time.time = lambda: now() + {seconds} * os.path.exists({file!r})
"""


def round_walltimes_up(folder, monkeypatch):
    """To whole minutes, as Slurm does. A job still keeps to what it asked for, from when it has started."""
    _run_in_runners(folder, monkeypatch, _ROUND_UP)


def jump_ahead(folder, monkeypatch, seconds, file):
    """The runners' clock moves on by so much once the file exists."""
    _run_in_runners(folder, monkeypatch, _JUMP.format(seconds=seconds, file=str(file)))


def _run_in_runners(folder, monkeypatch, code):
    variables = startup_variables(folder / "runner-site", _SITECUSTOMIZE + textwrap.indent(code, "    "))
    monkeypatch.setenv("PYTHONPATH", variables["PYTHONPATH"])
