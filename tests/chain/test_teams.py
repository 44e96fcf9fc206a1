"""A teammate reads, stops and takes over a campaign, as another user, and is told where that is forbidden."""

import os
import stat
import sys

import pytest

from campaign.base.permissions import share_with_group
from campaign.journal.layout import RunDir
from tests.support.campaigns import toy
from tests.support.pbs import stand_in
from tests.support.team import team_project
from tests.support.toy import expected
from tests.support.users import ALICE, BOB, STRANGER, TEAM


@pytest.fixture
def team(monkeypatch):
    with team_project(monkeypatch) as project, stand_in(project.root, TEAM) as project.cluster:
        project.use(project.cluster.env)
        yield project


def train(project, **keys):
    env = {"TRACE": str(project.root / "trace")}
    return {"train": toy(f"--pace 0.1 --until {project.gate}", env=env, **keys)}


def start_waiting(project):
    """With one job of Alice's, which stays in the queue."""
    project.cluster.down = project.cluster.server.switches.hosts
    project.start(train(project), site="pbs")
    project.user = BOB


@pytest.mark.slow
def test_private_saves_are_taken_over_and_private_files_stay_private(team):
    """The trainer saves as safetensors does, and the project holds a token and a folder of keys."""
    trainer = team.folder / "toy.py"
    trainer.write_text(
        trainer.read_text().replace("    options = parser", "    os.umask(0o077)\n    options = parser")
    )
    (team.folder / "keys").mkdir(0o700)
    for secret in (team.folder / "token.txt", team.folder / "keys/key.txt"):
        secret.write_text("SECRET")
        secret.chmod(0o600)
        os.chown(secret, ALICE, TEAM)
    team.start(train(team, checkpoints={"keep": 1}), site="pbs")
    team.until_saved()

    assert "you may not read" in team.cli("status", "--dir", team.dir, user=STRANGER, code=2).stderr
    team.user = BOB
    team.cli("stop")
    last = max(team.dir.glob("stages/train/checkpoints/step-*"), key=lambda path: int(path.name[5:]))
    team.run("--detach")
    team.until_saved(attempt=2)
    team.wait(lambda: not last.exists(), "Bob's job to prune Alice's checkpoint")
    assert "SECRET" not in team.command("grep", "-rs", "SECRET", team.folder).stdout

    team.user = ALICE
    team.cli("stop")
    team.gate.touch()
    team.run("--detach")
    assert team.until_settled()["state"] == "done"
    assert team.result()["value"] == expected(team.result()["step"])
    assert [start["step"] > 0 for start in team.trace("start")] == [False, True, True]


@pytest.mark.slow
def test_a_job_that_a_teammate_cannot_cancel_leaves_without_training(team):
    start_waiting(team)
    assert "only user 4001 can cancel" in team.cli("stop").stdout
    team.run("--detach")
    team.gate.touch()
    team.cluster.down = ()
    assert team.until_settled()["state"] == "done"
    (only,) = team.trace("start")
    assert team.cluster.server.jobs[only["job"]].owner == BOB


def test_without_the_right_to_write_a_teammate_can_stop_it_but_not_lift_the_stop(team):
    team.umasks[ALICE] = 0o022
    start_waiting(team)
    team.cli("stop")
    refusal = team.cli("run", "demo.yaml", "--detach", code=1).stderr
    assert team.state().commands.stop("train")
    remedy = refusal.rpartition(": ")[2].strip()
    assert remedy == f"chmod -R g+w {team.dir}"
    team.command("sh", "-c", f"qdel 1; {remedy}", user=ALICE)
    team.run("--detach")
    assert team.cluster.server.jobs["2.pbs-01"].umask == 0o002  # although Bob's own is 077


@pytest.mark.slow
def test_a_job_that_is_hidden_from_a_teammate_gets_no_second_beside_it(team):
    team.cluster.shows_others_jobs = False
    team.start(train(team), site="pbs")
    team.until_saved()
    team.user = BOB
    team.run("--repair", code=None)
    assert {job.owner for job in team.cluster.server.jobs.values()} == {ALICE}
    team.cli("stop")
    team.wait(lambda: not team.cluster.queue(), "Alice's jobs to leave")
    team.gate.touch()
    team.run("--detach")
    team.wait(lambda: team.stage()["state"] == "done", "Bob's job to finish")


def test_a_python_environment_that_is_closed_gives_way_to_the_teammates_own(team):
    closed = team.root / "home/venv"
    (closed / "bin").mkdir(parents=True)
    for name in ("pyvenv.cfg", "bin/python", "bin/python3"):
        (closed / name).touch(0o755)
    os.chown(closed.parent, ALICE, TEAM)
    closed.parent.chmod(0o700)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(closed / "bin"), prepend=":")
        patch.setenv("VIRTUAL_ENV", str(closed))
        start_waiting(team)
    team.cli("stop")
    assert f"may not use the Python environment {closed}" in team.cli("run", "demo.yaml", "--detach").stderr
    script = (team.cluster.server.folder / "2.pbs-01.SC").read_text()
    assert f"campaign_python_env={sys.prefix}\n" in script


@pytest.mark.parametrize(("first", "later"), [(0o002, 0o077), (0o077, 0o002)])
def test_a_campaign_keeps_the_umask_that_it_was_started_with(tmp_path, first, later):
    before = os.umask(first)
    try:
        run = RunDir.create(tmp_path / "run", "demo")
        os.umask(later)
        assert run.umask == first
    finally:
        os.umask(before)
    assert bool(run.journal.stat().st_mode & stat.S_ISGID) == (first == 0o002)


@pytest.mark.parametrize(("umask", "modes"), [(0o002, [0o770, 0o640]), (0o022, [0o700, 0o600])])
def test_a_private_checkpoint_is_opened_only_to_a_group_that_may_write(tmp_path, umask, modes):
    (saved := tmp_path / "step-1").mkdir(0o700)
    for file in (saved / "model.safetensors", tmp_path / "token"):
        file.touch(0o600)
    (saved / "link").symlink_to(tmp_path / "token")
    share_with_group(saved, umask)
    paths = (saved, saved / "model.safetensors", tmp_path / "token")
    assert [path.stat().st_mode & 0o777 for path in paths] == [*modes, 0o600]
