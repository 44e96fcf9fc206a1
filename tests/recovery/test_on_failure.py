"""The save from surviving replicas, with real ranks and real kills."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch

SCRIPT = Path(__file__).parents[1] / "support" / "replicated.py"


@pytest.fixture(autouse=True)
def _script(project):
    shutil.copy(SCRIPT, project.folder)


def stage(keys, **options):
    return {
        "command": f"python replicated.py {shlex.quote(json.dumps(options))}",
        "outputs": {"result": "metrics"},
        "restart": "warm",
        "preload": ["torch.distributed.fsdp", "torch._dynamo", "campaign.train"],
        "checkpoints": {"every": "1h"},
        **keys,
    }


def starts(project, name="train"):
    return [attempt.resumed_from for attempt in project.state().history.stage(name).attempts]


def run_beside_a_calm_one(project, keys, faults, **options):
    project.write({"calm": stage(keys, **options), "train": stage(keys, faults=faults, **options) | AFTER})
    project.run()
    assert project.result()["digest"] == project.result("calm")["digest"]


AFTER = {"after": "calm", "limits": {"repeats": 10}}


@pytest.mark.slow
def test_hsdp_loses_at_most_the_step_under_way_at_each_phase(project):
    faults = [
        [([3], 3, "forward", "SIGKILL")],
        [([0], 5, "gradients", "SIGKILL")],
        [([3], 7, "barrier", "SIGKILL")],
        [([0], 9, "update", "SIGKILL")],
        [([0, 1], 11, "forward", "SIGKILL")],
        [([2], 13, "forward", "raise")],
    ]
    run_beside_a_calm_one(project, {"nodes": 2, "ranks_per_node": 2}, faults, wrap="hsdp", steps=15)
    assert starts(project) == [None, 2, 4, 7, 9, 10, 12], project.notes()
    assert (project.dir / "stages/train/checkpoints/step-9/notes.txt").read_text() == "of rank 0"


@pytest.mark.slow
def test_ddp_on_three_ranks_keeps_the_lost_first_ranks_buffers_and_outlasts_a_freeze(project):
    faults = [[([0], 3, "update", "SIGKILL")], [([1], 6, "forward", "SIGSTOP")]]
    run_beside_a_calm_one(project, {"nodes": 3, "watchdog": {"step": "8s"}}, faults, wrap="ddp", steps=8)
    assert starts(project) == [None, 3, 5], project.notes()


@pytest.mark.slow
def test_in_any_doubt_the_last_periodic_checkpoint_stands(project):
    faults = [
        [([1, 3], 8, "forward", "SIGKILL")],
        [([1], 7, "update", "flip"), ([3], 8, "forward", "SIGKILL")],
        [([3], 8, "forward", "SIGKILL"), ([1], None, "write", "SIGKILL")],
        [([3], 8, "forward", "SIGKILL"), ([2], None, "write", "SIGKILL")],
    ]
    run_beside_a_calm_one(project, {"nodes": 4}, faults, wrap="ddp", steps=9, every=2)
    log = project.cli("logs", "train").stdout
    assert "no survivor has rank 1's random state and data position" in log
    # A save needs rank 1, but does not wait for both of the others.
    pairs = ("rank 0 (node1) and rank 1 (node2)", "rank 1 (node2) and rank 2 (node3)")
    assert any(f"the replicas on {pair} differ" in log for pair in pairs)
    # A second round does without rank 2, but not without rank 1, which has rank 3's state.
    assert starts(project)[-1] == 7
    assert 7 not in starts(project)[:-1]


@pytest.mark.slow
def test_a_stage_that_dies_every_few_steps_runs_out_of_attempts(project):
    faults = [[([1], 3 + 2 * attempt, "forward", "SIGKILL")] for attempt in range(8)]
    keys = {"ranks_per_node": 2, "limits": {"attempts": 3}}
    project.write({"train": stage(keys, wrap="ddp", steps=30, every=5, faults=faults)})
    project.run(code=1)
    assert starts(project) == [None, 2, 4]
    assert "3 attempts in a row made no progress" in project.cli("status", code=None).stdout


@pytest.mark.slow
def test_nothing_is_saved_after_a_divergence_or_when_it_is_turned_off(project):
    diverges = stage({"ranks_per_node": 2}, wrap="ddp", steps=6, faults=[[([0, 1], 4, "forward", "nan")]])
    off = {"ranks_per_node": 2, "checkpoints": {"on_failure": False}, "after": "train"}
    killed = stage(off, wrap="ddp", steps=6, faults=[[([1], 4, "forward", "SIGKILL")]])
    project.write({"train": diverges, "off": killed})
    project.run()
    assert starts(project) == starts(project, "off") == [None, None]
    assert "The current step is not saved, as training has diverged" in project.cli("logs", "train").stdout


@pytest.mark.slow
def test_the_users_check_is_run_on_it_after_the_resume(project):
    faults = [[([1], 6, "forward", "SIGKILL")]]
    project.write(
        {"train": stage({"ranks_per_node": 2}, wrap="ddp", steps=7, every=4, faults=faults, refuses_in=2)}
    )
    project.run()
    assert starts(project)[1] == 5
    assert starts(project)[2] in (None, 4)


@pytest.mark.slow
def test_a_stop_saves_the_step_of_ranks_that_no_longer_answer_together(project):
    faults = [[([1], 4, "forward", "stick")]]
    project.start({"train": stage({"ranks_per_node": 2, "grace": "3s"}, wrap="ddp", steps=6, faults=faults)})
    project.wait(lambda: "stuck" in project.notes(), "rank 1 to stick")
    project.cli("stop", "train")
    project.wait(lambda: not project.live_jobs(), "the job to leave")
    state = project.state()
    assert list(state.history.generation(state.plans.stages["train"]).checkpoints) == [3]


@pytest.mark.slow
def test_where_it_costs_too_much_it_turns_itself_off_unless_it_was_asked_for(project):
    options = {"wrap": "ddp", "steps": 40, "faults": [[([1], 35, "forward", "SIGKILL")]]}
    asked = {"ranks_per_node": 2, "checkpoints": {"on_failure": True}, "after": "train"}
    project.write({"train": stage({"ranks_per_node": 2}, **options), "asked": stage(asked, **options)})
    project.run()
    assert (starts(project), starts(project, "asked")) == ([None, None], [None, 34])
    assert "Saving on failure is off, as it takes" in project.cli("logs", "train").stdout
    assert "`checkpoints.on_failure` stays on, but it takes" in project.cli("logs", "asked").stdout
    assert project.result() == project.result("asked") | {"nccl": None}
    assert project.result("asked")["nccl"] == "0"


def test_a_plain_script_for_which_it_is_asked_gets_one_warning(project):
    command = 'echo "step 1 loss 2.5"; test $CAMPAIGN_ATTEMPT = 2'
    project.write({"train": {"command": command, "checkpoints": {"on_failure": True}}})
    project.run()
    assert len(starts(project)) == 2
    assert project.cli("logs", "train").stdout.count("`checkpoints.on_failure` has no effect") == 1


@pytest.mark.slow
def test_what_would_not_resume_exactly_or_is_no_failure_is_not_saved(project):
    faults = [
        [([1], 4, "update", "SIGKILL")],
        [([0], 3, "forward", "decay"), ([1], 3, "forward", "SIGKILL")],
        [([0, 1], 2, "forward", "raise")],
        [([1], 5, "forward", "SIGKILL")],
    ]
    project.write({"train": stage({"ranks_per_node": 2}, wrap="ddp", steps=5, cursor=True, faults=faults)})
    project.run()
    assert starts(project) == [None, None, None, None, 4], project.notes()
    log = project.cli("logs", "train").stdout
    assert "no survivor has rank 1's random state" in log
    assert "every rank has raised an error of the program's own" in log


@pytest.mark.slow
def test_ranks_that_do_not_update_in_the_same_steps_go_on_without_it(project):
    keys = {"ranks_per_node": 2, "limits": {"attempts": 1}}
    options = {"wrap": "ddp", "steps": 6, "skips": [1, 2], "patience": 1}
    project.write({"train": stage(keys, faults=[[([0], 6, "update", "raise")]], **options)})
    project.run(code=1)
    assert "the ranks do not update in the same steps" in project.cli("logs", "train").stdout
    assert project.stage()["attempts"][0]["step"] == 5
