"""The stand-in, put in the same situation, says what a real server said."""

import json
import re

import pytest

from tests.providers.recorded import RECORDED
from tests.support.pbs import stand_in
from tests.support.pbs_commands import answer
from tests.support.waiting import wait_for


class Stage:
    def __init__(self, cluster, folder):
        self.cluster, self.server, self.folder = cluster, cluster.server, folder

    def run(self, *argv):
        return answer(self.server, argv, self.folder)

    def qsub(self, *options, script="true"):
        (self.folder / "job.sh").write_text(script)
        return self.run("qsub", *options, "job.sh")

    def job(self, *options, script="true", until="F"):
        job = self.qsub(*options, script=script)[1].strip()
        wait_for(lambda: self.server.jobs[job].state == until, f"state {until}")
        return job

    def running(self):
        return self.job(script="sleep 300", until="R")

    def held(self):
        return self.job("-h", until="H")

    def deleted(self, job):
        self.run("qdel", job)
        wait_for(lambda: self.server.jobs[job].state == "F", "the deletion")
        return job

    def stranded(self):
        parent = self.held()
        child = self.job("-W", f"depend=afterany:{parent}", until="H")
        self.deleted(parent)
        return child

    def unrunnable(self):
        job = self.job("-l", "select=9", until="Q")
        wait_for(lambda: self.server.jobs[job].comment, "a scheduling cycle")
        return job

    def switch(self, **switches):
        vars(self.server.switches).update(switches)
        return self

    def beside(self, _job):
        return self

    def qstat(self, *jobs):
        return self.run("qstat", "-x", "-f", "-F", "json", *jobs)


SITUATIONS = {
    "qstat-running": lambda s: s.qstat(s.running()),
    "qstat-held": lambda s: s.qstat(s.held()),
    "qstat-can-never-run": lambda s: s.qstat(s.unrunnable()),
    "qstat-finished-ok": lambda s: s.qstat(s.job()),
    "qstat-finished-exit3": lambda s: s.qstat(s.job(script="exit 3")),
    "qstat-walltime": lambda s: s.qstat(s.job("-l", "walltime=00:00:00", script="sleep 300")),
    "qstat-deleted-running": lambda s: s.qstat(s.deleted(s.running())),
    "qstat-deleted-held": lambda s: s.qstat(s.deleted(s.held())),
    "qstat-dropped": lambda s: s.qstat(s.job("-W", "depend=afterany:99999")),
    "qstat-bad-output-dir": lambda s: s.qstat(s.job("-o", f"{s.folder}/no/such", until="H")),
    "qstat-stranded": lambda s: s.qstat(s.stranded()),
    "qstat-several": lambda s: s.qstat(s.held(), s.held()),
    "qstat-unknown": lambda s: s.qstat("99999"),
    "qstat-finished-without-x": lambda s: s.run("qstat", "-f", "-F", "json", s.job()),
    "qstat-history-off": lambda s: s.switch(history=False).qstat(s.job()),
    "qsub-unknown-queue": lambda s: s.qsub("-q", "nosuch"),
    "qsub-max-queued": lambda s: s.switch(max_queued=1).beside(s.running()).qsub(),
    "qsub-threshold": lambda s: s.switch(queued_jobs_threshold=1).beside(s.running()).beside(s.held()).qsub(),
    "qsub-over-limit": lambda s: s.switch(max_nodes=1).qsub("-l", "select=2"),
    "qalter-running": lambda s: s.run("qalter", "-l", "select=2", s.running()),
    "qdel-finished": lambda s: s.run("qdel", s.job()),
    "qdel-unknown": lambda s: s.run("qdel", "99999"),
    **{
        case: lambda s, argv=record["argv"]: s.switch(outage=True).run(*argv)
        for case, record in RECORDED.items()
        if case.endswith("-outage")
    },
}


def essence(code, out, err):
    """A reply without its job ids, times and site."""
    if out:
        document = json.loads(out)
        fields = ("job_state", "substate", "Hold_Types", "Exit_status")
        jobs = document.get("Jobs", {}).values()
        out = list(document), [([job.get(field) for field in fields], "depend" in job) for job in jobs]
    return code, out, re.sub(r"\d+\.pbs-01", "ID", err)


@pytest.mark.parametrize("case", SITUATIONS)
def test_it_replies_as_openpbs_did(tmp_path, case):
    real = RECORDED[case]
    with stand_in(tmp_path) as cluster:
        reply = SITUATIONS[case](Stage(cluster, tmp_path))
    assert essence(*reply) == essence(real["rc"], real["stdout"], real["stderr"])
