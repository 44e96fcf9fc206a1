"""The stage's signal reaches the trainer, and neither its helpers nor what has started it."""

import random

import pytest

from campaign.node.signal_targets import Candidate, choose
from campaign.supervisor.attempt import Interruption

TRAINER = {"catches": True, "is_python": True}
RANK = {"is_python": True, "is_rank": True}
FORK = {"catches": True}
WORKER = {"catches": True, "is_worker": True}
SHELL = {"is_shell": True}
LAUNCHER = {"catches": True, "is_launcher": True}

# A helper has a handler, as a fork of the trainer does, and dies of the signal, as a loader's worker does.
SAVES = """
import multiprocessing

def help_out(ready):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
    ready.set()
    time.sleep(600)

if __name__ == "__main__":
    asked, helpers = [], []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    for context in map(multiprocessing.get_context, ("fork", "spawn")):
        helpers.append(context.Process(target=help_out, args=[ready := context.Event()], daemon=True))
        helpers[-1].start()
        ready.wait()
    step = 0
    while not asked:
        print(f"step {(step := step + 1)} loss 2.0")
        time.sleep(0.1)
    helpers[0].join(1)  # the save
    print("saved with", [helper.is_alive() for helper in helpers], len(asked))
    sys.exit(75)
"""
LOADS = """
import os, signal, sys, torch

asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
steps_to_save = 20
for step, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=1), 1):
    print(f"step {step} loss 2.0")
    os.system("sleep 0.05")
    if asked and not (steps_to_save := steps_to_save - 1):
        print("saved on the signal")
        sys.exit(75)
"""


@pytest.mark.parametrize(
    ("line_of_descent", "chosen"),
    [
        ([SHELL, TRAINER, FORK], [2]),
        ([TRAINER, SHELL, TRAINER], [1]),
        ([SHELL, LAUNCHER, TRAINER, WORKER], [3]),
        ([TRAINER | RANK, TRAINER | RANK, WORKER], [1, 2]),
        ([{"is_python": True}, FORK, WORKER], [2]),
        ([TRAINER | {"awaits_child": True}, TRAINER], [1, 2]),
        ([SHELL | FORK, TRAINER], [1, 2]),
        ([{"catches": True}, TRAINER, FORK], [1, 2]),
        ([LAUNCHER, RANK, TRAINER], [1]),
        ([SHELL, {"is_python": True}, WORKER], [1, 2]),
    ],
    ids=[
        "a fork",
        "a helper behind a shell",
        "torchrun",
        "a rank that starts the others",
        "forked ranks",
        "a Python wrapper",
        "a shell's own trap",
        "mpirun",
        "only the launcher handles it",
        "nobody handles it",
    ],
)
def test_who_is_signalled(line_of_descent, chosen):
    assert choose([Candidate(pid, pid - 1, **kind) for pid, kind in enumerate(line_of_descent, 1)]) == chosen


def test_every_rank_that_handles_it_is_signalled_and_no_worker():
    chance = random.Random(0)
    kinds = [TRAINER, TRAINER | RANK, RANK, FORK, WORKER, SHELL, LAUNCHER]
    for _ in range(500):
        tree = [Candidate(pid, chance.randrange(pid), **chance.choice(kinds)) for pid in range(1, 9)]
        chosen = set(choose(tree))
        assert {each.pid for each in tree if each.is_rank and each.catches} <= chosen
        assert chosen.isdisjoint(each.pid for each in tree if each.is_worker)


def stop_at(step):
    return lambda progress: Interruption("stopped", "Stopped.") if (progress.step or 0) >= step else None


@pytest.mark.parametrize(
    "command",
    [
        "python train.py",
        "trap 'echo tidied' EXIT; timeout 600 python train.py 2>&1 | cat",
        "torchrun --standalone train.py",
    ],
)
def test_the_trainer_alone_gets_it_once(rig, command):
    rig.write(train=SAVES)
    rig.hooks.each_turn = stop_at(5)
    rig.run(command, signal="SIGTERM")
    assert "saved with [True, True] 1" in rig.output


def test_a_silent_save_is_no_hang_within_the_grace_that_was_asked_for(rig):
    rig.write(train=SAVES.replace("join(1)", "join(4)"))
    rig.hooks.each_turn = stop_at(1)  # so the step limit never runs before the request
    assert rig.run("python train.py", signal="SIGTERM", grace=60, watchdog={"step": 1}).exit_code == 75


@pytest.mark.slow
@pytest.mark.parametrize("restart", ["cold", "warm"])
def test_a_data_loader_outlives_a_stop_by_sigterm(project, restart):
    (project.folder / "train.py").write_text(LOADS)
    project.start({"train": {"command": "python train.py", "signal": "TERM", "restart": restart}})
    project.wait(lambda: (project.stage()["step"] or 0) > 3, "a few steps")
    project.cli("stop")
    assert "saved on the signal" in project.cli("logs", "train").stdout
    assert "cold" not in project.notes()
