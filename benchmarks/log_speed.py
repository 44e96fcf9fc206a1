"""How fast logs are read, live and by `explain`: python benchmarks/log_speed.py [MEGABYTES]"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from campaign.logs.reader import LogReader

FAULT = b"[rank9]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
WORDS = "the model read a batch of tokens from shard and wrote it to buffer rank memory time INFO data"
CHANCE = random.Random(0)
FLOOD = """
import sys, time
data, began, count = open("megabyte", "rb").read(), time.monotonic(), 0
while count < 1000 and time.monotonic() < began + 10:
    sys.stdout.buffer.write(data)
    count += 1
print(count / (time.monotonic() - began), file=open("rate", "w"))
"""


def chatter(n):
    return f"[2031-03-02 04:11:{n % 60:02}] {' '.join(CHANCE.choices(WORDS.split(), k=30))}"


def step(n):
    return f"[2031-03-02 04:11:{n % 60:02}] step: {n}  loss: {2 + 1 / (n + 1):.5f}  grad_norm: 0.2210"


STREAMS = {
    "chatter": chatter,
    "one step in 100 lines": lambda n: chatter(n) if n % 100 else step(n),
    "only steps": step,
    "one warning, repeated": lambda n: f"[rank{n % 64}]:[W302 04:11:{n % 60:02}] recvValue failed on fd={n}",
}


def megabyte(line):
    return b"".join(line(n)[:99].ljust(99).encode() + b"\n" for n in range(10_000))


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def plain_loop(path):
    with path.open(encoding="utf-8", errors="replace") as file:
        for _ in file:
            pass


def explain(path):
    reader = LogReader([f"n{n}" for n in range(16)], 4)
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            reader.feed(chunk)
    return reader.diagnose(1)


def live_rate(data, folder):
    """Wall-clock MB/s of a command that writes as fast as `campaign launch` reads, logs and echoes."""
    (folder / "megabyte").write_bytes(data)
    launch = [sys.executable, "-m", "campaign", "launch", "--", sys.executable, "-c", FLOOD]
    subprocess.run(launch, cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return float((folder / "rate").read_text())


def main(megabytes):
    for name, line in STREAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"live, {name}: {live_rate(megabyte(line), Path(folder)):.0f} MB/s", flush=True)
    LogReader().feed(FAULT)  # the table is compiled once
    for name in STREAMS:
        with tempfile.TemporaryDirectory() as folder:
            path, data = Path(folder, "log"), megabyte(STREAMS[name])
            with path.open("wb") as file:
                for index in range(megabytes):
                    file.write(FAULT + data if index == megabytes // 2 else data)
            loop, ours = (cpu_seconds(lambda: work(path)) for work in (plain_loop, explain))  # noqa: B023
            print(f"explain, {megabytes} MB of {name}: {ours:.2f} s, {ours / loop:.1f} x a plain loop")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
