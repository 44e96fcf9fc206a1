"""The published contract suite, on each built-in scheduler."""

import pytest

from campaign.testing import SchedulerContract
from tests.providers.bench import on


class OnBench(SchedulerContract):
    @pytest.fixture
    def harness(self, bench):
        return bench


@on("local")
class TestLocal(OnBench):
    pass


@on("slurm")
class TestSlurm(OnBench):
    pass


@on("pbs")
class TestPbs(OnBench):
    excludes_hosts = False
    releases_successors = False
