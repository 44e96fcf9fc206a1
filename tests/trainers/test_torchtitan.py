"""The real torchtitan, on a CPU, through real campaigns."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.trainers import faults
from tests.trainers.faults import BAD_BATCH, SAVE_EVERY, STEPS, until_ended, with_faults
from tests.trainers.holding import hold_before_save

EXAMPLE = Path(__file__).parents[2] / "examples/torchtitan"
PACKAGES = Path(sys.prefix, "torchtitan")  # where `make setup` puts it

pytestmark = [pytest.mark.trainers, pytest.mark.xdist_group("torchtitan"), pytest.mark.timeout(1800)]


def prepare(project):
    assert PACKAGES.is_dir(), "run `make setup`"
    faults.prepare(project, "titan_faults.py")
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs", "__*"))
    project.use({"PYTHONPATH": str(PACKAGES), "WANDB_MODE": "offline", "SUMS": str(project.root / "sums")})
    subprocess.run([sys.executable, "make_data.py", os.environ["SUMS"]], check=True)


def titan(output, steps=STEPS, ranks=2, **checkpointer):
    """A stage. With no settings for the checkpointer there is none, as is torchtitan's default."""
    return {
        "command": f"python titan_faults.py --module titan_faults --config faulted --output-dir {output}",
        "env": {"TITAN": json.dumps({"steps": steps, "checkpointer": checkpointer or None})},
        "ranks_per_node": ranks,
        "preload": ["on_cpu", "torchtitan.trainer"],
    }


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def logs(project, stage):
    return "".join(log.read_text() for log in project.dir.glob(f"stages/{stage}/logs/*"))


def finished(project, stages):
    """Runs the stages one after the other."""
    for earlier, name in itertools.pairwise(stages):
        stages[name]["after"] = earlier
    project.start(stages)
    for name in stages:
        until_ended(project, name)
        assert project.stage(name)["state"] == "done", project.notes()
    return faults.FaultedCampaign(project, None, None)


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    with faults.module_project(tmp_path_factory) as project:
        prepare(project)
        yield faults.meet_faults(
            project, lambda name: titan(project.root / name, interval=SAVE_EVERY, keep_latest_k=3)
        )


def test_progress_is_seen(faulted):
    faulted.check_progress()


def test_kill(faulted):
    faulted.check_kill()


def test_kill_during_a_save(faulted):
    faulted.check_kill_in_save()
    assert "step-20 aside, because it has no .metadata" in logs(faulted.project, "train")


def test_hang(faulted):
    faulted.check_hang()


def test_stop(faulted):
    faulted.check_stop()


def test_walltime(faulted):
    faulted.check_walltime()


def test_the_weights_are_those_of_an_undisturbed_run(faulted):
    faulted.check_same_as_undisturbed()


def test_branch(faulted):
    faulted.check_branch()


def test_bad_batch(faulted):
    faulted.check_bad_batch()


def test_data_and_schedule_move_on_over_a_skipped_step(faulted):
    def drawn(stage, step):
        return [
            (row["tokens"], row["rate"]) for row in faulted.project.trace("batch", stage=stage, step=step)
        ]

    for step in (BAD_BATCH, BAD_BATCH + 1, STEPS):
        assert drawn("branch", step)[-2:] == drawn("undisturbed", step)
    assert drawn("undisturbed", BAD_BATCH) != drawn("undisturbed", BAD_BATCH + 1)


