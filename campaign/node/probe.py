"""The health check of a node before an attempt: paths, devices, a sum, the stage's own."""

from __future__ import annotations

import enum
import glob
import math
import os
import random
import signal
import socket
import subprocess
import tempfile
from typing import TYPE_CHECKING

from campaign.node import storage, threads
from campaign.node.diagnostics import ignoring

if TYPE_CHECKING:
    from campaign.node.messages import ProbeFailure, ProbeRequest

USER_PROBE_SECONDS = 120
STORAGE_SECONDS = 20  # for the file system to answer


class ProbeFaultKind(enum.Enum):
    """Which part of a node's probe failed."""

    STORAGE = "storage"  # a path could not be reached, or the file system did not answer in time
    DEVICES = "devices"  # the node shows too few
    ARITHMETIC = "arithmetic"  # a known sum came out wrong
    USER_PROBE = "user-probe"  # the stage's own probe failed, timed out or could not be run
    NO_ANSWER = "no-answer"  # the node's agent is connected, but gave no result


def _wrong_sum() -> bool:
    """Two sums with closed forms, one in integers and one in floating point."""
    count = 2_000
    cubes = sum(number**3 for number in range(count + 1))
    circle = math.fsum(math.sin(angle) ** 2 + math.cos(angle) ** 2 for angle in range(count))
    return cubes != (count * (count + 1) // 2) ** 2 or abs(circle - count) > 1e-6


def device_count() -> int:
    return max(len(glob.glob(pattern)) for pattern in ("/dev/nvidia[0-9]*", "/dev/dri/renderD*"))


def _run_users_probe(argv: list[str], cwd: str, env: dict[str, str]) -> ProbeFailure | None:
    with tempfile.TemporaryFile() as output:
        try:
            probe = subprocess.Popen(
                argv,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            if storage.may_pass(error):
                raise
            return _user_fault(f"cannot be run: {argv[0]}: {error.strerror}", 127)
        try:
            status = probe.wait(USER_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(probe.pid, signal.SIGKILL)
            return _user_fault(f"did not finish in {USER_PROBE_SECONDS} s", 124)
        output.seek(max(0, output.tell() - 300))
        lines = output.read().decode(errors="replace").strip().splitlines()
    said = f": {lines[-1]}" if lines else ""
    return _user_fault(f"exited with {status}{said}", status) if status else None


def _user_fault(what: str, status: int) -> ProbeFailure:
    return {"kind": ProbeFaultKind.USER_PROBE.value, "why": f"the stage's probe {what}", "status": status}


def _fault(kind: ProbeFaultKind, why: str) -> ProbeFailure:
    return {"kind": kind.value, "why": why}


def _unreachable(error: OSError) -> ProbeFailure:
    return _fault(ProbeFaultKind.STORAGE, f"it cannot reach {error.filename}: {error.strerror}")


def _check_paths(paths: list[str]) -> ProbeFailure | None:
    """On a thread that can be left behind, since a call to a stalled file system does not return."""
    unchecked, errors = list(paths), []

    def check() -> None:
        try:
            while unchecked:
                os.stat(unchecked[0])
                unchecked.pop(0)
        except OSError as error:
            errors.append(error)

    threads.start_thread("probing", check, restart=True).join(STORAGE_SECONDS)
    if errors:
        return _unreachable(errors[0])
    if stalled := unchecked[:1]:
        return _fault(ProbeFaultKind.STORAGE, f"it got no answer for {stalled[0]} in {STORAGE_SECONDS} s")
    return None


def find_fault(host: str, request: ProbeRequest) -> ProbeFailure | None:
    """The first thing that is wrong with this node."""
    if fault := _check_paths(request["paths"]):
        return fault
    if (devices := device_count()) < request["devices"]:
        return _fault(ProbeFaultKind.DEVICES, f"it shows {devices} of its {request['devices']} devices")
    if _wrong_sum():
        return _fault(ProbeFaultKind.ARITHMETIC, "it got a known sum wrong")
    if not request["argv"]:
        return None
    env = {**os.environ, **request["env"], "CAMPAIGN_HOST": host}
    try:
        fault = _run_users_probe(request["argv"], request["cwd"], env)
    except OSError as error:
        return _unreachable(error)
    # An outage that began in the meantime explains the failure better.
    return fault and (_check_paths(request["paths"]) or fault)


def random_port() -> int:
    """Below the range from which the kernel picks, so that no outgoing connection takes it."""
    return random.SystemRandom().randrange(20_000, 32_000)


def free_port() -> int:
    for _ in range(100):
        with socket.socket() as listener, ignoring("take a port"):
            listener.bind(("", random_port()))
            return int(listener.getsockname()[1])
    return random_port()
