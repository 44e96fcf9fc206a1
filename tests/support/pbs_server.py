"""The PBS stand-in's server and nodes: a thread that starts jobs on this machine and ends them."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass, field

import psutil

from tests.support.users import as_user

# Numbers that the resolver reads as 127.0.0.1, 127.0.0.2, ...: names of their own, and nothing to look up.
LOOPBACK_HOSTS = tuple(f"0x7f0000{number:02}" for number in range(1, 5))


@dataclass
class Switches:
    hosts: tuple = LOOPBACK_HOSTS
    down: tuple = ()  # hosts that are out of service
    routing: bool = False  # a job over `max_queued` is not refused, but waits in a routing queue
    refusal: str | None = None  # what a site's hook says to every submission
    max_queued: int | None = None  # per user, counting running jobs
    queued_jobs_threshold: int | None = None  # per user, counting only jobs that wait
    max_nodes: int | None = None  # the queue's limit for one job
    ncpus: int = 1  # of each chunk
    shows_others_jobs: bool = True  # `query_other_jobs`
    history: bool = True
    outage: bool = False  # the server refuses connections; running jobs go on
    frozen: bool = False  # the server acts on commands, but its replies wait until this is lifted
    clients_on_nodes: bool = True  # whether qsub and the rest exist inside a job
    kill_delay: float = 3
    maintenance: float | None = None  # when dedicated time begins; no job starts that would run into it


@dataclass
class Job:
    id: str
    name: str
    resources: dict
    options: dict = field(default_factory=dict)  # qsub's others, by letter
    after: str | None = None
    owner: int = field(default_factory=os.getuid)
    umask: int = 0o077
    is_routed: bool = True  # in the execution queue
    state: str = "Q"
    substate: int = 10
    holds: str = "n"
    comment: str | None = None
    exit_status: int | None = None
    submitted: float = field(default_factory=time.time)
    started: float | None = None
    ended: float | None = None
    hosts: tuple = ()
    process: subprocess.Popen | None = None
    fate: int | None = None  # the Exit_status of a job that PBS is killing
    kill_at: float | None = None

    @property
    def nodes(self):
        return int(self.resources.get("select", "1").partition(":")[0])

    @property
    def walltime(self):
        return self.seconds("walltime")

    def seconds(self, resource):
        hours, minutes, seconds = map(int, self.resources.get(resource, "24:00:00").split(":"))
        return hours * 3600 + minutes * 60 + seconds


class Server:
    def __init__(self, folder, switches):
        self.folder = folder
        self.switches = switches
        self.jobs = {}
        self.calls = []  # every command line that reached the server
        self.caller = os.getuid()  # of the command that holds the lock
        self.lock = threading.RLock()
        self.closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self.closed.set()
        self._thread.join()
        with self.lock:  # a job may be submitting another
            for job in self.jobs.values():
                if job.state == "R":
                    self._kill(job)
                    job.process.wait()

    def lookup(self, job_id):
        job = self.jobs.get(f"{job_id.partition('.')[0]}.pbs-01")
        return job if job and (job.state != "F" or self.switches.history) else None

    def enqueue(self, job, script):
        (self.folder / f"{job.id}.SC").write_bytes(script)
        (self.folder / f"{job.id}.SC").chmod(0o700)
        os.chown(self.folder / f"{job.id}.SC", job.owner, -1)
        job.is_routed = not self.switches.routing or self._has_room()
        self.jobs[job.id] = job
        if job.is_routed:
            self.register_dependency(job)
        if "h" in job.options:
            self.hold(job)

    def _has_room(self):
        routed = sum(job.is_routed and job.state != "F" for job in self.jobs.values())
        return self.switches.max_queued is None or routed < self.switches.max_queued

    def register_dependency(self, job):
        """PBS does so only in an execution queue."""
        parent = job.after and self.lookup(job.after)
        if job.after and not parent:  # accepted, then removed unrun
            job.state, job.substate, job.holds = "F", 92, "s"
        elif parent and parent.state != "F":
            job.state, job.substate, job.holds = "H", 22, "s"
        else:
            job.after = None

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

    def lose(self, host):
        """The host dies, and with it a job that has it."""
        with self.lock:
            self.switches.down += (host,)
            for job in self.jobs.values():
                if job.state == "R" and host in job.hosts:
                    job.fate = -14
                    self._kill(job)

    def _kill(self, job):
        for child in _descendants(job.process.pid):
            with contextlib.suppress(psutil.Error):
                child.kill()
        _signal_session(job, signal.SIGKILL)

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
            if job.state == "Q" and not job.is_routed and self._has_room() and not self.switches.outage:
                job.is_routed = True
                self.register_dependency(job)
            if job.state == "Q" and job.is_routed and not self.switches.outage:
                self._schedule(job)

    def _serve(self):
        while not self.closed.wait(0.05):
            with self.lock:
                self.cycle()

    def _schedule(self, job):
        busy = {host for other in self.jobs.values() if other.state == "R" for host in other.hosts}
        free = [host for host in self.switches.hosts if host not in busy and host not in self.switches.down]
        if job.nodes > len(self.switches.hosts):
            job.comment = "Can Never Run: Not enough total nodes available"
        elif job.nodes > len(free):
            job.comment = "Not Running: Not enough free nodes available"
        elif self._fit_time(job, now := time.time()):
            job.hosts = tuple(free[: job.nodes])
            try:
                self._start(job, now)
            except OSError:
                job.state, job.substate, job.holds, job.exit_status = "H", 20, "s", -3
                job.comment = "job held, too many failed attempts to run"

    def _fit_time(self, job, now):
        """Whether the job ends before maintenance. One that shrinks to fit is given its walltime."""
        left = self.switches.maintenance - now if self.switches.maintenance else float("inf")
        shrinks = "min_walltime" in job.resources
        if job.seconds("min_walltime" if shrinks else "walltime") > left:
            job.comment = "Not Running: Job would cross dedicated time boundary"
            return False
        if shrinks:
            minutes, seconds = divmod(int(min(left, job.seconds("max_walltime"))), 60)
            job.resources["walltime"] = f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
        return True

    def _start(self, job, now):
        nodefile = self.folder / f"{job.id}.nodes"
        nodefile.write_text("".join(f"{host}\n" for host in job.hosts))
        env = {  # nothing of the submitter's
            "PATH": f"{self.folder / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "RES_OPTIONS": "attempts:0",  # made-up host names go to no name server
            "NCPUS": str(self.switches.ncpus),
            "OMP_NUM_THREADS": str(self.switches.ncpus),
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": job.id,
            "PBS_JOBNAME": job.name,
            "PBS_NODEFILE": str(nodefile),
            "PBS_QUEUE": job.options.get("q", "workq"),
        }
        with self._output(job) as output:
            job.process = subprocess.Popen(
                [
                    *(as_user(job.owner) if job.owner != os.getuid() else ()),
                    "/bin/bash",
                    self.folder / f"{job.id}.SC",
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env=env,
                start_new_session=True,
                umask=job.umask,
            )
        job.state, job.substate, job.started, job.comment = "R", 42, now, "Job run"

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
        code, job.ended = job.process.returncode, time.time()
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
