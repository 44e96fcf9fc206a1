"""Run directories written by hand, for histories that would take a month to live through."""

from campaign.base.disk import FORMAT
from campaign.journal.events import decode
from campaign.journal.layout import RunDir
from campaign.journal.stage_version import StageVersion
from campaign.journal.state import State
from campaign.report.page.render import render
from campaign.report.summary import summarize
from campaign.spec.stage import Stage

EPOCH = 1_790_000_000

FINISHED = {"scope": "none", "cause": "none", "action": "finish", "reason": "The command finished."}
WALLTIME = {"scope": "scheduler", "cause": "walltime", "action": "handover", "reason": "Its time was up."}
SWAPPED = {"scope": "hardware", "cause": "bad-host", "action": "swap", "reason": "A host fell silent."}
DIVERGED = {"scope": "dynamics", "cause": "diverged", "action": "rollback", "reason": "The loss is NaN."}


class Staged:
    """Times are seconds since EPOCH. Attempts and events go to the stage declared last, and its last job."""

    def __init__(self, path):
        self.state = State(RunDir.create(path, "staged"))
        self.run = self.state.run

    def declare(self, name="train", generation=1, like=(), **keys):
        stage = Stage(name=name, **{"command": "python train.py", **keys})
        declared = StageVersion(
            stage=stage, origin="file", generation=generation, folder=".", workdir=".", like=like
        )
        self.state.write_plan({name: declared})
        self.name, self.declared = name, self.state.plans.stages[name]

    def record(self, kind, time, /, **fields):
        """The fields go by their stored names."""
        where = {"event": kind, "stage": self.name, "generation": 0, "order": 0, "time": EPOCH + time}
        if kind == "rollback":
            fields = {"trusted": fields["to_step"], "origin_step": None, "host": None, "skip": None, **fields}
        self.state.record(self.declared, decode(where | fields))

    def job(self, submitted, started, left=None, kind="walltime", is_running=False):
        links = self.run.slots(self.name)
        self.link = links.last() + 1
        intent = {
            "name": "job",
            "scheduler": "local",
            "account": None,
            "generation": self.declared.generation,
            "order": 0,
            "run": str(self.state.run.path),
            "revision": self.declared.revision,
            "after": str(self.link - 1 or ""),
        }
        links.claim(self.link, {**intent, "time": EPOCH + submitted})
        link = self.state.slots(self.name)[-1]
        link.set_outcome("started", job=str(self.link), time=EPOCH + started)
        if not is_running:
            link.record_ending()
        if left is not None:
            self.record("job-left", left, link=self.link, kind=kind, reason=f"It left: {kind}.")

    def attempt(self, started, ended, ending, curve=(), saves=(), resumed_from=None, **told):
        """`curve` has rows of time, step and loss; `saves` of time and step. No `ending` is a kill."""
        number, stage = len(self.state.history.stage(self.name).attempts) + 1, self.declared.stage
        hosts = [f"x{index:04d}" for index in range(stage.nodes + stage.spares)]
        where = {"attempt": number, "link": self.link, "job": str(self.link)}
        start = {"hosts": hosts[: stage.nodes], "spares": hosts[stage.nodes :], "resumed_from": resumed_from}
        self.record("attempt-started", started, revision=self.declared.revision, unheard=0, **where, **start)
        path = self.run.curve(self.name, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = "".join(f"{EPOCH + time},{step},{loss},\n" for time, step, loss in curve)
        path.write_text(f"# format {FORMAT}\ntime,step,loss,grad_norm\n{rows}")
        for time, step in saves:
            self.record("checkpoint", time, step=step, path=f"step-{step}")
        if ending:
            blank = {"blame": [], "evidence": [], "decision": "it is so", "longest_gap": 0, "counts": False}
            step = curve[-1][1] if curve else None
            self.record("attempt-ended", ended, **where, **{**blank, "step": step, **ending, **told})

    def summary(self):
        return summarize(State(self.run))

    def page(self):
        path = self.run.path / "report.html"
        path.write_text(render(self.summary()), encoding="utf-8")
        return path


def steady(began, first, last, pace=1):
    """A curve of the steps after `first`, which begin at `began`."""
    return [(began + pace * (step - first), step, 1 + 9 / step**0.5) for step in range(first + 1, last + 1)]
