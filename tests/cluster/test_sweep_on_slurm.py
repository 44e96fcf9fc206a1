"""A sweep on a real Slurm, with no driver."""

import pytest

from tests.support.cluster import slurm_cluster
from tests.support.sweeps import check_real_sweep, real_sweep

pytestmark = pytest.mark.slurm


def test_the_jobs_choose_the_best_variant(project):
    with slurm_cluster() as cluster:
        project.use(cluster.env)
        try:
            project.start(real_sweep(project), site="slurm")
            project.gate.touch()
            check_real_sweep(project)
            assert cluster.queue() == []
        finally:
            project.close()
            project.close = lambda: None
