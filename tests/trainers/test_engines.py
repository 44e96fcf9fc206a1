"""Scripts with a loop of their own around DeepSpeed or Accelerate, on two ranks, through every fault."""

import pytest

from tests.trainers import faults
from tests.trainers.faults import FAULTS, SAVE_EVERY, STEPS

pytestmark = [pytest.mark.trainers, pytest.mark.timeout(2 * faults.PATIENCE)]

ENGINES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("deepspeed", "accelerate")]


@pytest.fixture(scope="module", params=ENGINES)
def met(request, tmp_path_factory):
    script = f"{request.param}_faults.py"
    keys = {"command": f"python {script}", "ranks_per_node": 2, "restart": "warm", "preload": [request.param]}
    with faults.module_project(tmp_path_factory) as project:
        faults.prepare(project, script)
        campaign = faults.meet_faults(project, lambda name: keys)
        campaign.engine = request.param
        yield campaign


def next_save(fault):
    return -(-FAULTS[fault] // SAVE_EVERY) * SAVE_EVERY


def test_progress_is_seen(met):
    stage = met.project.stage()
    assert (stage["source"], stage["step"]) == (met.engine, STEPS)
    assert SAVE_EVERY < met.running["step"] < FAULTS["stop"]
    # Only the Accelerate script prints its total, and neither prints a loss.
    assert met.stopped["total_steps"] == (STEPS if met.engine == "accelerate" else None)
    assert {row["ranks"] for row in met.project.trace("step")} == {2}


def test_a_kill_resumes_from_the_last_save(met):
    met.check_kill()


def test_a_kill_in_a_save_resumes_from_the_one_before(met):
    met.check_kill_in_save()


def test_a_hang_is_ended(met):
    met.check_hang()


def test_a_stop_leaves_after_the_scripts_next_save(met):
    _, last, first = met.around("stop")
    assert (met.stopped["state"], met.stopped["checkpoint"]["step"]) == ("stopped", next_save("stop"))
    assert last == first == next_save("stop") + 1  # it leaves before that step's update


def test_the_walltime_leaves_after_the_scripts_next_save(met):
    attempt, last, first = met.around("walltime")
    assert attempt["action"] == "handover"
    assert last == first == next_save("walltime") + 1


def test_it_trains_as_an_undisturbed_run_does(met):
    met.check_same_as_undisturbed()


def test_a_bad_batch_is_skipped(met):
    met.check_bad_batch()


def test_a_branch_that_the_script_loads_counts_from_its_own_start(met):
    met.check_branch()
    assert met.project.stage("branch")["step"] == STEPS
