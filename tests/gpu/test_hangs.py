"""A kernel that does not end, while the host spins on it, under limits that are scaled down."""

import pytest

from campaign.base.diagnosis import IDLE_WATCHDOG
from campaign.policy import watchdog
from campaign.supervisor import watch
from tests.supervisor.conftest import rig as rig

pytestmark = [pytest.mark.gpu, pytest.mark.torch]

# The work is finite, so that the device comes free even if a kill cannot end a kernel.
TRAINER = """
import torch, torch.distributed as dist
kind = sys.argv[1]
torch.get_device_module(kind).set_device(0)
os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
dist.init_process_group({"cuda": "nccl", "xpu": "xccl"}[kind])
loss = torch.ones(1, device=kind)
matrix = torch.zeros(16384, 16384, device=kind)

def multiply(times):
    for _ in range(times):
        torch.mm(matrix, matrix)

multiply(1), loss.item()
began = time.monotonic()
multiply(1), loss.item()
products = int(90 / (time.monotonic() - began)) + 1
for step in range(1, 99):
    if step == 15:
        torch.cuda._sleep(150 * 10**9) if kind == "cuda" else multiply(products)
    dist.all_reduce(loss)
    print(f"step: {step}  loss: {loss.item()}")
    time.sleep(0.2)
"""


def test_a_hung_kernel_is_ended_although_the_host_spins(device, rig, monkeypatch):
    if device not in ("cuda", "xpu"):
        pytest.skip("only an accelerator runs kernels behind the host's back")
    monkeypatch.setattr(watchdog, "SHORTEST_LEARNED", 5)
    monkeypatch.setattr(watchdog, "SPIN_SECONDS", 15)
    monkeypatch.setattr(watch, "FIRST_MEASURE_SECONDS", 3)
    seen, verdict = [], watchdog.Watchdog.verdict

    def note_ranks(self, now, ranks):
        seen[:] = ranks or ()
        return verdict(self, now, ranks)

    monkeypatch.setattr(watchdog.Watchdog, "verdict", note_ranks)
    rig.write(train=TRAINER)
    outcome = rig.run(f"python train.py {device}", watchdog={"startup": 120})
    assert (outcome.exit_code, outcome.progress.step) == (IDLE_WATCHDOG, 14), rig.output
    assert outcome.diagnosis.blame == ()
    [rank] = seen
    assert rank.groups
    assert rank.waiting or rank.blocker == "device" or rank.device == "unseen"
