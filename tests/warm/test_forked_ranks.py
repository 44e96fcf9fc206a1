"""Warm restarts of scripts that know nothing of them."""

import json
import re

import pytest

from tests.support.campaigns import toy
from tests.support.cluster import slurm_cluster
from tests.support.toy import expected

pytestmark = pytest.mark.torch

COUNTED = 'import os\nprint(os.getpid(), file=open(os.environ["TRACE"] + ".imports", "a"))\n'

PORTRAIT = """
import json, os, random, signal, sys
import numpy, torch
import counted

json.dump({
    "same": [__name__, os.path.basename(__file__), sys.argv[1:], sys.path[0] == os.getcwd(), os.umask(0),
             sys.stdin.read(), os.environ["GREETING"], os.environ["RANK"], torch.get_num_threads(),
             sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())), "campaign" in sys.modules],
    "chance": [random.random(), numpy.random.rand(), torch.rand(1).item()],
}, open(f"{os.environ['TRACE']}.{os.environ['CAMPAIGN_STAGE']}.{os.environ['RANK']}", "w"))
"""


def importers(project):
    return (project.root / "trace.imports").read_text().split()


@pytest.fixture(autouse=True)
def _counted(project):
    (project.folder / "counted.py").write_text(COUNTED)


@pytest.mark.slow
def test_three_crashes_cost_one_import_and_the_result_is_right(project):
    faults = "--fault kill:7:rank=1 --fault abort:12:rank=0:attempt=2 --fault raise:17:attempt=3"
    project.write({"train": toy(f"--gloo {faults}", nodes=2, spares=1, preload=["counted"])})
    attempts = project.run()["stages"]["train"]["attempts"]
    assert [attempt["resumed_from"] for attempt in attempts] == [None, 5, 10, 15]
    assert [attempt["blame"] for attempt in attempts] == [["node2"], ["node1"], [], []]
    assert "a scripted error" in attempts[2]["reason"]
    assert project.result()["value"] == expected(20)
    assert (len(importers(project)), "cold" in project.notes()) == (1, False)
    project.wait(lambda: not project.processes(), "the parent to leave")


@pytest.mark.slow
def test_a_forked_rank_sees_what_a_new_process_does_and_has_its_own_randomness(project):
    (project.folder / "portrait.py").write_text(PORTRAIT)
    arguments = "'two words' \"$RANK\" *.yaml"
    script, module = (f"GREETING='a b' python {what} {arguments}" for what in ("portrait.py", "-m portrait"))
    warm = {"ranks_per_node": 2, "preload": ["counted"]}
    stages = {"cold": {"command": script, "ranks_per_node": 2}}
    project.write(stages | {"script": {"command": script, **warm}, "module": {"command": module, **warm}})
    project.run()
    seen = {
        name: [json.loads((project.root / f"trace.{name}.{rank}").read_text()) for rank in (0, 1)]
        for name in ("cold", "script", "module")
    }
    assert len(importers(project)) == 4  # two cold ranks, and two parents
    for first, second in (seen["script"], seen["module"]):
        assert [first["same"], second["same"]] == [rank["same"] for rank in seen["cold"]]
        assert set(first["chance"]).isdisjoint(second["chance"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "opening", "why"),
    [
        ("import os; os.environ.get('RANK')", "", "importing wanted reads RANK"),
        (
            "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
            "",
            "importing wanted starts a thread",
        ),
        ("import absent", "", "No module named 'absent'"),
        ("", "import os; os.environ['OMP_NUM_THREADS'] = '2'\n", "sets OMP_NUM_THREADS before it imports"),
    ],
)
def test_where_a_fork_would_be_wrong_it_starts_cold_and_says_why(project, module, opening, why):
    (project.folder / "wanted.py").write_text(module)
    script = project.folder / "toy.py"
    script.write_text(opening + script.read_text())
    project.write({"train": toy(nodes=2, preload=["wanted"])})
    assert len(project.run()["stages"]["train"]["attempts"]) == 1
    assert len(re.findall(f"Ranks start cold, because .*{why}", project.notes())) == 1, project.notes()
    assert (project.result()["value"], len(project.trace("start"))) == (expected(20), 2)


@pytest.mark.slow
def test_a_hang_is_traced_to_its_forked_rank_and_a_stop_is_obeyed(project):
    flags = f"--gloo --until {project.gate} --fault hang:12:rank=1"
    project.start({"train": toy(flags, nodes=2, restart="warm", watchdog={"step": "5s"})})
    project.until_saved(attempt=2)
    project.cli("stop")
    stage = project.until_settled()["stages"]["train"]
    assert (stage["state"], stage["attempts"][0]["blame"]) == ("stopped", ["node2"])
    assert stage["checkpoint"]["step"] == stage["step"]
    project.wait(lambda: not project.processes(), "every process to end")


@pytest.mark.slow
def test_a_parent_that_dies_harms_no_running_rank_and_is_replaced(project):
    project.start({"train": toy(f"--until {project.gate}", preload=["counted"])})
    project.until_saved()
    by_pid = {process.pid: process for process in project.processes()}
    by_pid[int(importers(project)[0])].kill()
    step = project.stage()["checkpoint"]["step"]
    project.wait(lambda: project.stage()["checkpoint"]["step"] > step + 50, "training to go on")
    by_pid[project.trace("start")[0]["pid"]].kill()
    project.until_saved(attempt=2)
    project.gate.touch()
    assert len(project.until_settled()["stages"]["train"]["attempts"]) == 2
    assert (len(importers(project)), "Importing again" in project.notes()) == (2, True)


@pytest.mark.slurm
def test_on_slurm_each_node_has_a_parent_and_the_spare_is_warm_before_it_is_needed(project):
    with slurm_cluster(3) as slurm:
        project.use(slurm.env)
        flags = f"--gloo --until {project.gate} --pace 0.1 --fault kill:12:host=sl2"
        project.start({"train": toy(flags, nodes=2, spares=1, preload=["counted"])}, site="slurm")
        second = project.until_saved(attempt=2)
        project.gate.touch()
        assert project.until_settled()["state"] == "done"
        project.wait(lambda: not project.processes(), "the parents to leave")
        project.close()
    project.close = lambda: None
    assert (second.hosts, len(importers(project)), "cold" in project.notes()) == (("sl1", "sl3"), 3, False)
    assert project.result()["value"] == expected(project.result()["step"])
