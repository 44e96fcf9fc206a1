"""A purge takes records of the run directory. The checkpoints stay, and nothing is done on the doubt."""

import shutil

import pytest

from campaign.base.disk import Numbered
from campaign.chain.stage_run import StageRun
from campaign.checkpoints.held_copies import hold_checkpoint
from campaign.checkpoints.retention import is_pinned, prunable
from campaign.journal.commands import append_command
from campaign.journal.events import AttemptStarted, CheckpointCommitted, JobLeft
from campaign.journal.layout import job_name
from campaign.journal.lease import newest_lease
from campaign.journal.plans import PlanLost
from campaign.plan.branch import branch
from tests.chain.test_frozen_source import put
from tests.chain.test_purged_source import apply_file
from tests.support.campaigns import toy
from tests.support.toy import expected

either_way = pytest.mark.parametrize("whole", [False, True], ids=["record", "folder"])


def lose(folder, whole):
    if whole:
        shutil.rmtree(folder)
    else:
        (folder / "record.json").unlink()


def purge_records(project, *folders):
    for folder in folders:
        for file in [path for path in project.dir.glob(f"{folder}/**/*") if path.is_file()]:
            file.unlink()


def train(project):
    state = project.state()
    return StageRun(state, state.plans.stages["train"], 1, "1")


def start_attempt(run, number=1):
    fields = {"hosts": ("a",), "spares": (), "without_heartbeat": 0, "resumed_from": None}
    run.record(AttemptStarted(attempt=number, revision=run.version.revision, **fields))


def finish(project, name, generation=1):
    project.state().run.outputs(name, generation).mkdir(parents=True)


@either_way
@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_lost_number_is_never_claimed_again(tmp_path, number, whole):
    for _ in range(3):
        Numbered(tmp_path).append({})
    lose(Numbered(tmp_path).path(number), whole)
    assert not Numbered(tmp_path).claim(number, {})
    assert Numbered(tmp_path).append({}) == 4


@either_way
@pytest.mark.parametrize("lost", [[1], [2], [3], [2, 3], [1, 2, 3]])
def test_generations_outlast_their_plans(project, lost, whole):
    project.write({"done": toy(), "train": toy(), "later": toy(after="train")})
    apply_file(project)
    for name in ("done", "train", "later"):
        finish(project, name)
    apply_file(project, rerun=["train"])
    apply_file(project, rerun=["done"])
    finish(project, "done", 2)
    for number in lost:
        lose(project.state().run.plans.path(number), whole)
    if 3 in lost:
        with pytest.raises(PlanLost, match="--update"):
            apply_file(project)
        assert not project.state().status("train").can_go_on
    assert apply_file(project, update=3 in lost).froze == (3 in lost)
    state = project.state()
    found = {name: (each.generation, state.status(name).state) for name, each in state.plans.stages.items()}
    assert found == {"done": (2, "done"), "train": (2, "ready"), "later": (2, "waiting")}
    assert state.plans.of_generation("train", 1).generation == 1


@pytest.mark.parametrize("lost", [1, 2])
def test_a_branch_keeps_its_input_whichever_plan_is_lost(project, lost):
    project.write({"train": toy()})
    apply_file(project)
    branch(project.state(), "train@5", "train", "side", input_name="model")
    train(project).record(CheckpointCommitted(step=5, path="step-5"))
    lose(project.state().run.plans.path(lost), whole=False)
    said = " ".join(apply_file(project, update=True).effects)
    state = project.state()
    if lost == 1:
        assert list(state.plans.stages) == ["train", "side"]
    else:
        assert "campaign branch" in said
        assert is_pinned(state, "train", 1, 5)


def test_commands_name_the_remedy_for_a_lost_plan_and_stop_still_works(project):
    project.write({"train": toy()})
    apply_file(project)
    purge_records(project, "plans")
    assert "--update" in project.cli("status", code=1).stderr
    project.cli("stop")
    assert project.state().commands.stop("train")


@either_way
def test_a_lost_order_may_have_been_a_pin_of_what_was_there(project, fake_clock, whole):
    project.write({"train": toy(checkpoints={"keep": 1})})
    apply_file(project)
    start_attempt(run := train(project))
    for step in (1, 2, 3, 4):
        fake_clock.sleep(1)
        run.record(CheckpointCommitted(step=step, path=f"step-{step}"))
        if step == 2:
            append_command(run.dir.commands, "pin", ["train/1/2"])
    lose(run.dir.commands.path(1), whole)
    state = project.state()
    assert [step for step in (1, 2, 3, 4) if is_pinned(state, "train", 1, step)] == [1, 2]
    assert 2 not in prunable(train(project))
    assert state.status("train").state == "ready"
    append_command(state.run.commands, "unpin", ["train/1/2"])
    assert not is_pinned(project.state(), "train", 1, 2)


@either_way
def test_a_lost_stop_holds_and_a_lost_continue_does_too(project, whole):
    project.write({"train": toy(), "later": toy(after="train")})
    apply_file(project)
    start_attempt(run := train(project))
    append_command(run.dir.commands, "stop", None)
    run.record(JobLeft(kind="stopped", reason=""))
    shutil.copytree(run.dir.commands.path(1), project.root / "stop")
    lose(run.dir.commands.path(1), whole)
    assert project.state().status("train").state == "stopped"

    shutil.copytree(project.root / "stop", run.dir.commands.path(1), dirs_exist_ok=True)
    assert apply_file(project).continued == ["train", "later"]
    start_attempt(train(project), 2)
    lose(run.dir.commands.path(2), whole)
    assert [project.state().status(name).state for name in ("train", "later")] == ["ready", "waiting"]


