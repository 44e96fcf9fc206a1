"""Is this node fit to train?"""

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

from campaign.node.wire import Message

USER_PROBE_SECONDS = 120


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


def _run_users_probe(argv: list[str], cwd: str, env: dict[str, str]) -> Message | None:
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
            return _user_fault(f"cannot be run: {argv[0]}: {error.strerror}", 127)
        try:
            status = probe.wait(USER_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(probe.pid, signal.SIGKILL)
            return _user_fault(f"did not finish in {USER_PROBE_SECONDS} s", 124)
        output.seek(max(0, output.tell() - 300))
        lines = output.read().decode(errors="replace").strip().splitlines()
    said = "".join(f": {line}" for line in lines[-1:])
    return _user_fault(f"exited with {status}{said}", status) if status else None


def _user_fault(what: str, status: int) -> Message:
    return {"kind": ProbeFaultKind.USER_PROBE.value, "why": f"the stage's probe {what}", "status": status}


def _fault(kind: ProbeFaultKind, why: str) -> Message:
    return {"kind": kind.value, "why": why}


def find_fault(host: str, request: Message) -> Message | None:
    """The first thing that is wrong with this node: `why`, and a `status` if the stage's probe found it."""
    try:
        for path in request["paths"]:
            os.stat(path)
        if device_count() < request["devices"]:
            return _fault(
                ProbeFaultKind.DEVICES, f"it shows {device_count()} of its {request['devices']} devices"
            )
        if _wrong_sum():
            return _fault(ProbeFaultKind.ARITHMETIC, "it got a known sum wrong")
        if request["argv"]:
            env = {**os.environ, **request["env"], "CAMPAIGN_HOST": host}
            return _run_users_probe(request["argv"], request["cwd"], env)
    except OSError as error:
        return _fault(ProbeFaultKind.STORAGE, f"it cannot reach {error.filename}: {error.strerror}")
    return None


def random_port() -> int:
    """Below the range from which the kernel picks, so that no outgoing connection takes it."""
    return random.SystemRandom().randrange(20_000, 32_000)


def free_port() -> int:
    for _ in range(100):
        with socket.socket() as listener:
            try:
                listener.bind(("", random_port()))
            except OSError:
                continue
            return int(listener.getsockname()[1])
    return random_port()
