"""Real gloo ranks that wait and hang as they do on devices, under limits that are scaled down."""

import shutil
import sys
from types import SimpleNamespace

import pytest

from campaign.base.diagnosis import IDLE_WATCHDOG
from campaign.policy import watchdog
from campaign.supervisor import watch
from tests.support.campaigns import TOY
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

SPIN_SECONDS = 6
# A nice process on a loaded machine gets little CPU, and still has to look busy.
AGENT = """
from campaign.node import rank_process, ranks
rank_process.BUSY_CPU_SHARE, ranks.STALE_SECONDS = 0.02, 3
"""
GROUP = """
import torch, torch.distributed as dist, toy
dist.init_process_group("gloo")
rank, value = dist.get_rank(), torch.ones(1)
def steps(first, last):
    for step in range(first, last):
        toy.wait_like_a_device(dist.all_reduce(value.clone(), async_op=True), with_gil=False)
        time.sleep(0.1)
        if rank == 0:
            print(f"step: {step}  loss: 1.0")
"""


@pytest.fixture
def run(rig, monkeypatch):
    monkeypatch.setattr(watchdog, "SHORTEST_LEARNED", 4)
    monkeypatch.setattr(watchdog, "SPIN_SECONDS", SPIN_SECONDS)
    monkeypatch.setattr(watchdog, "MAX_TIMEOUT_SECONDS", 90)
    monkeypatch.setattr(watch, "FIRST_MEASURE_SECONDS", 2)
    monkeypatch.setattr(watch, "MEASURE_SECONDS", 2)
    shutil.copy(TOY, rig.folder)

    def run(command, nodes):
        for name in ("STAGE", "JOB", "RESUME", "RUN_ID"):
            monkeypatch.setenv(f"CAMPAIGN_{name}", "")
        for name, value in (("CAMPAIGN_ATTEMPT", "1"), ("TORCH_FR_BUFFER_SIZE", "0")):
            monkeypatch.setenv(name, value)
        rig.start_agents(nodes, prelude=AGENT)
        return rig.run(command, nodes=nodes, watchdog={"startup": 300})

    return run


def assert_named(outcome, host):
    assert (outcome.exit_code, outcome.diagnosis.blame) == (IDLE_WATCHDOG, (host,)), outcome.diagnosis
    assert "no progress for 1m3" not in outcome.diagnosis.reason, "it took the limit for ranks at work"


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fault", "nodes"),
    [("hang", 2), ("loop", 2), ("spin-gil", 3), ("spin", 3)],
    ids=["victim spins", "culprit loops", "culprit has the GIL", "culprit spins and victim has the GIL"],
)
def test_the_culprit_is_named_among_ranks_that_spin(run, fault, nodes):
    gil = "--gil 2:15" if fault == "spin" else ""
    command = f"python toy.py --gloo --spin --every 0 --pace 0.1 --fault {fault}:15:rank=1 {gil}"
    assert_named(run(command, nodes), "n2")


PIPELINE = """
steps(1, 12)
for step in range(12, 99):
    if rank:
        dist.irecv(value, rank - 1).wait()
    if (rank, step) == (1, 20):
        time.sleep(600)
    if rank < 2:
        dist.isend(value, rank + 1).wait()
"""


@pytest.mark.torch
def test_the_middle_stage_of_a_pipeline_is_named_although_its_counter_is_highest(rig, run):
    rig.write(train=GROUP + PIPELINE)
    assert_named(run("python train.py", nodes=3), "n2")


WORK = f"""
def score(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
def rank_answers(): score(0.7)
def check_answers(): score(0.7)
steps(1, 12)
if rank == 1:
    os.nice(5)
    for _ in range({SPIN_SECONDS}):
        rank_answers(), check_answers()
    end = time.monotonic() + {SPIN_SECONDS + 3}
    with open(os.devnull, "wb", buffering=0) as file:
        while time.monotonic() < end:
            sum(range(10**5)), file.write(bytes(200))
    child = subprocess.Popen([sys.executable, "-Sc", "while True: pass"])
    time.sleep({SPIN_SECONDS + 3})
    child.kill()
steps(12, 14)
dist.destroy_process_group()
"""


@pytest.mark.torch
def test_a_stack_that_moves_io_and_a_busy_child_are_each_waited_for(rig, run):
    rig.write(train=GROUP + WORK)
    outcome = run("python train.py", nodes=2)
    assert outcome.exit_code == 0, outcome.diagnosis


# The little of torch that the hook reads, as a ROCm build shows it. Rank 1's device is in a kernel.
ROCM = """
import json, threading, types
space, rank, is_timed = types.SimpleNamespace, int(os.environ["RANK"]), sys.argv[1] == "timed"
class Group:
    group_name, count = "0", 0
    def size(self): return 2
    def _get_backend_name(self): return "nccl"
    def _get_sequence_number_for_group(self): return self.count
def dump(*_):
    print("dumped", flush=True)
    numbers = {"enqueued": 12, "started": 11 - rank if is_timed else -1, "completed": 10}
    status = {f"last_{name}_collective": str(number) for name, number in numbers.items()}
    return json.dumps({"pg_status": {"0": status}})
group, native = Group(), space(_distributed_c10d=space(_dump_nccl_trace_json=dump))
sys.modules["torch"] = space(_C=native, version=space(hip="6.4"))
sys.modules["torch.distributed.distributed_c10d"] = space(_world=space(pg_map={group: ("nccl", None)}))
for group.count in range(1, 13):
    time.sleep(0.2)
    print(f"step: {group.count}  loss: 1.0")
loss = space(item=signal.pause)
loss.item()
"""


@pytest.mark.parametrize("timing", ["timed", "untimed"])
def test_on_rocm_the_recorder_is_read_after_the_verdict_and_shows_a_hung_kernel(
    rig, run, monkeypatch, timing
):
    second_look, before_asking = watch.ProgressWatch._with_recorders, []

    def look(self, ranks):
        request = {"do": "inspect", "mark": self._reports.attempt_id}  # as the first release asks
        before_asking.extend([rig.output, rig.agents._ask(["n1"], request)["n1"][0]])

        def until_reported(_):
            wait_for(lambda: "unseen" not in {rank.device for rank in self.inspect(60)[0]}, "the recorders")

        monkeypatch.setattr(
            watch, "clock", SimpleNamespace(monotonic=watch.clock.monotonic, sleep=until_reported)
        )
        return second_look(self, ranks)

    monkeypatch.setattr(watch.ProgressWatch, "_with_recorders", look)
    rig.write(train=ROCM)
    diagnosis = run(f"python train.py {timing}", nodes=2).diagnosis
    output, row = before_asking
    assert "step: 12" in output
    assert "dumped" not in output
    assert set(row) == {"rank", "groups", "gone", "stale", "waiting", "busy", "awaits", "stack", "size"}
    assert diagnosis.blame == (("n2",) if timing == "timed" else ())
    assert ("TORCH_NCCL_ENABLE_TIMING=1" in diagnosis.reason) == (timing == "untimed")
