"""A project in a team's folder, whose commands are run by one ordinary user or another."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.campaigns import CAMPAIGN, Project
from tests.support.users import ALICE, TEAM, as_user, require_users


class TeamProject(Project):
    """Alice has made its files. `user` is who runs a command, unless the call says otherwise."""

    def __init__(self, root, monkeypatch):
        super().__init__(root, monkeypatch)
        self.user, self.umasks = ALICE, {ALICE: 0o002}  # the others have 077
        root.chmod(0o1777)
        (root / "trace").touch()
        (root / "trace").chmod(0o666)
        self.hand_over()

    def hand_over(self):
        for path in (self.folder, *self.folder.iterdir()):
            os.chown(path, ALICE, TEAM)
        self.folder.chmod(0o2770)

    def write(self, stages, **top):
        super().write(stages, **top)
        self.hand_over()

    def command(self, *words, user=None, env=None):
        user = user or self.user
        return subprocess.run(
            [*as_user(user), *map(str, words)],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=os.environ | {"HOME": str(self.root)} | (env or {}),
            umask=self.umasks.get(user, 0o077),
        )

    def cli(self, *arguments, code=0, user=None):
        done = self.command(*CAMPAIGN, *arguments, user=user)
        assert code is None or done.returncode == code, done.stdout + done.stderr + self.notes()
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def status(self):
        return json.loads(self.cli("status", "--json", code=None).stdout)


@contextlib.contextmanager
def team_project(monkeypatch, kind=TeamProject):
    """In the system's temporary folder, since pytest's is closed to other users."""
    require_users()
    with tempfile.TemporaryDirectory(prefix="team-", ignore_cleanup_errors=True) as root:
        yield kind(Path(root), monkeypatch)
