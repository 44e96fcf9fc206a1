"""The PBS stand-in's server and nodes: a thread that starts jobs on this machine and ends them."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field

import psutil

# Numbers that the resolver reads as 127.0.0.1, 127.0.0.2, ...: names of their own, and nothing to look up.
LOOPBACK_HOSTS = tuple(f"0x7f0000{number:02}" for number in range(1, 5))


@dataclass
class Switches:
    hosts: tuple = LOOPBACK_HOSTS
    max_queued: int | None = None  # per user, counting running jobs
    queued_jobs_threshold: int | None = None  # per user, counting only jobs that wait
    max_nodes: int | None = None  # the queue's limit for one job
    history: bool = True
    outage: bool = False  # the server refuses connections; running jobs go on
    frozen: bool = False  # the server acts on commands, but its replies wait until this is lifted
    clients_on_nodes: bool = True  # whether qsub and the rest exist inside a job
    kill_delay: float = 3


@dataclass
class Job:
    id: str
    name: str
    resources: dict
    options: dict = field(default_factory=dict)  # qsub's others, by letter
    after: str | None = None
    state: str = "Q"
    substate: int = 10
    holds: str = "n"
    comment: str | None = None
    exit_status: int | None = None
    started: float | None = None
    hosts: tuple = ()
    process: subprocess.Popen | None = None
    fate: int | None = None  # the Exit_status of a job that PBS is killing
    kill_at: float | None = None

    @property
    def nodes(self):
        return int(self.resources.get("select", "1").partition(":")[0])

    @property
    def walltime(self):
        hours, minutes, seconds = map(int, self.resources.get("walltime", "24:00:00").split(":"))
        return hours * 3600 + minutes * 60 + seconds


class Server:
    def __init__(self, folder, switches):
        self.folder = folder
        self.switches = switches
        self.jobs = {}
        self.calls = []  # every command line that reached the server
        self.lock = threading.RLock()
        self.closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self.closed.set()
        self._thread.join()
        for job in self.jobs.values():
            if job.state == "R":
                for child in _descendants(job.process.pid):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
                _signal_session(job, signal.SIGKILL)
                job.process.wait()

    def lookup(self, job_id):
        job = self.jobs.get(f"{job_id.partition('.')[0]}.pbs-01")
        return job if job and (job.state != "F" or self.switches.history) else None

    def enqueue(self, job, script):
        (self.folder / f"{job.id}.SC").write_bytes(script)
        (self.folder / f"{job.id}.SC").chmod(0o700)
        self.jobs[job.id] = job
        parent = job.after and self.lookup(job.after)
        if job.after and not parent:  # accepted, then removed unrun
            job.state, job.substate, job.holds = "F", 92, "s"
        elif parent and parent.state != "F":
            job.state, job.substate, job.holds = "H", 22, "s"
        else:
            job.after = None
        if "h" in job.options:
            self.hold(job)

    def hold(self, job):
        if job.state == "Q":
            job.state, job.substate = "H", 20
        job.holds = "u" + job.holds.strip("nu")

    def lift(self, job, hold):
        job.holds = job.holds.replace(hold, "") or "n"
        if job.state == "H" and job.holds == "n":
            job.state, job.substate = "Q", 10

    def delete(self, job):
        if job.state == "R":
            self._terminate(job, 271)
        elif job.after:
            self._remove(job)
        else:  # its children stay held
            job.state, job.substate = "F", 91

    def _remove(self, job):
        """A job that goes while it still has a dependency takes its descendants along."""
        job.state, job.substate = "F", 92
        for child in self.jobs.values():
            if child.after == job.id and child.state == "H":
                self._remove(child)

    def cycle(self):
        for job in self.jobs.values():
            if job.state == "R":
                self._watch(job)
        for job in self.jobs.values():
            if job.state == "Q" and not self.switches.outage:
                self._schedule(job)

    def _serve(self):
        while not self.closed.wait(0.05):
            with self.lock:
                self.cycle()

    def _schedule(self, job):
        busy = {host for other in self.jobs.values() if other.state == "R" for host in other.hosts}
        free = [host for host in self.switches.hosts if host not in busy]
        if job.nodes > len(self.switches.hosts):
            job.comment = "Can Never Run: Not enough total nodes available"
        elif job.nodes <= len(free):
            job.hosts = tuple(free[: job.nodes])
            try:
                self._start(job)
            except OSError:
                job.state, job.substate, job.holds, job.exit_status = "H", 20, "s", -3
                job.comment = "job held, too many failed attempts to run"

    def _start(self, job):
        nodefile = self.folder / f"{job.id}.nodes"
        nodefile.write_text("".join(f"{host}\n" for host in job.hosts))
        env = {  # nothing of the submitter's
            "PATH": f"{self.folder / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "RES_OPTIONS": "attempts:0",  # made-up host names go to no name server
            "OMP_NUM_THREADS": "1",
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": job.id,
            "PBS_JOBNAME": job.name,
            "PBS_NODEFILE": str(nodefile),
            "PBS_QUEUE": job.options.get("q", "workq"),
        }
        with self._output(job) as output:
            job.process = subprocess.Popen(
                ["/bin/bash", self.folder / f"{job.id}.SC"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=env,
                start_new_session=True,
            )
        job.state, job.substate, job.started, job.comment = "R", 42, time.time(), "Job run"

    def _output(self, job):
        return open(job.options.get("o", os.devnull), "a")

    def _watch(self, job):
        if job.process.poll() is not None:
            self._finish(job)
        elif job.kill_at and time.time() >= job.kill_at:
            _signal_session(job, signal.SIGKILL)
        elif not job.fate and (used := time.time() - job.started) > job.walltime:
            with self._output(job) as output:
                print(f"=>> PBS: job killed: walltime {used:.0f} exceeded limit {job.walltime}", file=output)
            self._terminate(job, -29)

    def _terminate(self, job, fate):
        if not job.fate:
            job.fate, job.kill_at = fate, time.time() + self.switches.kill_delay
            _signal_session(job, signal.SIGTERM)

    def _finish(self, job):
        _signal_session(job, signal.SIGKILL)
        code = job.process.returncode
        job.exit_status = job.fate or (128 - code if code < 0 else code)
        job.state, job.substate = "F", {0: 92, 271: 91}.get(job.exit_status, 93)
        for child in self.jobs.values():
            if child.after == job.id and child.state == "H":
                child.after = None
                self.lift(child, "s")


def _signal_session(job, number):
    """As in PBS, a process that left the job's session is out of reach."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == job.process.pid:
                os.kill(pid, number)


def _descendants(pid):
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:  # it has just ended
        return []
