"""A campaign in a temporary folder, driven through the command line as a user would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from campaign.chain import control
from campaign.journal.layout import RunDir, is_run_directory
from campaign.journal.state import State
from campaign.report.status import current_status, describe
from tests.support.waiting import wait_for

CAMPAIGN = (sys.executable, "-m", "campaign")
TOY = Path(__file__).with_name("toy.py")


def toy(arguments="", **keys):
    return {"command": f"python toy.py {arguments}", "outputs": {"result": "metrics"}, **keys}


class Project:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.folder = root / "project"
        self.folder.mkdir()
        self.dir = self.folder / "runs" / "demo"
        self.gate = root / "gate"  # for the toy's --until
        self._monkeypatch = monkeypatch
        shutil.copy(TOY, self.folder)
        monkeypatch.chdir(self.folder)
        self.use(
            {"TRACE": str(root / "trace"), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        )

    def use(self, env):
        for name, value in env.items():
            self._monkeypatch.setenv(name, value)

    def write(self, stages, **top):
        (self.folder / "demo.yaml").write_text(
            json.dumps({"name": "demo", **top, "stages": stages}, indent=1)
        )

    def cli(self, *arguments, code=0):
        done = subprocess.run([*CAMPAIGN, *map(str, arguments)], capture_output=True, text=True)
        assert code is None or done.returncode == code, done.stdout + done.stderr + self.notes()
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, *arguments, code=0):
        return json.loads(self.cli(*arguments, "--json", code=code).stdout)

    def run(self, *arguments, code=0):
        return self.json("run", "demo.yaml", *arguments, code=code)

    def start(self, stages, **top):
        self.write(stages, **top)
        return self.run("--detach")

    def state(self):
        return State(RunDir(self.dir))

    def status(self):
        return current_status(self.state())

    def stage(self, name="train"):
        """From the disk alone, so it is cheap to poll."""
        return describe(self.state(), {})["stages"][name]

    def wait(self, condition, what, timeout=150):
        try:
            return wait_for(condition, what, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.notes()}") from None

    def until_settled(self):
        """With no driver alive: only the jobs can get there."""
        state = self.state()

        def settled():
            state.refresh()
            return not any(state.status(name).can_go_on for name in state.plans.stages)

        self.wait(settled, "the campaign to settle")
        self.wait(lambda: not self.live_jobs(), "the queue to empty")
        return self.status()

    def live_jobs(self):
        jobs = (job for stage in self.status()["stages"].values() for job in stage["jobs"])
        return [job for job in jobs if job["state"] != "ended"]

    def until_saved(self, attempt=1, name="train"):
        """Until that attempt, or a later one, has committed a checkpoint. Returns the attempt."""
        state = self.state()

        def saved():
            state.refresh()
            return next((a for a in state.history.stage(name).attempts[attempt - 1 :] if a.progressed), None)

        return self.wait(saved, f"attempt {attempt} to save")

    def trace(self, event, **wanted):
        path = self.root / "trace"
        rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
        return [row for row in rows if row["event"] == event and wanted.items() <= row.items()]

    def result(self, name="train"):
        return json.loads(Path(self.stage(name)["outputs"]["result"]).read_text())

    def notes(self):
        logs = sorted(self.dir.glob("stages/*/logs/*"))
        lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
        return "\n".join(line for line in lines if not line.startswith(("step: ", "still here")))[-4000:]

    def processes(self):
        """Everything that this project's jobs have running."""
        trace = os.environ["TRACE"]
        # One that ends between the two reads lacks either value.
        everyone = (p for p in psutil.process_iter(["environ", "cmdline"]) if None not in p.info.values())
        return [p for p in everyone if p.info["environ"].get("TRACE") == trace and p.pid != os.getpid()]

    def supervisor(self):
        return next(p for p in self.processes() if p.info["cmdline"][2:4] == ["-m", "campaign.chain.job"])

    def close(self):
        if is_run_directory(self.dir) and self.state().plans.stages:
            control.stop(self.state(), None, now=True)
            control.clear_queue(self.state(), None, cancel_running=True)
