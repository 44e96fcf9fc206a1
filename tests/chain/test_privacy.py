"""Nothing becomes more readable than its original, and a token can be passed without being stored."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from campaign.base.disk import copy
from tests.chain.test_frozen_source import put
from tests.chain.test_purged_source import apply_file
from tests.support.campaigns import Project, toy
from tests.support.pbs import stand_in

NOBODY, TEAM = 65534, 65533


@pytest.fixture
def shared(monkeypatch):
    """A project whose run directory lies apart, in folders that a second user may enter."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("acting as a second user needs root and setpriv")
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        project = Project(Path(root), monkeypatch)
        project.dir = project.root / "scratch" / "demo"
        project.dir.parent.mkdir()
        project.write({"train": toy(env={"TOKEN": "SECRET"})})
        yield project
    os.umask(before)


def as_other(*command, group=NOBODY):
    user = ("setpriv", f"--reuid={NOBODY}", f"--regid={group}", "--clear-groups")
    return subprocess.run([*user, *map(str, command)], capture_output=True, cwd="/").returncode == 0


def readable(folder, word="SECRET", group=NOBODY):
    files = [path for path in folder.rglob("*") if path.is_file() and word.encode() in path.read_bytes()]
    assert files
    return sorted(path.name for path in files if as_other("cat", path, group=group))


@pytest.mark.parametrize("private", ["demo.yaml", "."])
def test_a_private_definition_closes_the_run_directory(shared, private):
    (shared.folder / private).chmod(0o700)
    assert "Closed" in apply_file(shared).effects[0]
    assert readable(shared.dir) == readable(shared.dir, group=0) == []


def test_a_public_project_stays_public_but_for_its_private_files(shared):
    put(shared.folder, {"keys/a.txt": "HUSH", "b.txt": "HUSH", "../home/c.txt": "HUSH", "d.txt": "HUSH"})
    (shared.folder / "c.txt").symlink_to(shared.root / "home/c.txt")
    for name in ("keys", "b.txt", "../home"):
        (shared.folder / name).chmod(0o700)
    os.chown(shared.folder / "d.txt", 0, TEAM)
    (shared.folder / "d.txt").chmod(0o640)
    apply_file(shared)
    assert readable(shared.dir) == ["demo.yaml", "record.json"]
    assert readable(shared.dir, "HUSH") == readable(shared.dir, "HUSH", group=0) == []
    assert not as_other("ls", next(shared.dir.rglob("keys")))


def test_a_team_keeps_reading_and_giving_orders(shared):
    for folder in (shared.folder, shared.dir.parent):
        os.chown(folder, 0, TEAM)
    shared.folder.chmod(0o2770)
    shared.dir.parent.chmod(0o2775)
    apply_file(shared)
    assert (readable(shared.dir), readable(shared.dir, group=TEAM)) == ([], ["demo.yaml", "record.json"])
    assert as_other("mkdir", shared.dir / "orders/000001", group=TEAM)


def test_a_copy_out_of_a_private_folder_is_private(shared):
    put(shared.root, {"home/step-5/weights": "SECRET"})
    (shared.root / "home").chmod(0o700)
    copy(shared.root / "home/step-5", shared.dir)
    assert readable(shared.dir) == []


def test_a_token_from_setup_reaches_each_job_on_pbs_and_is_not_stored(project):
    (token := project.root / "token").write_text("SECRET")
    check = {"command": f'test "$TOKEN" = "$(cat {token})"'}
    with stand_in(project.root) as cluster:
        project.use(cluster.env)
        site = {"name": "pbs", "setup": [f'export TOKEN="$(cat {token})"']}
        project.start({"first": check, "second": check | {"after": "first"}}, site=site)
        assert project.until_settled()["state"] == "done"
    stored = [path for path in project.dir.rglob("*") if path.is_file() and not path.is_symlink()]
    assert not [path for path in stored if b"SECRET" in path.read_bytes()]
