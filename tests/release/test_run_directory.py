"""A campaign that the release left halfway opens whole, and goes on to the end."""

import json

import pytest

from tests.release.archive import blank, recorded
from tests.release.compare import differences
from tests.release.outcome import check_recipe, check_trainers, fold, stored_stages
from tests.release.views import read_views
from tests.support.cluster import slurm_cluster
from tests.support.pbs import stand_in


def test_it_shows_what_the_release_showed(project, released):
    values = released("stopped")
    assert differences(recorded("views"), read_views(project.folder, values)) == []


@pytest.mark.parametrize("name", ["stopped", "slurm", "pbs"])
def test_stages_keep_the_values_that_their_plans_leave_out(project, released, name):
    values = released(name)
    project.close = lambda: None  # no job is started, and the stored job ids are of no scheduler here
    today = json.loads(blank(json.dumps(stored_stages(project)), values))
    assert differences(recorded("stages")[name], today) == []


@pytest.mark.torch
def test_run_continues_a_stopped_campaign_from_its_unchanged_file(project, released):
    released("stopped")
    assert project.json("run", "local.yaml")["state"] == "done"
    check_trainers(project)
    check_recipe(project)


@pytest.mark.torch
def test_queued_local_jobs_continue_the_chain_with_no_driver(project, released, keepers):
    released("queued")
    start = keepers()
    stages = project.json("status")["stages"]
    queued = {name: stage["jobs"][-1]["id"] for name, stage in stages.items() if stage["state"] == "queued"}
    assert queued.keys() == {"pretrain", "train", "side"}
    start()
    status = project.until_settled()
    assert status["state"] == "done", project.notes()
    assert {name: status["stages"][name]["attempts"][-1]["job"] for name in queued} == queued
    check_trainers(project)
    check_recipe(project)


def continue_chain(project, submit):
    """A new cluster numbers its jobs as the release's did, so an empty job takes the first one's place."""
    first = project.root / "first.sh"
    first.write_text("#!/bin/sh\n")
    successor = json.loads((project.dir / "stages/train/links/000002/submitted.json").read_text())["job"]
    submit(first)
    assert submit(project.folder / "successor.sh").strip() == successor
    status = project.until_settled()
    assert status["state"] == "done", project.notes()
    assert status["stages"]["train"]["attempts"][-1]["job"] == successor
    assert project.result("train") == {"from_step": 10, "step": 20, "value": fold(20)}
    assert project.result("next")["value"] == fold(2)


@pytest.mark.slurm
def test_a_queued_slurm_script_continues_the_chain(project, released):
    project.close = lambda: None  # the jobs end with their cluster
    with slurm_cluster() as cluster:
        project.use(cluster.env)
        released("slurm")
        continue_chain(project, lambda script: cluster.client("sbatch", "--parsable", script))
        assert cluster.queue() == []


def test_a_queued_pbs_script_continues_the_chain(project, released):
    project.close = lambda: None  # the jobs end with their cluster
    with stand_in(project.root) as cluster:
        project.use(cluster.env)
        released("pbs")
        continue_chain(project, lambda script: cluster.client("qsub", script))
        assert cluster.queue() == []
