"""PBS for tests: a stand-in that really runs jobs, or the real one on PATH with CAMPAIGN_TEST_REAL_PBS=1."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import socketserver
import struct
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from tests.support.pbs_commands import COMMANDS, answer
from tests.support.pbs_server import Server, Switches

HERE = Path(__file__).parent


class Cluster:
    """Switches are attributes, and can be changed while jobs run: `cluster.outage = True`."""

    real = False

    def __init__(self, env, server=None):
        vars(self).update(env=env, server=server)

    def __setattr__(self, switch, value):
        getattr(self.server.switches, switch)  # no misspelt ones
        setattr(self.server.switches, switch, value)

    def client(self, *command):
        env = os.environ | self.env
        return subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout

    def queue(self, states="QHR"):
        """Rows of id, state letter and name. It works during an outage too."""
        with self.server.lock:
            jobs = self.server.jobs.values()
            return sorted((job.id, job.state, job.name) for job in jobs if job.state in states)


class RealCluster(Cluster):
    """Sees only jobs that were submitted from under the test's folder."""

    real = True

    def __init__(self, folder):
        vars(self).update(env={"PATH": os.environ["PATH"]}, folder=folder)

    def __setattr__(self, switch, value):
        pytest.skip(f"a real PBS has no {switch} switch")

    def queue(self, states="QHR"):
        rows = []
        for block in self.client("qstat", "-f").replace("\n\t", "").split("Job Id: ")[1:]:
            job, *lines = block.splitlines()
            fields = dict(line.strip().split(" = ", 1) for line in lines if " = " in line)
            if fields["job_state"] in states and f"{self.folder}/" in block:
                rows.append((job, fields["job_state"], fields["Job_Name"]))
        return sorted(rows)


@contextlib.contextmanager
def pbs_cluster(tmp_path, **limits):
    """`limits` are the fields of `Switches`. With a real PBS, a test that sets one is skipped."""
    real = os.environ.get("CAMPAIGN_TEST_REAL_PBS") == "1" and shutil.which("qsub")
    with _real(tmp_path) if real else stand_in(tmp_path) as cluster:
        for switch, value in limits.items():
            setattr(cluster, switch, value)
        yield cluster


@contextlib.contextmanager
def _real(tmp_path):
    cluster = RealCluster(tmp_path)
    try:
        yield cluster
    finally:
        for states in ("QH", "R"):
            for job, _, _ in cluster.queue(states):
                subprocess.run(["qdel", job], capture_output=True)


@contextlib.contextmanager
def stand_in(tmp_path, group=None, **limits):
    """The stand-in, whatever is on PATH. Members of `group` may use it too, and their jobs run as them."""
    folder = Path(tempfile.mkdtemp(prefix="pbs-", dir=tmp_path))
    (folder / "bin").mkdir()
    folder.chmod(0o755)  # for tests with several users
    server = Server(folder, Switches(**limits))

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            user = None if group is None else _peer(self.connection)
            reply = answer(server, user=user, **json.load(self.rfile))
            with contextlib.suppress(OSError):  # the client timed out and was killed
                self.wfile.write(json.dumps(reply).encode())

    # A socket's path has to be short.
    with (
        tempfile.TemporaryDirectory(prefix="pbs-", dir="/tmp") as short,
        socketserver.ThreadingUnixStreamServer(f"{short}/socket", Handler) as listener,
    ):
        if group is not None:
            for path in (short, listener.server_address):
                os.chown(path, -1, group)
                os.chmod(path, 0o770)
        for name in COMMANDS:
            _install(folder / "bin" / name, "pbs_client.py", listener.server_address, name)
        _install(folder / "bin" / "mpiexec", "pbs_mpiexec.py")
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield Cluster({"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}, server)
        finally:
            server.close()
            listener.shutdown()


def _peer(connection):
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]


def _install(path, script, *arguments):
    command = shlex.join([sys.executable, "-I", "-S", str(HERE / script), *arguments])
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
