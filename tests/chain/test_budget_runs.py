"""A budget with real jobs, on the local scheduler."""

import json
import subprocess
import sys

import pytest

from campaign_providers.local.client import LocalScheduler
from tests.support.campaigns import toy
from tests.support.toy import expected


def charged(project):
    """In node-seconds, by the scheduler's own records."""
    folder = project.dir / "local"
    jobs = LocalScheduler(folder).status([path.name for path in folder.iterdir() if path.name.isdecimal()])
    return sum(job.nodes * (job.ended - job.started) for job in jobs.values() if job.started)


def told(project):
    return [json.loads(line) for line in (project.root / "told").read_text().splitlines()]


def endless(project, **keys):
    return {"train": toy(f"--pace 0.05 --every 0 --until {project.gate}", **keys)}


@pytest.mark.slow
def test_a_campaign_stops_within_its_budget_with_a_checkpoint_and_only_a_higher_one_lifts_that(project):
    stages, hook = endless(project, spares=1), {"command": f"cat >> {project.root}/told"}
    project.start(stages, budget={"node_hours": 0.02}, notify=hook)
    status = project.until_settled()
    train = status["stages"]["train"]
    assert (status["state"], train["checkpoint"]["step"]) == ("stopped", train["step"]), project.notes()
    assert 36 < charged(project) <= 72
    assert status["node_hours"] == {"spent": pytest.approx(charged(project) / 3600), "budget": 0.02}
    assert project.json("report")["account"]["node_hours"]["total"] == pytest.approx(
        status["node_hours"]["spent"], rel=1e-3
    )
    for flag in ("--repair", "--detach"):
        again = project.run(flag, code=1)
        assert (again["stages"]["train"]["jobs"], again["attention"]) == (train["jobs"], status["attention"])
    assert "budget" in status["attention"][0]["reason"]
    assert " of 0.02 spent" in project.cli("status", code=1).stdout
    assert [(each["event"], each["step"]) for each in told(project)] == [("budget", train["step"])]

    project.gate.touch()
    project.write(stages, budget={"node_hours": 1}, notify=hook)
    project.run("--update", "--detach")
    assert project.until_settled()["state"] == "done"
    assert project.trace("start")[-1]["step"] == train["step"]
    assert project.result()["value"] == expected(project.result()["step"])
    assert project.state().plans.stages["train"].generation == 1


def test_a_budget_below_what_is_spent_stops_a_running_job_with_a_save(project):
    project.start(endless(project))
    project.wait(lambda: project.stage()["step"], "a step")
    # It exits with 1 if the job has stopped by the time it reports.
    project.run("--update", "--detach", "--set", "budget.node_hours=1e-4", code=None)
    train = project.until_settled()["stages"]["train"]
    assert (train["state"], len(train["attempts"])) == ("stopped", 1), project.notes()
    assert train["checkpoint"]["step"] == train["step"]


def test_check_says_when_the_budget_covers_no_job_or_only_a_shorter_one(project):
    site = {"name": "slurm", "queues": {"big": {"min_walltime": "30m"}}}
    project.write({"train": toy(nodes=100, walltime="6h")}, site=site, budget=40)
    assert "100 nodes for 30m, or 50" in project.cli("check", "demo.yaml", code=2).stderr
    assert "cut from 6h to 59m" in project.cli("check", "demo.yaml", "--set", "budget=100").stdout


def test_a_script_sets_both_budgets_and_cannot_change_one_without_update(project):
    script = (
        "import parsl, sys\n"
        "from campaign import CampaignExecutor, stage_app\n"
        "executor = CampaignExecutor('demo', budget={'node_hours': float(sys.argv[1])}, source=[])\n"
        "with parsl.load(parsl.Config(executors=[executor])):\n"
        "    stage_app(lambda: 'true', stage_name='train', budget=2)().result()\n"
    )
    first, second = (
        subprocess.run([sys.executable, "-c", script, amount], capture_output=True, text=True)
        for amount in ("3", "30")
    )
    assert first.returncode == 0, first.stderr
    assert "budget.node_hours: 3 -> 30" in second.stderr
    status = project.until_settled()
    assert (status["node_hours"]["budget"], status["stages"]["train"]["node_hours"]["budget"]) == (3, 2)
    assert str(project.dir) in [row["dir"] for row in project.json("list")["campaigns"]]
