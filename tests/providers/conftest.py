import contextlib

import pytest

from tests.providers.bench import Bench
from tests.support.cluster import slurm_cluster
from tests.support.pbs import pbs_cluster


@pytest.fixture(scope="package")
def slurm():
    with slurm_cluster(4, CLUSTER_MESSAGE_TIMEOUT="10", CLUSTER_KILL_WAIT="1") as cluster:
        yield cluster


@pytest.fixture
def bench(request, tmp_path, monkeypatch):
    """Parametrise it indirectly, with `local`, `slurm` or `pbs`."""
    with contextlib.ExitStack() as stack:
        cluster = None
        if request.param == "slurm":
            cluster = request.getfixturevalue("slurm")
        if request.param == "pbs":
            cluster = stack.enter_context(pbs_cluster(tmp_path))
        for name, value in (cluster.env if cluster else {}).items():
            monkeypatch.setenv(name, value)
        bench = Bench(request.param, tmp_path, cluster)
        stack.callback(bench.clear)
        yield bench
