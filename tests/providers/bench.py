"""One scheduler, with the short forms that its tests share."""

import shlex

import pytest

from campaign.testing import SchedulerHarness
from campaign_providers.local.processes import identify

SLURM_MARKS = [pytest.mark.slurm, pytest.mark.xdist_group("providers-slurm")]


class Bench(SchedulerHarness):
    def __init__(self, kind, folder, cluster=None):
        super().__init__(kind, folder)
        self.cluster = cluster

    def asked_in_jobs(self):
        """No other client may take the job for its own."""
        return ("local", "slurm", "pbs")


def on(*kinds):
    """Run a test with the `bench` fixture on each of these schedulers."""
    params = [pytest.param(kind, marks=SLURM_MARKS if kind == "slurm" else []) for kind in kinds]
    return pytest.mark.parametrize("bench", params, indirect=True)


def fake_client(folder, monkeypatch, name, script):
    """Put a shell script first on PATH, in place of a scheduler's command."""
    (folder / "fakes").mkdir(exist_ok=True)
    path = folder / "fakes" / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=":")


def replying(code, out="", err=""):
    return f"printf %s {shlex.quote(out)}; printf %s {shlex.quote(err)} >&2; exit {code}"


def is_gone(pid):
    return identify(int(pid)) is None
