"""A stage is done when its command has reached its end, and only then. With real jobs."""

import shutil

import pytest

from tests.support.campaigns import TOY


@pytest.fixture(autouse=True)
def _trainer(project):
    shutil.copy(TOY.with_name("quirks.py"), project.folder)


def quirk(kind, wrapper="", **keys):
    return {
        "command": f"ulimit -c 0; python quirks.py {kind}{wrapper}",
        "outputs": {"result": "metrics"},
        **keys,
    }


def actions(project):
    return [attempt["action"] for attempt in project.stage()["attempts"]]


def test_a_trainer_that_exports_when_it_is_asked_to_leave_goes_on_later(project):
    project.start({"train": quirk("exports-when-asked", signal="TERM")})
    project.wait(lambda: project.stage()["step"] == 12, "step 12")
    project.cli("stop")
    assert (project.until_settled()["state"], project.stage()["outputs"]) == ("stopped", {})
    project.run()
    assert (project.result(), project.stage()["attempts"][1]["resumed_from"]) == ({"step": 20}, 12)


def test_a_trainer_that_stops_early_by_itself_is_done_with_a_warning(project):
    project.write({"train": quirk("stops-early")})
    assert project.run()["warnings"] == ["train is done, but: It ended by itself at step 12 of 20."]


def test_a_kill_behind_tee_is_a_failure(project):
    project.write({"train": {"command": "python quirks.py killed 2>&1 | tee train.log"}})
    first, second = project.run()["stages"]["train"]["attempts"]
    assert ("SIGKILL" in first["reason"], second["resumed_from"], second["step"]) == (True, 10, 20)


@pytest.mark.parametrize(
    "stage",
    [quirk("aborts", nodes=2, spares=1), quirk("hangs", watchdog={"step": "3s"})],
    ids=["abort", "hang"],
)
def test_a_failure_on_the_way_out_is_done_and_blames_nobody(project, stage):
    project.write({"train": stage})
    assert "on its way out" in project.run()["warnings"][0]
    assert (actions(project), project.result(), project.json("hosts")["hosts"]) == (
        ["finish"],
        {"step": 20},
        {},
    )


@pytest.mark.parametrize(
    "stage",
    [quirk("exports-early"), quirk("aborts-in-export"), quirk("aborts-at-first", " && touch converted")],
    ids=["before the last export", "during the export", "before a later command"],
)
def test_a_failure_before_the_end_is_a_failure(project, stage):
    project.write({"train": stage})
    project.run()
    assert actions(project) == ["relaunch", "finish"]


def test_a_later_command_that_fails_is_a_failure(project):
    project.write({"train": quirk("plain", " && exit 3", limits={"repeats": 1})})
    assert project.run(code=1)["stages"]["train"]["outputs"] == {}


def test_an_error_in_the_log_of_a_trainer_that_left_cleanly_excludes_nobody(project):
    project.start({"train": quirk("quotes")})
    project.wait(lambda: "ECC" in project.notes(), "the line")
    project.cli("stop")
    assert (project.until_settled()["state"], project.json("hosts")["hosts"]) == ("stopped", {})


def test_checkpoints_in_a_folder_named_for_a_temperature_are_resumed_from(project):
    project.write({"train": quirk("killed", env={"SUBFOLDER": "lr3e-4-temp0.7"})})
    assert project.run()["stages"]["train"]["attempts"][1]["resumed_from"] == 10


def test_an_error_that_a_command_behind_tee_has_handled_is_no_failure(project):
    line = "worker 3 retried after: RuntimeError: CUDA error: uncorrectable ECC error encountered"
    project.write({"train": {"command": f"python -c 'print(\"{line}\")' | tee log"}})
    project.run()
    assert (actions(project), project.json("hosts")["hosts"]) == (["finish"], {})
