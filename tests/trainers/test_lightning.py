"""An unchanged Lightning script on two ranks, through real campaigns."""

import pytest

from tests.trainers import faults

pytestmark = [pytest.mark.trainers, pytest.mark.xdist_group("lightning"), pytest.mark.timeout(1500)]

# Most of the time that it takes to import Lightning, whose torchmetrics imports transformers.
PRELOAD = [
    "torch._dynamo",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]
WARM = {"ranks_per_node": 2, "restart": "warm", "preload": PRELOAD}


def stage(name):
    command = f"python lightning_tiny.py --steps {faults.STEPS} --save-every {faults.SAVE_EVERY}"
    if name == "undisturbed":  # with no adapter, the script has to be told of its ranks
        command += " --devices 2"
    return {"command": command, **WARM}


@pytest.fixture(scope="module")
def faulted(tmp_path_factory):
    with faults.module_project(tmp_path_factory) as project:
        faults.prepare(project, "lightning_tiny.py")
        yield faults.meet_faults(project, stage)


def test_progress_is_seen(faulted):
    faulted.check_progress()


def test_a_kill(faulted):
    faulted.check_kill()


def test_a_kill_during_a_save(faulted):
    faulted.check_kill_in_save()


def test_the_walltime(faulted):
    faulted.check_walltime()


def test_a_stop(faulted):
    faulted.check_stop()


def test_a_hang(faulted):
    faulted.check_hang()


def test_a_bad_batch(faulted):
    faulted.check_bad_batch()


def test_a_branch(faulted):
    faulted.check_branch()


def test_the_weights_are_an_undisturbed_runs_and_the_export_runs_once(faulted):
    faulted.check_same_as_undisturbed()
    assert len(faulted.project.trace("export", stage="train")) == 1
