"""Whether a rank that crashed or hung had already come to the end of its script, and of its command."""

import pytest

from campaign.supervisor.shell_command import ShellCommand
from tests.support.waiting import wait_for

ABORTS = "import atexit; atexit.register(os.abort)"
HANGS = "import threading; threading.Thread(target=time.sleep, args=[600]).start()"
STEP = "print('step: 1  loss: 1.5')"


def test_a_crash_after_the_script_has_ended_well(rig):
    rig.write(
        returns=ABORTS,
        leaves=f"{ABORTS}; sys.exit(0)",
        fails=f"{ABORTS}; sys.exit(1)",
        raises=f"{ABORTS}; raise ValueError",
        crashes="raise ValueError",
        quits="raise SystemExit(1)",
        midway="subprocess.run([sys.executable, '-c', '']); os.abort()",
        well="",
    )
    expected = {
        "python returns.py": (True, False),
        "python leaves.py": (True, False),
        "python -m leaves": (True, False),
        "python returns.py 2>&1 | tee out; echo done": (True, False),
        "python returns.py && python well.py": (True, True),
        "python well.py && python returns.py": (True, False),
        "python fails.py": (False, False),
        "python raises.py": (False, False),
        "python crashes.py": (False, False),
        "python quits.py": (False, False),
        "python midway.py": (False, False),
        "python well.py": (False, False),
    }
    outcomes = {command: rig.run(command) for command in expected}
    assert {
        name: (each.on_way_out, each.rest_may_not_have_run) for name, each in outcomes.items()
    } == expected
    assert [name for name, each in outcomes.items() if each.uncaught_exception] == ["python crashes.py"]


def test_the_other_ranks_may_finish_after_one_has_died_on_its_way_out(rig):
    rig.write(train=f"if os.environ['RANK'] == '1': {ABORTS}\nelse: time.sleep(1.5); print('exported')")
    outcome = rig.run("python train.py", nodes=2)
    assert (outcome.exit_code, outcome.on_way_out, "exported" in rig.output) == (134, True, True)


@pytest.mark.parametrize(("other", "on_way_out"), [("pass", True), ("time.sleep(600)", False)])
def test_a_hang_after_the_script_has_ended(rig, other, on_way_out):
    rig.write(train=f"{STEP}\nif os.environ['RANK'] == '1': {HANGS}\nelse: {other}")

    def until_both_have_got_there(progress):
        reports = rig.agents._server._reports
        wait_for(lambda: "n2" in reports.exiting_now and (reports.exits or not on_way_out), "the ranks")

    rig.hooks.each_turn = until_both_have_got_there
    outcome = rig.run("python train.py", nodes=2, watchdog={"step": 1})
    assert (outcome.exit_code, outcome.on_way_out) == (124, on_way_out)


@pytest.mark.torch
def test_a_worker_of_torchrun_that_aborts_on_its_way_out(rig):
    rig.write(train=ABORTS)
    rig.start_agents(prelude="from campaign.node import agent; agent.WRAPPER_SECONDS = 60")
    outcome = rig.run("torchrun train.py", launch="nodes")
    assert (outcome.exit_code, outcome.on_way_out, outcome.rest_may_not_have_run) == (1, True, False)


@pytest.mark.parametrize(
    ("text", "goes_on"),
    [
        ("module load x\ncd y; srun python a.py", False),
        ("bash run.sh", True),
        ("python a.py; ./convert", True),
        ("python a.py train && python a.py export", True),
        ("for seed in 1 2; do python a.py; done", True),
        ("python a.py 'unclosed", True),
    ],
)
def test_whether_more_may_follow(text, goes_on):
    assert ShellCommand(["bash", "-c", text]).may_go_on_after("a.py") == goes_on
