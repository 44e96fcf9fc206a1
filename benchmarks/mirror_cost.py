"""What the mirror costs plain FSDP, in a real campaign on two virtual nodes.

    python benchmarks/mirror_cost.py [MEGABYTES_A_RANK]

A step sleeps for a second, as a host does beside a busy device. After six snapshots one node's agent and rank
are killed, and a spare takes over.
"""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SNAPSHOTS, STEPS_BETWEEN = 6, 5


def train(megabytes: int) -> None:
    import torch
    from torch.distributed.fsdp import fully_shard

    from campaign.train import Checkpointer, setup

    rank = setup("cpu").rank
    layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range(round(megabytes * 2e6 / (12 << 20)))]
    model = fully_shard(torch.nn.Sequential(*layers), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(model, optimizer, every_seconds=1e9) as checkpointer:
        began = time.monotonic()
        if checkpointer.load():
            if rank == 0:
                print(f"measured: loading took {time.monotonic() - began:.2f} s")
            return
        model(torch.randn(1, 1024)).sum().backward()
        optimizer.step()
        mirror, stalls, step = checkpointer._mirror, [], 0
        while len(stalls) < SNAPSHOTS:
            for _ in range(STEPS_BETWEEN):
                time.sleep(1)
                checkpointer.step(step := step + 1)
                print(f"step: {step}  loss: 1")
            mirror._taken_at -= 600  # the next is due
            before = time.process_time()
            checkpointer.step(step := step + 1)
            checkpointer.wait()
            stalls.append((mirror._cost, time.monotonic() - mirror._taken_at, time.process_time() - before))
        if rank == 0:
            stall, whole, cpu = map(statistics.median, zip(*stalls[1:], strict=True))
            print(f"measured: {checkpointer._snapshot.size / 1e6:.0f} MB a rank")
            print(
                f"measured: a snapshot stalls {stall:.3f} s ({stall / 60:.2%} of a minute), CPU {cpu:.2f} s"
            )
            print(
                f"measured: the first stalls {stalls[0][0]:.3f} s; one is on both nodes after {whole:.2f} s"
            )
            print(f"measured: the nodes hold {shutil.disk_usage('/dev/shm').used / 1e6:.0f} MB")
        torch.distributed.barrier()
        if rank == 1:
            lose_this_node()
        torch.distributed.barrier()


def lose_this_node() -> None:
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or [""]
        if os.environ["CAMPAIGN_DIR"] in " ".join(words) and words[-1] == os.environ["CAMPAIGN_HOST"]:
            process.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def main(megabytes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, campaign = Path(name), [sys.executable, "-m", "campaign"]
        shutil.copy(__file__, folder / "train.py")
        stage = {"command": f"{sys.executable} train.py {megabytes} train", "nodes": 2, "spares": 1}
        (folder / "cost.yaml").write_text(json.dumps({"name": "cost", "stages": {"train": stage}}))
        subprocess.run([*campaign, "run", "cost.yaml"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        log = subprocess.check_output([*campaign, "logs", "train"], cwd=folder, text=True)
    print(*(line for line in log.splitlines() if "measured:" in line or "mirror" in line), sep="\n")
    print(f"afterwards /dev/shm holds {shutil.disk_usage('/dev/shm').used / 1e6:.0f} MB")


if __name__ == "__main__":
    (train if "train" in sys.argv[2:] else main)(int(sys.argv[1]) if sys.argv[1:] else 400)
