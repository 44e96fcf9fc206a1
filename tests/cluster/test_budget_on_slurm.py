"""A budget on a real Slurm, which counts in whole minutes."""

import re
from datetime import datetime

import pytest

from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster

pytestmark = pytest.mark.slurm


@pytest.fixture
def slurm(project):
    with slurm_cluster() as cluster:
        project.use(cluster.env)
        yield cluster
        project.close()
    project.close = lambda: None


def test_the_last_job_asks_for_what_is_left_saves_and_is_not_followed(project, slurm):
    train = toy(f"--pace 0.1 --every 0 --until {project.gate}", spares=1, walltime="30m")
    project.start({"train": train}, site="slurm", budget={"node_hours": 0.05})  # 90 s on two nodes
    project.until_settled()
    status = project.run("--repair", code=1)
    stage = status["stages"]["train"]
    assert (stage["state"], stage["checkpoint"]["step"]) == ("stopped", stage["step"]), project.notes()
    (job,) = stage["jobs"]
    said = dict(re.findall(r"(\w+)=(\S+)", slurm.client("scontrol", "show", "job", job["id"])))
    ran = datetime.fromisoformat(said["EndTime"]) - datetime.fromisoformat(said["StartTime"])
    assert (said["TimeLimit"], said["JobState"], slurm.queue()) == ("00:01:00", "COMPLETED", [])
    assert status["node_hours"]["spent"] == pytest.approx(2 * ran.total_seconds() / 3600)
