"""Is this node fit to train?"""

from __future__ import annotations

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
            return {"why": f"the stage's probe cannot be run: {argv[0]}: {error.strerror}", "status": 127}
        try:
            status = probe.wait(USER_PROBE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(probe.pid, signal.SIGKILL)
            return {"why": f"the stage's probe did not finish in {USER_PROBE_SECONDS} s", "status": 124}
        output.seek(max(0, output.tell() - 300))
        lines = output.read().decode(errors="replace").strip().splitlines()
    said = "".join(f": {line}" for line in lines[-1:])
    return {"why": f"the stage's probe exited with {status}{said}", "status": status} if status else None


def find_fault(host: str, request: Message) -> Message | None:
    """The first thing that is wrong with this node: `why`, and a `status` if the stage's probe found it."""
    try:
        for path in request["paths"]:
            os.stat(path)
        if device_count() < request["devices"]:
            return {"why": f"it shows {device_count()} of its {request['devices']} devices"}
        if _wrong_sum():
            return {"why": "it got a known sum wrong"}
        if request["argv"]:
            env = {**os.environ, **request["env"], "CAMPAIGN_HOST": host}
            return _run_users_probe(request["argv"], request["cwd"], env)
    except OSError as error:
        return {"why": f"it cannot reach {error.filename}: {error.strerror}"}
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