@either_way
def test_the_identity_is_read_from_a_plan(project, whole):
    project.write({"train": toy()})
    apply_file(project)
    tag = project.state().run.tag
    lose(project.dir / "campaign", whole)
    assert project.state().run.tag == tag
    apply_file(project)
    purge_records(project, "plans")
    assert project.state().run.tag == tag


@either_way
def test_a_lease_is_taken_after_a_lost_one(tmp_path, whole):
    first = newest_lease(Numbered(tmp_path)).take_next(1, "1")
    lose(first.folder, whole)
    last = newest_lease(Numbered(tmp_path))
    assert (last.number, last.released, last.slot) == (1, False, None)
    last.take_next(2, "2")
    assert first.staging.is_file()


def test_a_process_writes_again_what_it_has_read(project):
    project.write({"train": toy()})
    apply_file(project)
    append_command(project.state().run.commands, "stop", None)
    state = project.state()
    assert state.run.name == "demo"
    purge_records(project, "plans", "orders", "campaign")
    state.restore_records()
    assert project.state().snapshot == state.snapshot
    shutil.rmtree(project.dir)
    state.restore_records()
    assert not project.dir.exists()


def test_a_running_job_outlives_its_records_and_stays_the_only_writer(project):
    project.start({"train": toy(f"--pace 0.05 --until {project.gate}")})
    project.until_saved()
    project.wait(lambda: len(project.live_jobs()) == 2, "a successor")
    jobs = project.live_jobs()
    purge_records(project, "plans", "campaign")
    for folder in project.dir.glob("stages/train/links/0*"):
        for record in ("record.json", "submitted.json", "fate/record.json"):
            (folder / record).unlink(missing_ok=True)
    (project.dir / "stages/train/leases/000001/record.json").unlink()
    project.run("--update", "--detach")
    assert project.live_jobs() == jobs
    project.gate.touch()
    assert project.until_settled()["state"] == "done"
    assert len(project.trace("start")) == 1


@pytest.mark.slow
def test_a_rerun_that_has_lost_every_record_goes_on_from_its_checkpoint(project):
    saved = {"path": str(project.root / "saved")}
    project.write({"train": toy(f"--pace 0.05 --until {project.gate}", checkpoints=saved)})
    apply_file(project)
    project.run("--rerun", "train", "--detach")
    project.until_saved()
    project.cli("stop")
    step = project.stage()["checkpoint"]["step"]
    purge_records(
        project, "plans", "orders", "campaign", "journal", "source", "stages/*/l*", "../../../.saved*"
    )
    project.gate.touch()
    assert project.run("--update")["state"] == "done"
    assert project.trace("start")[-1]["step"] == step
    assert project.result()["value"] == expected(project.result()["step"])

    (project.dir / "artifacts/train.2/outputs.json").unlink()
    assert project.result()["step"] >= step
    (project.dir / "artifacts/train.2/result.manifest.json").unlink()
    assert project.result()["step"] >= step
    assert "manifest of train.result is lost" in " ".join(project.status()["warnings"])
    shutil.rmtree(project.dir / "artifacts/train.2")
    status = project.status()
    assert status["state"] == "done"
    assert "--rerun train" in " ".join(status["warnings"])


@pytest.mark.slow
def test_a_lost_manifest_is_told_and_lost_checkpoints_do_not_mean_step_0(project):
    project.start({"train": toy(f"--pace 0.05 --until {project.gate}")})
    project.until_saved()
    project.cli("stop")
    step = project.stage()["checkpoint"]["step"]
    train(project).manifest_file(step).rename(project.root / "manifest")
    assert f"manifest of train@{step} is lost" in " ".join(project.status()["warnings"])
    project.run("--detach")
    assert project.until_saved(2).resumed_from == step
    assert "checksums cannot be compared" in project.notes()

    project.cli("stop", "--now")
    purge_records(project, "journal")
    shutil.rmtree(project.dir / "stages/train/checkpoints")
    assert "not start from step 0 unasked" in project.run(code=1)["stages"]["train"]["reason"]


@either_way
@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_lost_slot_keeps_its_number_and_its_jobs_name(project, number, whole):
    project.write({"train": toy()})
    apply_file(project)
    run = project.state().run
    names = [job_name("demo", run.tag, "train", each) for each in (1, 2, 3)]
    for name in names:
        run.slots("train").append({"name": name, "run": str(run.path)})
    start_attempt(train(project))
    lose(run.slots("train").path(number), whole)
    slots = project.state().slots("train")
    assert [(slot.name, slot.outcome) for slot in slots] == list(
        zip(names, ["started", None, None], strict=True)
    )
    assert not slots[0].set_outcome("withdrawn")
    assert project.state().own_slot("train", number).folder.is_dir()
    shutil.rmtree(project.dir)  # no scheduler knows these jobs


def test_a_held_copy_gets_no_manifest_that_would_pass_for_a_check(project, caplog):
    project.write({"train": toy()})
    apply_file(project)
    run = train(project)
    put(run.checkpoint_folder, {"step-5/state": "5"})
    run.record(CheckpointCommitted(step=5, path="step-5"))
    held = hold_checkpoint(run, 5)
    assert "cannot be checked" in caplog.text
    assert list(held.parent.iterdir()) == [held]
    assert run.dir.held_copy("train", 1, 5) == held
