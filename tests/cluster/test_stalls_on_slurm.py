"""On a real Slurm, a job that can never start needs a person, who is told once."""

import pytest

from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster

pytestmark = pytest.mark.slurm


@pytest.fixture
def slurm(project):
    with slurm_cluster(nodes=1) as cluster:
        project.use(cluster.env)
        yield cluster
        project.close()
    project.close = lambda: None


def test_a_lowered_time_limit_is_told_of_once_and_no_repair_fails_the_stage(project, slurm):
    told = project.root / "told"
    notify = {"command": f"echo $CAMPAIGN_EVENT >> {told}", "on": ["failed"], "mail": "root"}
    project.start(
        {"train": toy(f"--pace 0.1 --until {project.gate}", walltime="2h")}, site="slurm", notify=notify
    )
    first = project.until_saved()
    assert "MailUser=root MailType=FAIL" in slurm.client("scontrol", "show", "job", first.job)
    slurm.client("scontrol", "update", "PartitionName=main", "MaxTime=60")
    slurm.client("scancel", first.job)

    def cannot_start():
        return slurm.client("squeue", "-h", "-o", "%r").split() == ["PartitionTimeLimit"]

    for _ in range(2):
        project.wait(cannot_start, "Slurm to see the limit")
        status = project.json("status", code=1)
        assert (status["state"], status["attention"][0]["stage"]) == ("stalled", "train")
        assert "can never start (PartitionTimeLimit)" in status["attention"][0]["reason"]
        project.run("--repair", code=None)
    assert told.read_text() == "stalled\n"
    project.gate.touch()
    slurm.client("scontrol", "update", "PartitionName=main", "MaxTime=UNLIMITED")
    status = project.until_settled()
    assert (status["state"], status["attention"]) == ("done", [])