def test_keep_latest_k_counts_only_the_scripts_own_saves(faulted):
    kept = [names(faulted.project.root / stage / "checkpoint") for stage in ("train", "undisturbed")]
    assert kept == [["step-30", "step-40", "step-44"]] * 2


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """Short stages, each with other settings for its checkpointer."""
    with faults.module_project(tmp_path_factory) as project:
        prepare(project)
        root = project.root
        background = titan(root / "background", 8, interval=4, async_mode="async", last_save_in_hf=True)
        export = root / "background/checkpoint/step-8"
        (root / "initial/checkpoint").mkdir(parents=True)
        initial = titan(
            root / "initial", 4, 1, interval=2, initial_load_path=str(export), initial_load_in_hf=True
        )
        crash_once = f" && {{ test -e {root}/crashed || {{ touch {root}/crashed; exit 1; }}; }}"
        exporting = titan("$CAMPAIGN_CHECKPOINTS", 3, 1, interval=2)
        stages = {
            "disabled": with_faults(titan(root / "disabled", 8), kill=7),
            "background": with_faults(background, wait_for_save=5, kill=6)
            | {"outputs": {"hf": {"type": "directory", "from": str(export)}}},
            "of-export": titan(root / "of-export", 2, 1) | {"inputs": {"start_from": "background.hf"}},
            "initial": with_faults(initial, kill=4),
            "of-disabled": with_faults(titan(root / "of-disabled", 4), odd_metrics=2)
            | {"inputs": {"start_from": "disabled@3"}},
            "lacking": with_faults(titan(root / "lacking", 3, 1), lacks="_should_save"),
            "exporting": {**exporting, "command": exporting["command"] + crash_once, "preload": []},
        }
        yield finished(project, stages)


def test_with_checkpointing_disabled_the_job_saves_and_resumes(configured):
    assert configured.steps("disabled", attempt=2)[0] >= 4
    assert configured.weights_before(8, "disabled") == configured.weights_before(8, "background")
    assert configured.weights_before(1, "of-disabled") == configured.weights_before(4, "disabled")
    assert not (configured.project.root / "disabled/checkpoint").exists()


def test_background_saves_are_committed_once_written(configured):
    project = configured.project
    assert configured.steps("background", attempt=2) == [5, 6, 7, 8]
    assert project.stage("background")["attempts"][1]["resumed_from"] == 4
    assert names(project.root / "background/checkpoint") == ["step-4", "step-8"]


def test_a_branch_starts_from_an_export_as_initial_load_path_does(configured):
    assert configured.weights_before(1, "of-export") == configured.weights_before(1, "initial")
    assert configured.weights_before(1, "of-export") != configured.weights_before(1, "exporting")


def test_a_resume_does_not_go_back_to_initial_load_path(configured):
    assert configured.steps("initial") == [1, 2, 3, 4, 3, 4]


def test_the_last_save_is_not_resumed_from_and_is_written_again(configured):
    project = configured.project
    assert configured.steps("exporting") == [1, 2, 3, 3]
    assert "because it holds only the model" in logs(project, "exporting")
    assert (project.dir / "stages/exporting/checkpoints/checkpoint/step-3/.metadata").exists()


def test_a_release_that_lacks_a_method_trains_as_before(configured):
    assert "CheckpointManager has no _should_save" in logs(configured.project, "lacking")
    assert configured.weights_before(3, "lacking") == configured.weights_before(3, "exporting")


def test_an_error_in_the_adapter_leaves_training_as_before(configured):
    assert "steps aside, and training goes on without it" in logs(configured.project, "of-disabled")
    assert configured.steps("of-disabled") == [1, 2, 3, 4]
    assert len({configured.weights_before(step, "of-disabled") for step in range(1, 5)}) == 4


def test_the_example_resumes_after_its_drill_and_anneals_a_branch(project):
    prepare(project)
    hold_before_save(project, "step-40")
    project.dir = project.folder / "runs/torchtitan"
    stages = project.json("run", "torchtitan.yaml")["stages"]
    assert [attempt["action"] for attempt in stages["pretrain"]["attempts"]] == ["relaunch", "finish"]
    assert stages["pretrain"]["attempts"][1]["resumed_from"] >= 20
    assert all(
        Path(stages[name]["outputs"]["weights"], ".metadata").exists() for name in ("pretrain", "anneal")
    )
    first, branched = (
        float(re.search(r"loss: +(\S+)", logs(project, name))[1]) for name in ("pretrain", "anneal")
    )
    assert branched < 0.8 * first
